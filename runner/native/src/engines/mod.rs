//! Runs steps on a cache. An engine knows no model family, and picks no token.

pub mod backend;
mod cache;
mod encoders;
mod host;
mod lane;
pub mod logits;
mod prefixes;
mod probe;
pub mod sequence;
pub mod shared;
mod states;
pub mod stats;
pub mod step;
pub mod trial;
pub mod wiring;

pub use host::Engine;
