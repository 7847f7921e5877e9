//! Runs a qnn-llama pack on a Snapdragon's NPU, or on any CPU. The Python in runner/ is the reference for all it does.
//!
//! An app loads a [`Model`] and opens a [`Session`] on it. include/qnn_llama.h offers the same to C.

pub mod bindings;
pub mod cpu;
pub mod engines;
mod error;
pub mod files;
pub mod images;
pub mod npu;
mod ort;
pub mod os;

#[cfg(feature = "sessions")]
pub mod embedding;
#[cfg(feature = "sessions")]
pub mod sampling;
#[cfg(feature = "sessions")]
pub mod session;
#[cfg(feature = "sessions")]
pub mod speculation;
#[cfg(feature = "sessions")]
pub mod text;

pub use error::{Error, ErrorKind, Result};
#[cfg(feature = "sessions")]
pub use {
    sampling::options::Options,
    session::{Canceller, LoadOptions, Model, Piece, Prompt, Reply, Session, SessionOptions},
};
