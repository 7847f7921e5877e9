//! A loaded model: runs its chains, and falls back to copies where the NPU won't map memory.

use std::sync::{Arc, OnceLock};

use ort_sys::OrtMemoryInfo;

use super::advice::explained;
use super::library::Library;
use super::memory::Allocator;
use super::power::Power;
use super::session::Sessions;
use crate::Result;
use crate::engines::backend::{Backend, Facts, Failure, Region, SharedMemory};
use crate::ort::api::{Owned, c_string};

/// In every status by which the plugin gives up on a subsystem restart (SSR), after a recovery of its own.
const RESTART_MARKS: [&str; 2] = ["SSR recovery", "SSR detected"];

pub struct Npu {
    pub library: &'static Library,
    /// Before the sessions, so that it ends first.
    pub power: Power,
    pub sessions: Arc<Sessions>,
    pub plain_memory: Owned<OrtMemoryInfo>,
    /// Or why there is none.
    pub allocator: std::result::Result<Arc<Allocator>, String>,
    /// Why the NPU refused to map the allocator's memory. It outlasts a reload, which would only fail again.
    pub refusal: Arc<OnceLock<String>>,
    pub hexagon: u32,
    pub facts: Facts,
}

impl Npu {
    pub fn power(library: &'static Library, mode: &str, sessions: Arc<Sessions>) -> Result<Power> {
        Ok(Power::new(c_string(mode)?, move |mode| {
            let _listener = library.runtime.listen(); // or a refused vote would be printed
            sessions.0.iter().for_each(|(_, session)| session.vote(mode))
        }))
    }

    fn mapped(&self) -> Option<&Arc<Allocator>> {
        self.allocator.as_ref().ok().filter(|_| self.refusal.get().is_none())
    }
}

impl Backend for Npu {
    unsafe fn run(&mut self, chain: usize, regions: &[Region]) -> std::result::Result<(), Failure> {
        let session = &self.sessions.0.iter().find(|(number, _)| *number == chain).expect("a loaded chain").1;
        let (listener, plain) = (self.library.runtime.listen(), self.plain_memory.0);
        let attempt = |allocator: Option<&Arc<Allocator>>| {
            let memory =
                |region: &Region| allocator.filter(|_| region.shared).map_or(plain, |own| own.memory.0);
            self.power.during(|| unsafe { session.run(regions, memory) })
        };
        let Err(mut cause) = attempt(self.mapped()) else { return Ok(()) };
        let restarted = |cause: &crate::Error| RESTART_MARKS.iter().any(|mark| cause.message.contains(mark));
        // Shared memory is plain memory too, which QNN copies if it isn't told otherwise.
        if !restarted(&cause) && self.mapped().is_some() && regions.iter().any(|region| region.shared) {
            let reason = listener.errors().into_iter().next().unwrap_or(cause.message);
            let Err(again) = attempt(None) else {
                self.refusal.get_or_init(|| reason);
                return Ok(());
            };
            cause = again;
        }
        let explain = |what, remedy| explained(what, &cause, listener.errors(), self.hexagon, remedy);
        Err(match restarted(&cause) {
            true => Failure::Restarted(explain("The NPU keeps restarting", "Try again later.")),
            false => Failure::Other(explain("The NPU couldn't run a graph", "Try again.")),
        })
    }

    fn shared_memory(&self) -> Option<Arc<dyn SharedMemory>> {
        self.mapped().map(|allocator| allocator.clone() as _)
    }

    fn facts(&self) -> Facts {
        let copies = self.allocator.as_ref().err().or(self.refusal.get()).cloned();
        Facts { copies_because: copies, ..self.facts.clone() }
    }
}
