//! From a row of logits to a token. Mirrors runner/sampling/.

mod call_rules;
pub mod calls;
pub mod constraint;
pub mod distribution;
mod estimate;
pub mod grammar;
pub mod hold;
pub mod logprobs;
pub mod options;
pub mod sampler;
