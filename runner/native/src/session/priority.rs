//! A background reply waits between its calls of the engine for as long as a foreground one is under way.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use serde::Deserialize;

use super::reply::Canceller;

/// A cancel may come from a signal handler, which can't wake a thread.
const POLL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Priority {
    #[default]
    Foreground,
    Background,
}

/// The threads of a model's foreground replies.
#[derive(Default)]
pub struct Foreground {
    threads: Mutex<Vec<ThreadId>>,
    ended: Condvar,
}

pub struct Running<'a>(&'a Foreground);

impl Foreground {
    fn threads(&self) -> MutexGuard<'_, Vec<ThreadId>> {
        self.threads.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn enter(&self) -> Running<'_> {
        self.threads().push(thread::current().id());
        Running(self)
    }

    /// A reply that was started from a foreground reply's callback doesn't wait, as that would be for ever.
    pub fn wait(&self, canceller: &Canceller) {
        let mut threads = self.threads();
        while !(threads.is_empty() || threads.contains(&thread::current().id()) || canceller.is_cancelled()) {
            threads = self.ended.wait_timeout(threads, POLL).unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let mut threads = self.0.threads();
        if let Some(at) = threads.iter().position(|&id| id == thread::current().id()) {
            threads.swap_remove(at);
        }
        self.0.ended.notify_all();
    }
}
