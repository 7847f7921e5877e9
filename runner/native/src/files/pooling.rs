//! How a text enters a model that embeds or reranks, and how its rows become a vector. Mirrors model/pooling.py.

use serde::Deserialize;

pub const FIRST_TEXT: i64 = -1;
pub const SECOND_TEXT: i64 = -2;

#[derive(Clone, Default, Deserialize)]
pub struct Prompt {
    pub name: String,
    pub text: String,
    /// The rows at the start that pooling leaves out.
    pub unpooled: usize,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Mean,
    Cls,
    LastToken,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Activation {
    None,
    Tanh,
    Sigmoid,
}

#[derive(Clone, Deserialize)]
pub struct Pooling {
    /// A token or a text's place, each with its token type.
    pub template: Vec<(i64, u32)>,
    pub max_tokens: usize,
    pub prompts: Vec<Prompt>,
    pub default_prompt: Option<String>,
    /// The embedding's rows for position 0 and for token type 0, if those are added to a token's own.
    pub added_rows: Option<(u32, u32)>,
    pub both_ways: bool,
    /// A layer norm, and not an RMS norm.
    pub centred: bool,
    pub norm_eps: f64,
    pub mode: Mode,
    pub dense: Vec<Activation>,
    pub normalize: bool,
    pub dimensions: usize,
}

impl Pooling {
    pub fn reranks(&self) -> bool {
        self.template.iter().any(|&(token, _)| token == SECOND_TEXT)
    }
}
