//! What a reply continues, and how it slides when the context is full. Mirrors runner/session/conversation.py.
//!
//! What is kept is prefilled again, so a slid session is as exact as any other.

use std::sync::Arc;

use serde_json::Value;

use super::album::{Album, Photo};
use crate::Result;
use crate::text::lstrip;
use crate::text::messages::{Message, checked_message, content, has_role, message};
use crate::text::reasoning::{Phase, phase_after};
use crate::text::tokenizer::{Extras, Tokenizer};

/// Models park attention on the first tokens, and ramble once those are gone.
const SINK_TOKENS: usize = 4;

pub fn user_turns(messages: &[Message]) -> Vec<usize> {
    (0..messages.len()).filter(|&index| has_role(&messages[index], "user")).collect()
}

#[derive(Clone)]
pub struct Conversation<'a> {
    pub messages: Vec<Message>,
    pub ids: Vec<u32>,
    pub photos: Vec<Arc<Photo>>,
    album: &'a Album,
    tokenizer: &'a Tokenizer,
    extras: Extras<'a>,
}

impl<'a> Conversation<'a> {
    pub fn new(
        tokenizer: &'a Tokenizer,
        album: &'a Album,
        messages: Vec<Message>,
        extras: Extras<'a>,
    ) -> Result<Self> {
        let photos = album.of(&messages)?;
        let ids = album.expand(tokenizer.encode_chat(&messages, true, extras)?, &photos)?;
        Ok(Self { messages, ids, photos, album, tokenizer, extras })
    }

    /// Where the reply starts: before, in or after its reasoning.
    pub fn first_phase(&self) -> Result<Phase> {
        let end =
            self.tokenizer.decode(&self.ids[self.ids.len().saturating_sub(32)..], self.tokenizer.hidden())?;
        let begun = self.messages.last().filter(|_| self.extras.continue_final_message).map_or("", content);
        Ok(phase_after(&self.tokenizer.chat.conventions.reasoning, &end, begun))
    }

    /// The messages once the reply has joined them.
    pub fn with_answer(mut self, text: &str, reasoning: &str, calls: &[Value]) -> Result<Vec<Message>> {
        let continued = self.messages.pop_if(|_| self.extras.continue_final_message);
        let (mut answer, form) =
            (continued.unwrap_or(message("assistant", "")), &self.tokenizer.chat.conventions.reasoning);
        let (text, reasoning) = match content(&answer) {
            begun if phase_after(form, "", begun) == Phase::Reasoning => {
                (text.into(), [lstrip(&lstrip(begun)[form.opening.len()..]), reasoning].concat())
            }
            begun => ([begun, text].concat(), reasoning.into()),
        };
        answer.insert("content".into(), text.into());
        answer.extend((!reasoning.is_empty()).then(|| ("reasoning_content".into(), reasoning.into())));
        answer.extend((!calls.is_empty()).then(|| ("tool_calls".into(), calls.into())));
        self.messages.push(checked_message(answer)?);
        Ok(self.messages)
    }

    /// Without its oldest turns: enough to free half of what older turns can take, or else all of them.
    pub fn slid(&self, capacity: usize, reply_length: usize) -> Result<Self> {
        let starts = user_turns(&self.messages);
        if starts.len() < 2 {
            return Ok(self.clone());
        }
        let from_turn = |turn: usize| {
            let (before, kept) = self.messages.split_at(starts[turn]);
            let system = before.iter().filter(|message| has_role(message, "system"));
            Self::new(self.tokenizer, self.album, system.chain(kept).cloned().collect(), self.extras)
        };
        let (mut low, mut high) = (1, starts.len() - 1);
        let target = (from_turn(high)?.ids.len() + capacity).saturating_sub(reply_length) / 2;
        while low < high {
            let middle = (low + high) / 2;
            (low, high) =
                if from_turn(middle)?.ids.len() <= target { (low, middle) } else { (middle + 1, high) };
        }
        from_turn(low)
    }
}

/// The sink and the latest ids, at least `newest` of them, in three quarters of the context.
pub fn slide_tokens(ids: &[u32], capacity: usize, newest: usize) -> Vec<u32> {
    let (sink, rest) = ids.split_at(SINK_TOKENS.min(capacity / 4));
    [sink, &rest[rest.len().saturating_sub(newest.max(capacity * 3 / 4 - sink.len()))..]].concat()
}
