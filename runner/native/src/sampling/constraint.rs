//! The sampler's link that forbids tokens: a grammar on the answer or its tool calls, and a budget on the reasoning.

use super::calls::Calls;
use super::grammar::Grammar;
use super::hold::Hold;
use super::sampler::Link;
use crate::Result;
use crate::text::chat::ReasoningFormat;
use crate::text::reasoning::{Phase, Splitter};
use crate::text::tokenizer::Tokenizer;

/// `hold` is on the whole answer. Without one, `calls` holds each tool call. Both wait while the model reasons.
pub struct Constraint<'a> {
    /// The answer's grammar allows nothing more.
    pub finished: bool,
    tokenizer: &'a Tokenizer,
    form: &'a ReasoningFormat,
    hold: Option<Hold<'a>>,
    calls: Option<Calls<'a>>,
    is_whole: bool,
    splitter: Option<Splitter<'a>>,
    budget: Option<usize>,
    /// Tokens inside the block of reasoning.
    reasoned: usize,
    /// The rest of a tag.
    forced: &'a [u32],
}

impl<'a> Constraint<'a> {
    pub fn new(
        tokenizer: &'a Tokenizer,
        hold: Option<Hold<'a>>,
        calls: Option<Calls<'a>>,
        budget: Option<usize>,
        phase: Phase,
    ) -> Self {
        let form = &tokenizer.chat.conventions.reasoning;
        let is_whole = hold.is_some();
        let splits = (hold.is_some() || calls.is_some() || budget.is_some()) && phase != Phase::Answer;
        let splitter = splits.then(|| Splitter::new(form, phase, true));
        let mut link = Self {
            finished: false,
            tokenizer,
            form,
            hold,
            calls,
            is_whole,
            splitter,
            budget,
            reasoned: 0,
            forced: &[],
        };
        link.force_closing_if_due();
        link
    }

    /// The grammar, while it holds the next tokens, so that their drafts can follow it.
    pub fn active_grammar(&self) -> Option<&Grammar<'a>> {
        self.hold.as_ref()?.grammars.first().filter(|_| !self.is_reasoning() && self.forced.is_empty())
    }

    fn is_reasoning(&self) -> bool {
        self.splitter.as_ref().is_some_and(Splitter::is_inside)
    }

    /// The first token of the opening tag, while the block may still open.
    fn opening(&self) -> Option<u32> {
        self.splitter.as_ref().filter(|splitter| splitter.phase == Phase::Start)?;
        self.form.opening_ids.first().copied()
    }

    /// At its end, or beyond llguidance's limits: it is checked anyway. None if the whole answer is held.
    fn free_call(&mut self) -> Option<()> {
        self.calls.as_mut().filter(|_| !self.is_whole)?.end();
        self.hold = None;
        Some(())
    }

    /// Whether a token that no grammar allows still ends a call that fits. Taking it frees the call.
    fn slips(&self, token: u32) -> Result<bool> {
        match &self.calls {
            Some(calls) if self.tokenizer.chat.stop_ids.contains(&token) => calls.may_stop(self.is_whole),
            Some(calls) if !self.is_whole => calls.is_closed_by(token),
            _ => Ok(false),
        }
    }

    fn force_closing_if_due(&mut self) {
        if self.is_reasoning() && self.budget == Some(self.reasoned) {
            self.forced = &self.form.closing_ids;
        }
    }
}

impl Link for Constraint<'_> {
    fn apply(&mut self, scores: &mut [f32], _: &[u32]) -> Result<()> {
        let (reasoning, kept) = (self.is_reasoning(), self.forced.first().copied().or(self.opening()));
        let kept = kept.and_then(|id| Some((id as usize, *scores.get(id as usize)?)));
        match &mut self.hold {
            _ if !self.forced.is_empty() => scores.fill(f32::NEG_INFINITY),
            None => {}
            // A reply that ended here would have no answer.
            Some(_) if reasoning => {
                let ends = self.tokenizer.chat.stop_ids.range(..scores.len() as u32);
                ends.for_each(|&id| scores[id as usize] = f32::NEG_INFINITY);
            }
            Some(hold) => {
                let best =
                    (0..scores.len()).fold(0, |best, id| if scores[id] > scores[best] { id } else { best });
                let (token, score) = (best as u32, scores[best]);
                match hold.allowed() {
                    Ok(allowed) => forbid(scores, &allowed),
                    Err(cause) => return self.free_call().ok_or(cause),
                }
                let is_forbidden = scores[best] != score;
                if is_forbidden
                    && (hold.spares.iter_mut().any(|spare| spare.allows(token)) || self.slips(token)?)
                {
                    scores[best] = score;
                }
            }
        }
        kept.inspect(|&(id, score)| scores[id] = score);
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        if self.tokenizer.chat.stop_ids.contains(&token) {
            return Ok(());
        }
        let (reasoning, begins_tag) = (self.is_reasoning(), self.opening() == Some(token));
        self.reasoned += usize::from(reasoning);
        if let [_, rest @ ..] = self.forced {
            self.forced = rest;
        } else if let Some(hold) = self.hold.as_mut().filter(|_| !reasoning) {
            // A token that only begins the tag, such as <, is the answer's if the grammar allows it.
            if !begins_tag || (self.form.opening_ids.len() > 1 && allows(&hold.allowed()?, token)) {
                if let Err(cause) = hold.advance(token) {
                    return self.free_call().ok_or(cause);
                }
                (self.splitter, self.finished) = (None, hold.finished() && self.is_whole);
                if let Some(calls) = &mut self.calls {
                    calls.follow(token);
                    if hold.grammars[0].is_complete() {
                        self.free_call();
                    }
                }
            } else {
                self.forced = &self.form.opening_ids[1..];
            }
        } else if let Some(opened) =
            self.calls.as_mut().filter(|_| !reasoning).and_then(|calls| calls.watch(token))
        {
            (self.hold, self.splitter) = (Some(opened), None);
        }
        if let Some(splitter) = &mut self.splitter {
            splitter
                .push(&self.tokenizer.decode(&[token], &self.tokenizer.chat.conventions.reasoning_marks)?);
            self.force_closing_if_due();
        }
        Ok(())
    }
}

fn allows(mask: &[u8], id: u32) -> bool {
    mask.get(id as usize / 8).is_some_and(|bits| bits >> (id % 8) & 1 == 1)
}

fn forbid(scores: &mut [f32], allowed: &[u8]) {
    for (eight, &bits) in scores.chunks_mut(8).zip(allowed.iter().chain(std::iter::repeat(&0))) {
        match bits {
            0 => eight.fill(f32::NEG_INFINITY),
            0xFF => {}
            _ => (eight.iter_mut().enumerate().filter(|(bit, _)| bits >> bit & 1 == 0))
                .for_each(|(_, score)| *score = f32::NEG_INFINITY),
        }
    }
}
