//! Votes for the NPU's clocks while calls come, and takes the vote back a second after the last.
//!
//! The calls of a reply follow each other closely, so none of them pays for a vote.

use std::ffi::{CStr, CString};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(1);
/// The one mode that sets no floor for the clocks.
const IDLE_MODE: &CStr = c"extreme_power_saver";

struct State {
    vote: Box<dyn Fn(&CStr) + Send>,
    /// When to lower the vote. None if it is low.
    deadline: Option<Instant>,
    closed: bool,
}

#[derive(Clone)]
struct Shared(Arc<(Mutex<State>, Condvar)>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lower_when_idle(&self) {
        let (mut state, changed) = (self.lock(), &self.0.1);
        while !state.closed {
            state = match state.deadline.map(|deadline| deadline.checked_duration_since(Instant::now())) {
                None => changed.wait(state).unwrap_or_else(PoisonError::into_inner),
                Some(Some(left)) => {
                    changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0
                }
                Some(None) => {
                    (state.vote)(IDLE_MODE);
                    state.deadline = None;
                    state
                }
            };
        }
    }
}

pub struct Power {
    mode: CString,
    shared: Shared,
    watcher: Option<JoinHandle<()>>,
}

impl Power {
    /// Loading has voted for `mode`. `vote` isn't called once this is dropped.
    pub fn new(mode: CString, vote: impl Fn(&CStr) + Send + 'static) -> Self {
        let state = State { vote: Box::new(vote), deadline: Some(Instant::now() + PATIENCE), closed: false };
        let shared = Shared(Arc::new((Mutex::new(state), Condvar::new())));
        let watched = shared.clone();
        Self { mode, shared, watcher: Some(thread::spawn(move || watched.lower_when_idle())) }
    }

    pub fn during<T>(&self, call: impl FnOnce() -> T) -> T {
        let mut state = self.shared.lock();
        if state.deadline.is_none() {
            (state.vote)(&self.mode);
            self.shared.0.1.notify_one();
        }
        let result = call();
        state.deadline = Some(Instant::now() + PATIENCE);
        result
    }
}

impl Drop for Power {
    fn drop(&mut self) {
        self.shared.lock().closed = true;
        self.shared.0.1.notify_one();
        let _ = self.watcher.take().map(JoinHandle::join);
    }
}
