//! From a row of logits to a token. Mirrors runner/sampling/.

pub mod constraint;
pub mod distribution;
mod estimate;
pub mod grammar;
pub mod logprobs;
pub mod options;
pub mod sampler;
