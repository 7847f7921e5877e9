//! All of a session but its cache and its images. Mirrors runner/session/state.py.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub type Message = Map<String, Value>;

/// The whole transcript, and the window of it that the model sees.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct State {
    pub messages: Vec<Message>,
    /// The cache may hold more after an undo, or fewer after a failure. The next call mends that.
    pub tokens: Vec<u32>,
    /// The oldest, which the model no longer sees. Each begins with a user's message.
    pub dropped_turns: usize,
    pub dropped_tokens: usize,
    /// What the wall clock showed at the first reply, which the template prints from then on: seconds from 1970.
    pub date: Option<i64>,
}

impl State {
    /// The index of each turn's first message.
    pub fn turns(&self) -> Vec<usize> {
        (0..self.messages.len()).filter(|&index| has_role(&self.messages[index], "user")).collect()
    }

    /// What the model sees: every system message, and the turns that aren't dropped.
    pub fn window(&self) -> Vec<Message> {
        let start = self.turns().get(self.dropped_turns).copied().filter(|_| self.dropped_turns > 0);
        let (dropped, kept) = self.messages.split_at(start.unwrap_or(0));
        dropped.iter().filter(is_system).chain(kept).cloned().collect()
    }

    pub fn system(&self) -> Vec<Message> {
        self.messages.iter().take_while(is_system).cloned().collect()
    }

    /// The window and the date stay as far as the user's messages do, since the cache depends on both.
    pub fn with_messages(&self, messages: Vec<Message>) -> Self {
        let [old, new] = [&self.messages, &messages]
            .map(|all| Vec::from_iter(all.iter().filter(|each| has_role(each, "user"))));
        let same = old.iter().zip(&new).take_while(|(old, new)| old == new).count();
        let dropped_turns = self.dropped_turns.min(same).min(new.len().saturating_sub(1));
        let date = self.date.filter(|_| same > 0);
        Self { messages, tokens: self.tokens.clone(), dropped_turns, date, ..*self }
    }
}

pub fn has_role(message: &Message, role: &str) -> bool {
    message.get("role").is_some_and(|own| own == role)
}

fn is_system(message: &&Message) -> bool {
    has_role(message, "system") || has_role(message, "developer")
}

/// Content is text, unless it has images. Then it is a list of parts, in which a key names each image.
pub fn image_keys(messages: &[Message]) -> impl Iterator<Item = &str> {
    let parts = messages.iter().filter_map(|message| message.get("content")?.as_array()).flatten();
    parts.filter(|part| part["type"] == "image").map(|part| part["id"].as_str().unwrap_or_default())
}
