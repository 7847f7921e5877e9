//! One reply in the making: its tokens, its text, and why it ends. Mirrors runner/session/generation.py.

use std::collections::BTreeSet;

use super::generator::Generator;
use super::guide::Picked;
use super::logprobs::Logprob;
use super::reply::{FinishReason, Piece};
use super::sliding::{Conversation, slide_tokens};
use super::transcript::Transcript;
use crate::Result;

/// Continues a conversation, or plain ids if there is none, with at most `limit` tokens.
pub struct Turn<'a> {
    pub generator: Generator<'a>,
    pub transcript: Transcript<'a>,
    pub conversation: Option<Conversation<'a>>,
    pub ids: Vec<u32>,
    pub stop_ids: &'a BTreeSet<u32>,
    pub limit: usize,
    pub slides: bool,
    pub progress: Progress,
}

#[derive(Default)]
pub struct Progress {
    pub tokens: Vec<u32>,
    pub logprobs: Vec<Logprob>,
    pub end_logprob: Option<Logprob>,
    /// How many of the turn's ids the model has read.
    pub fed: usize,
    pub dropped: usize,
    logprobs_sent: usize,
}

impl Turn<'_> {
    /// Slides if that is needed and allowed. False if the ids still don't fit.
    pub fn make_room(&mut self) -> Result<bool> {
        let (before, capacity, tokens) =
            (self.ids.len(), self.generator.stepper.capacity, &self.progress.tokens);
        if before > capacity && self.slides {
            if let Some(conversation) = &mut self.conversation {
                let slid = conversation.slid(capacity, tokens.len())?;
                if !tokens.is_empty() && slid.ids.len() + tokens.len() > capacity {
                    return Ok(false);
                }
                self.ids = [&slid.ids[..], tokens].concat();
                *conversation = slid;
            } else if !tokens.is_empty() {
                self.ids = slide_tokens(&self.ids, capacity, 1);
            }
            self.progress.dropped += before.saturating_sub(self.ids.len());
        }
        Ok(self.ids.len() <= capacity)
    }

    pub fn run(&mut self, on_piece: &mut dyn FnMut(&Piece)) -> Result<FinishReason> {
        let reason = self.generate(on_piece)?;
        let (reasoning, text) = self.transcript.finish()?;
        if reasoning.len() + text.len() > 0 || self.progress.logprobs_sent < self.progress.logprobs.len() {
            on_piece(&self.piece(reasoning, text));
        }
        Ok(if self.transcript.is_stopped() { FinishReason::StopString } else { reason })
    }

    fn generate(&mut self, on_piece: &mut dyn FnMut(&Piece)) -> Result<FinishReason> {
        loop {
            self.generator.stepper.show(self.conversation.as_ref().map_or(&[], |whole| &whole.photos));
            let picks = self.generator.next_tokens(&self.ids, self.limit - self.progress.tokens.len())?;
            if picks.is_empty() {
                self.progress.fed = self.generator.stepper.ids.len();
                return Ok(FinishReason::Cancelled);
            }
            for Picked { token, logprob, completes } in picks {
                self.progress.fed = self.ids.len();
                if self.stop_ids.contains(&token) {
                    self.progress.end_logprob = logprob;
                    return Ok(FinishReason::Stop);
                }
                self.ids.push(token);
                self.progress.tokens.push(token);
                self.progress.logprobs.extend(logprob);
                let (reasoning, text) = self.transcript.push(token)?;
                if reasoning.len() + text.len() > 0 {
                    on_piece(&self.piece(reasoning, text));
                }
                if let Some(reason) = self.reason_to_end(completes)? {
                    return Ok(reason);
                }
            }
        }
    }

    fn piece(&mut self, reasoning: String, text: String) -> Piece {
        let Progress { logprobs, logprobs_sent, .. } = &mut self.progress;
        Piece {
            text,
            reasoning,
            logprobs: logprobs[std::mem::replace(logprobs_sent, logprobs.len())..].to_vec(),
        }
    }

    fn reason_to_end(&mut self, completes: bool) -> Result<Option<FinishReason>> {
        Ok(if self.transcript.is_stopped() {
            Some(FinishReason::StopString)
        } else if completes {
            Some(FinishReason::Stop)
        } else if self.progress.tokens.len() >= self.limit {
            Some(FinishReason::Length)
        } else if self.generator.canceller.is_cancelled() {
            Some(FinishReason::Cancelled)
        } else {
            (!self.make_room()?).then_some(FinishReason::ContextFull)
        })
    }
}
