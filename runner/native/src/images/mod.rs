//! Cuts images into tiles, to the byte as runner/images/ does, and keeps a conversation's embeddings of them.

mod pixels;
mod resize;
pub mod store;
mod tiles;

pub use pixels::Pixels;
