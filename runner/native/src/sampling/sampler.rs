//! The one place where a token is picked: a chain of links changes a row of logits, and a draw ends it.

use std::collections::BTreeMap;

use super::distribution::{Sampling, draw};
use super::estimate::Estimates;
use super::options::Options;
use crate::Result;
use crate::engines::logits::Logits;

/// A link sees only the tokens that come true, each once and in order.
pub trait Link {
    /// Changes the scores of the token that follows `ids`.
    fn apply(&mut self, scores: &mut [f32], ids: &[u32]) -> Result<()>;

    /// Takes note of the token that was drawn.
    fn accept(&mut self, _token: u32) -> Result<()> {
        Ok(())
    }
}

struct Bias(BTreeMap<u32, f64>);

impl Link for Bias {
    fn apply(&mut self, scores: &mut [f32], _: &[u32]) -> Result<()> {
        self.0.range(..scores.len() as u32).for_each(|(&id, &amount)| scores[id as usize] += amount as f32);
        Ok(())
    }
}

/// As in transformers: once for each id that the sequence has, the prompt included.
struct RepetitionPenalty(f32);

impl Link for RepetitionPenalty {
    fn apply(&mut self, scores: &mut [f32], ids: &[u32]) -> Result<()> {
        let before =
            Vec::from_iter(ids.iter().filter_map(|&id| Some((id as usize, *scores.get(id as usize)?))));
        for (id, score) in before {
            scores[id] = if score > 0.0 { score / self.0 } else { score * self.0 };
        }
        Ok(())
    }
}

/// As OpenAI's: on the reply's own tokens.
struct FrequencyPenalty {
    frequency: f64,
    presence: f64,
    said: BTreeMap<u32, f64>,
}

impl Link for FrequencyPenalty {
    fn apply(&mut self, scores: &mut [f32], _: &[u32]) -> Result<()> {
        for (&id, count) in &self.said {
            scores[id as usize] -= (count * self.frequency + self.presence) as f32;
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        *self.said.entry(token).or_default() += 1.0;
        Ok(())
    }
}

pub struct Sampler<Last> {
    links: Vec<Box<dyn Link>>,
    /// The last link, which its owner also asks about drafts and about the reply's end.
    pub constraint: Last,
    pub sampling: Sampling,
    /// One for each id that can be picked. Those beyond only pad the embedding.
    scores: Vec<f32>,
    estimates: Estimates,
}

impl<Last: Link> Sampler<Last> {
    pub fn new(options: &Options, vocabulary: usize, constraint: Last) -> Self {
        let mut links: Vec<Box<dyn Link>> = vec![Box::new(Bias(options.logit_bias.clone()))];
        if let Some(penalty) = options.repetition_penalty.filter(|&penalty| penalty != 1.0) {
            links.push(Box::new(RepetitionPenalty(penalty as f32)));
        }
        let [frequency, presence] =
            [options.frequency_penalty, options.presence_penalty].map(Option::unwrap_or_default);
        if frequency != 0.0 || presence != 0.0 {
            links.push(Box::new(FrequencyPenalty { frequency, presence, said: BTreeMap::new() }));
        }
        let (scores, estimates) = (vec![0.0; vocabulary], Estimates::default());
        Self { links, constraint, sampling: options.sampling(), scores, estimates }
    }

    pub fn vocabulary(&self) -> usize {
        self.scores.len()
    }

    /// The token that follows `ids`.
    pub fn sample(&mut self, logits: &Logits, ids: &[u32]) -> Result<u32> {
        let mut chain = Vec::from_iter(self.links.iter_mut().map(|link| &mut **link as &mut dyn Link));
        chain.push(&mut self.constraint);
        logits.decode(&mut self.scores);
        chain.iter_mut().try_for_each(|link| link.apply(&mut self.scores, ids))?;
        let token = draw(&self.scores, &self.sampling, ids.len(), &mut self.estimates)?;
        chain.iter_mut().try_for_each(|link| link.accept(token)).map(|()| token)
    }
}
