//! The files that the runtime reads and writes: packs, adapters and saved sessions.

pub mod adapter;
pub mod chips;
pub mod continuations;
pub mod description;
pub mod embedding;
pub mod encoding;
pub mod image_format;
mod older;
pub mod pack;
pub mod pooling;
pub mod saved;
pub mod state;
pub mod tensors;
