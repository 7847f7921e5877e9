//! How likely the model found a token. These are its own logits, before any penalty, filter or constraint.

use serde::Serialize;

use crate::engines::sampler::top_k;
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
    pub(super) fn new(token: u32, logits: &[f32], alternatives: usize, vocabulary: &Vocabulary) -> Self {
        let (largest, real) =
            (logits.iter().copied().fold(f32::MIN, f32::max), &logits[..vocabulary.size.min(logits.len())]);
        let total = f64::from(largest)
            + logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln();
        let mut ids = if alternatives > 0 { top_k(real, alternatives.min(real.len())) } else { Vec::new() };
        ids.sort_by(|&a, &b| real[b].total_cmp(&real[a]));
        let entry = |id: usize| TokenLogprob {
            token: id as u32,
            text: vocabulary.token_text(id as u32),
            logprob: f64::from(logits[id]) - total,
        };
        Self { own: entry(token as usize), top: ids.into_iter().map(entry).collect() }
    }
}
