//! Picks a reply's tokens where that takes more than the engine's sampler knows. Mirrors runner/sampling/constraint.py.
//!
//! That is so under a grammar or a reasoning budget, with a bias or a penalty on the reply's own tokens, and for
//! logprobs. The guide sees each token once and in order, so it needs no undo when drafts are rejected.

use std::collections::BTreeMap;

use super::grammar::Grammar;
use super::logprobs::Logprob;
use super::options::Options;
use crate::Result;
use crate::engines::sampler::{Pick, Picker};
use crate::text::chat::ReasoningFormat;
use crate::text::reasoning::{Phase, Splitter};
use crate::text::tokenizer::Tokenizer;

#[derive(Default)]
pub struct Picked {
    pub token: u32,
    pub logprob: Option<Logprob>,
    /// The grammar allows nothing after it.
    pub completes: bool,
}

/// A grammar holds the answer, so it waits while the model reasons.
pub struct Guide<'a> {
    pub pick: Pick,
    tokenizer: &'a Tokenizer,
    options: &'a Options,
    form: &'a ReasoningFormat,
    grammar: Option<Grammar<'a>>,
    splitter: Option<Splitter<'a>>,
    picker: Picker,
    /// How often the reply has said each token.
    said: BTreeMap<u32, u32>,
    /// Tokens inside the block of reasoning.
    reasoned: usize,
    /// The rest of a tag.
    forced: &'a [u32],
}

impl<'a> Guide<'a> {
    pub fn new(
        tokenizer: &'a Tokenizer,
        pick: Pick,
        options: &'a Options,
        grammar: Option<Grammar<'a>>,
        phase: Phase,
    ) -> Self {
        let (form, (splitter, picker, said, reasoned, forced)) =
            (&tokenizer.chat.conventions.reasoning, Default::default());
        let mut guide =
            Self { pick, tokenizer, options, form, grammar, splitter, picker, said, reasoned, forced };
        guide.splitter = (guide.masks() && phase != Phase::Answer).then(|| Splitter::new(form, phase, true));
        guide.force_closing_if_due();
        guide
    }

    /// The engine can apply the mask for a single row. For the rest, the logits must come here.
    pub fn needs_logits(&self) -> bool {
        let biased = self.options.logit_bias.keys().any(|&id| (id as usize) < self.pick.vocabulary);
        biased || self.penalties() != (0.0, 0.0) || self.options.logprobs.is_some()
    }

    /// Whether the likeliest `size` ids are enough to pick from, or the options may reach beyond them.
    pub fn can_shortlist(&self, size: usize) -> bool {
        let ((frequency, presence), sampling) = (self.penalties(), &self.pick.sampling);
        let bias = self.options.logit_bias.iter().filter(|&(&id, _)| (id as usize) < self.pick.vocabulary);
        let lifts = frequency.min(presence).min(sampling.repetition_penalty - 1.0) < 0.0
            || bias.clone().any(|(_, &bias)| bias > 0.0);
        !(self.options.logprobs.is_some() || lifts || sampling.top_k.saturating_add(bias.count()) > size / 4)
    }

    pub fn masks(&self) -> bool {
        self.grammar.is_some() || self.options.reasoning_budget.is_some()
    }

