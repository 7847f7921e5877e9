//! How likely the model found a token. These are its own logits, before any penalty, filter or constraint.

use serde::Serialize;

use crate::engines::logits::Logits;
use crate::text::vocabulary::Vocabulary;

#[derive(Clone, Serialize)]
pub struct TokenLogprob {
    pub token: u32,
    pub text: String,
    pub logprob: f64,
}

#[derive(Clone, Serialize)]
pub struct Logprob {
    #[serde(flatten)]
    pub own: TokenLogprob,
    /// The likeliest tokens in its place, best first.
    pub top: Vec<TokenLogprob>,
}

impl Logprob {
    /// Ids that only pad the embedding count in the sum, as in transformers, but aren't listed.
    pub fn new(token: u32, row: &Logits, alternatives: usize, vocabulary: &Vocabulary) -> Self {
        let logits = row.to_floats();
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let total = f64::from(largest)
            + logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln();
        let top = (alternatives > 0).then(|| row.likeliest(vocabulary.size, alternatives)).flatten();
        let entry = |id: u32| TokenLogprob {
            token: id,
            text: vocabulary.token_text(id),
            logprob: f64::from(logits[id as usize]) - total,
        };
        Self { own: entry(token), top: top.iter().flatten().map(|&(id, _)| entry(id)).collect() }
    }
}
