//! What a reply follows, and what comes back. Mirrors runner/session/reply.py.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::Serialize;
use serde_json::Value;

use crate::engines::stats::Stats;
use crate::sampling::logprobs::Logprob;
use crate::text::exact_json::check_integers;
use crate::text::messages::Message;
use crate::{Result, error};

/// What a reply follows.
pub enum Prompt {
    /// The user's next message.
    Message(String),
    /// A whole conversation, which replaces the session's.
    Messages(Vec<Message>),
    /// Text to continue, with no chat template. The session's messages aren't used or changed.
    Text(String),
    /// The same, as token ids.
    Ids(Vec<u32>),
}

impl Prompt {
    pub fn parse_messages(json: &str) -> Result<Self> {
        check_integers(json)?;
        let refusal =
            |cause| error!(Usage, "The messages aren't a JSON array of objects: {cause}. Correct them.");
        serde_json::from_str(json).map(Self::Messages).map_err(refusal)
    }
}

/// Ends the reply that a session is generating, keeping what it has said. Any thread may use it.
#[derive(Clone, Default)]
pub struct Canceller {
    cancelled: Arc<AtomicBool>,
    announced: Arc<AtomicBool>,
}

impl Canceller {
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::SeqCst);
    }

    /// A cancel from now on ends the next reply, even if it comes before that starts.
    pub fn announce(&self) {
        self.cancelled.store(false, Ordering::SeqCst);
        self.announced.store(true, Ordering::SeqCst);
    }

    pub(super) fn start(&self) {
        if !self.announced.swap(false, Ordering::SeqCst) {
            self.cancelled.store(false, Ordering::SeqCst);
        }
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::SeqCst)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    Stop,
    StopString,
    Length,
    ContextFull,
    Cancelled,
}

#[derive(Serialize)]
pub struct Reply {
    /// The answer, without the reasoning before it.
    pub text: String,
    /// The generated ids, without the end token.
    pub tokens: Vec<u32>,
    pub finish_reason: FinishReason,
    pub engine: &'static str,
    pub stats: Stats,
    /// What sliding dropped to make room for this turn.
    pub dropped_tokens: usize,
    pub reasoning: String,
    /// Those in `text`, in OpenAI's shape.
    pub tool_calls: Vec<Value>,
    /// One for each of `tokens`, if they were asked for.
    pub logprobs: Option<Vec<Logprob>>,
    /// `text` without its tool calls.
    pub content: String,
    /// Of the end token, if one ended the reply.
    pub end_logprob: Option<Logprob>,
}

/// The next part of a reply, in whole characters. At least one of its fields isn't empty.
#[derive(Default, Serialize)]
pub struct Piece {
    pub text: String,
    pub reasoning: String,
    /// Of the tokens since the last piece.
    pub logprobs: Vec<Logprob>,
}