    /// The grammar that holds the next tokens, by which their drafts can be improved.
    pub fn active_grammar(&self) -> Option<&Grammar<'a>> {
        self.grammar.as_ref().filter(|_| !self.is_reasoning() && self.forced.is_empty())
    }

    /// The pick for the next token, with the ids that are allowed.
    pub fn next_pick(&mut self) -> Result<Pick> {
        let (size, reasoning, opening) =
            (self.pick.vocabulary.div_ceil(8), self.is_reasoning(), self.opening());
        let flipped = |mut mask: Vec<u8>, ids: &mut dyn Iterator<Item = u32>| {
            ids.for_each(|id| {
                mask.iter_mut().skip(id as usize / 8).take(1).for_each(|bits| *bits ^= 1 << (id % 8))
            });
            mask
        };
        let allowed = match (self.forced.first(), &mut self.grammar) {
            (Some(&forced), _) => Some(flipped(vec![0; size], &mut [forced].into_iter())),
            (_, None) => None,
            // A reply that ended here would have no answer.
            _ if reasoning => {
                Some(flipped(vec![0xFF; size], &mut self.tokenizer.chat.stop_ids.iter().copied()))
            }
            (_, Some(grammar)) => {
                let mask = grammar.allowed()?;
                let missing = opening.filter(|&id| !allows(&mask, id));
                Some(flipped(mask, &mut missing.into_iter()))
            }
        };
        Ok(Pick { allowed, ..self.pick.clone() })
    }

    /// Picks the token after the ids `before`, and advances. `score` gives the logits for the allowed ids.
    pub fn pick(&mut self, score: impl FnOnce(&Pick) -> Vec<f32>, before: &[u32]) -> Result<Picked> {
        let (pick, (frequency, presence)) = (self.next_pick()?, self.penalties());
        let logits = score(&pick);
        let bias: Vec<_> = self.options.logit_bias.iter().map(|(&id, &bias)| (id, bias as f32)).collect();
        let penalties: Vec<_> = self
            .said
            .iter()
            .map(|(&id, &count)| (id, -(f64::from(count) * frequency + presence) as f32))
            .collect();
        let token = self.picker.pick_after(&logits, &pick, before, &bias, &penalties)?;
        let logprob = self
            .options
            .logprobs
            .map(|count| Logprob::new(token, &logits, count, &self.tokenizer.vocabulary));
        Ok(Picked { logprob, ..self.advance(token)? })
    }

    pub fn advance(&mut self, token: u32) -> Result<Picked> {
        if self.penalties() != (0.0, 0.0) {
            *self.said.entry(token).or_default() += 1;
        }
        let (reasoning, begins_tag) = (self.is_reasoning(), self.opening() == Some(token));
        self.reasoned += usize::from(reasoning);
        if let [_, rest @ ..] = self.forced {
            self.forced = rest;
        } else if let Some(grammar) = self.grammar.as_mut().filter(|_| !reasoning) {
            // A token that only begins the tag, such as <, is the answer's if the grammar allows it.
            if !begins_tag || (self.form.opening_ids.len() > 1 && allows(&grammar.allowed()?, token)) {
                self.splitter = None;
                grammar.advance(token)?;
                return Ok(Picked { token, logprob: None, completes: grammar.finished() });
            }
            self.forced = &self.form.opening_ids[1..];
        }
        if let Some(splitter) = &mut self.splitter {
            splitter
                .push(&self.tokenizer.decode(&[token], &self.tokenizer.chat.conventions.reasoning_marks)?);
            self.force_closing_if_due();
        }
        Ok(Picked { token, ..Picked::default() })
    }

    fn penalties(&self) -> (f64, f64) {
        (self.options.frequency_penalty.unwrap_or(0.0), self.options.presence_penalty.unwrap_or(0.0))
    }

    fn is_reasoning(&self) -> bool {
        self.splitter.as_ref().is_some_and(Splitter::is_inside)
    }

    /// The first token of the opening tag, while the block may still open.
    fn opening(&self) -> Option<u32> {
        self.splitter.as_ref().filter(|splitter| splitter.phase == Phase::Start)?;
        self.form.opening_ids.first().copied()
    }

    fn force_closing_if_due(&mut self) {
        if self.is_reasoning() && self.options.reasoning_budget == Some(self.reasoned) {
            self.forced = &self.form.closing_ids;
        }
    }
}

fn allows(mask: &[u8], id: u32) -> bool {
    mask.get(id as usize / 8).is_some_and(|bits| bits >> (id % 8) & 1 == 1)
}
