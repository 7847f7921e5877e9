//! Exact logits and likely tokens from a step's rows, whichever head gave them. Mirrors runner/scoring.py.

use std::time::Instant;

use super::drafts::Weighted;
use super::stepper::Stepper;
use crate::engines::StepResult;
use crate::engines::sampler::{Pick, forbid, largest, top_k};

const GUESSES: usize = 8;
/// The temperature at which chances tell how often a guess is a greedy reply's token.
const SOFTNESS: f64 = 0.6;

impl Stepper {
    /// The exact logit of every id.
    pub fn all_logits(&mut self, result: &StepResult, row: usize) -> Vec<f32> {
        let every = || (0..self.network.plan.vocabulary as usize).collect();
        let ids: Option<Vec<_>> = self.network.head_rows.is_some().then(every);
        ids.map_or_else(
            || result.logits[row].to_floats(),
            |ids| self.score(result, row, &ids, Instant::now()),
        )
    }

    /// After a rough head only the shortlist of the allowed ids gets logits, and the others minus infinity.
    pub fn shortlisted(&mut self, result: &StepResult, row: usize, pick: &Pick) -> Vec<f32> {
        if self.network.head_rows.is_none() {
            return self.all_logits(result, row);
        }
        let (started, rough, count) = (Instant::now(), &result.logits[row], self.network.plan.shortlist);
        let ids = match &pick.allowed {
            None => rough.highest(pick.vocabulary, count),
            Some(allowed) => {
                let mut scores = rough.to_floats();
                scores.truncate(pick.vocabulary);
                forbid(&mut scores, allowed);
                let ids = top_k(&scores, count.min(scores.len())).into_iter();
                ids.filter(|&id| scores[id] > f32::NEG_INFINITY).collect()
            }
        };
        let mut logits = vec![f32::NEG_INFINITY; pick.vocabulary];
        ids.iter().zip(self.score(result, row, &ids, started)).for_each(|(&id, logit)| logits[id] = logit);
        logits
    }

    /// The likeliest few tokens after a row, best first, with chances that are good enough to draft by.
    /// They are taken from a rough head's `count` likeliest.
    pub fn guesses(&mut self, result: &StepResult, row: usize, count: usize, pick: &Pick) -> Weighted {
        let (started, logits) = (Instant::now(), &result.logits[row]);
        let mut scored: Vec<_> = if self.network.head_rows.is_some() {
            let ids = logits.highest(pick.vocabulary, count);
            ids.iter().copied().zip(self.score(result, row, &ids, started)).collect()
        } else {
            let mut scores = logits.to_floats();
            scores.truncate(pick.vocabulary);
            if !largest(&scores).is_finite() {
                return Vec::new();
            }
            top_k(&scores, GUESSES.min(scores.len())).into_iter().map(|id| (id, scores[id])).collect()
        };
        scored.sort_by(|a, b| (b.1 + 0.0).total_cmp(&(a.1 + 0.0)));
        scored.truncate(GUESSES);
        let softness = SOFTNESS + pick.sampling.temperature / 2.0;
        let weight = |logit: f32| ((f64::from(logit) - f64::from(scored[0].1)) / softness).exp();
        let total: f64 = scored.iter().map(|&(_, logit)| weight(logit)).sum();
        scored.iter().map(|&(id, logit)| (id as u32, weight(logit) / total)).collect()
    }

    fn score(&mut self, result: &StepResult, row: usize, ids: &[usize], started: Instant) -> Vec<f32> {
        let head = self.network.head_rows.as_ref().expect("a rough head");
        let logits = head.logits(&result.queries[row], ids.iter().copied());
        let bytes = ids.len() as u64 * (u64::from(self.network.plan.hidden_size) + 4);
        self.stats.spend(self.phase, started.elapsed().as_secs_f64(), bytes);
        logits
    }
}
