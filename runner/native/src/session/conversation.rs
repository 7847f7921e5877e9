//! What a reply continues, and how it slides when the context is full. Mirrors runner/session/conversation.py.
//!
//! What is kept is prefilled again, so a slid session is as exact as any other.

use std::sync::Arc;

use serde_json::Value;

use crate::Result;
use crate::engines::sequence::common_prefix;
use crate::files::state::{State, image_keys};
use crate::images::store::{ImageStore, StoredImage};
use crate::text::lstrip;
use crate::text::messages::{check_length, checked_message, content, message, text_of};
use crate::text::reasoning::{Phase, phase_after};
use crate::text::tokenizer::{Extras, Tokenizer};

/// Models park attention on the first tokens, and ramble once those are gone.
const SINK_TOKENS: usize = 4;

pub struct Conversation<'a> {
    pub state: State,
    /// The ids and the images of its window.
    pub ids: Vec<u32>,
    pub images: Vec<Arc<StoredImage>>,
    store: &'a ImageStore,
    tokenizer: &'a Tokenizer,
    extras: Extras<'a>,
}

impl<'a> Conversation<'a> {
    pub fn new(
        tokenizer: &'a Tokenizer,
        store: &'a ImageStore,
        state: State,
        extras: Extras<'a>,
        add_generation_prompt: bool,
    ) -> Result<Self> {
        let (window, extras) = (state.window(), Extras { date: state.date, ..extras });
        check_length(window.iter().map(|message| text_of(message).len()).sum())?;
        let images = store.of(&window)?;
        let ids = store.expand(tokenizer.encode_chat(&window, add_generation_prompt, extras)?, &images)?;
        Ok(Self { state, ids, images, store, tokenizer, extras })
    }

    /// How many of its ids every conversation with this system prompt and these tools starts with.
    pub fn shared_length(&self) -> usize {
        let system = self.state.system();
        if (system.is_empty() && self.extras.tools.is_empty()) || image_keys(&system).next().is_some() {
            return 0;
        }
        let shared = |text: &str| {
            let (messages, extras) = ([&system[..], &[message("user", text)]].concat(), self.extras);
            let ids = self.tokenizer.encode_chat(
                &messages,
                true,
                Extras { continue_final_message: false, ..extras },
            );
            ids.map_or(0, |ids| common_prefix(&ids, &self.ids))
        };
        shared("A").min(shared("b")).min(self.ids.len() - 1)
    }

    /// Where the reply starts: before, in or after its reasoning.
    pub fn first_phase(&self) -> Result<Phase> {
        let end =
            self.tokenizer.decode(&self.ids[self.ids.len().saturating_sub(32)..], self.tokenizer.hidden())?;
        let begun =
            self.state.messages.last().filter(|_| self.extras.continue_final_message).map_or("", content);
        Ok(phase_after(&self.tokenizer.chat.conventions.reasoning, &end, begun))
    }

    /// Once the reply has joined the messages.
    pub fn with_answer(mut self, text: &str, reasoning: &str, calls: &[Value]) -> Result<State> {
        let continued = self.state.messages.pop_if(|_| self.extras.continue_final_message);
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
        self.state.messages.push(checked_message(answer)?);
        Ok(self.state)
    }

    /// With its oldest turns out of the window: enough to free half of what older turns can take, or all.
    pub fn slid(&self, capacity: usize, reply_length: usize) -> Result<Self> {
        let from_turn = |dropped_turns: usize| {
            let state = State { dropped_turns, ..self.state.clone() };
            Self::new(self.tokenizer, self.store, state, self.extras, true)
        };
        let mut high = self.state.turns().len().saturating_sub(1);
        let mut low = high.min(self.state.dropped_turns + 1);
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
