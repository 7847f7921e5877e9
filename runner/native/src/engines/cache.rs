//! All that one conversation keeps between steps.

use std::sync::Arc;

use super::backend::Buffer;
use super::lane::Lane;
use super::states::States;
use crate::{Result, ensure, error};

/// Keys, values and states, and the adapter that made them. They are numbered as the plan lists them: first its
/// caches, then its states.
pub struct Cache {
    pub(super) lanes: Vec<Lane>,
    /// The slots and origin that the lanes are laid out for. There are no lanes before the first step.
    pub(super) layout: Option<(usize, usize)>,
    pub(super) states: States,
    pub(super) adapter: Arc<Vec<Buffer>>,
}

impl Cache {
    /// The greatest length, up to `length`, from which a step can go on. 0 always can.
    ///
    /// It is less if a ring has overwritten entries that the step would need, or if there are states and no
    /// snapshot of them at `length`.
    pub fn resumable(&self, length: usize) -> usize {
        Some(self.states.resumable(length)).filter(|&length| length >= self.shortest_for_lanes()).unwrap_or(0)
    }

    /// After a step that ended at `end`: every length from this one to that is resumable.
    pub fn resumable_from(&self, end: usize) -> usize {
        if self.states.current.is_empty() {
            self.shortest_for_lanes()
        } else {
            end.max(self.shortest_for_lanes())
        }
    }

    /// How many of the entries before `length` a lane holds.
    pub fn held(&self, lane: usize, length: usize) -> usize {
        self.lanes.get(lane).map_or(0, |lane| lane.held(length).len())
    }

    /// The codes [heads, tokens, size] of the entries that a lane holds before `length`, or those of a state.
    pub fn read(&self, number: usize, length: usize) -> Result<Vec<u8>> {
        self.check_holds(number, length)?;
        self.check_resumable(length)?;
        Ok(match self.lanes.get(number) {
            Some(lane) => lane.read(length),
            None => self.states.read(number - self.lanes.len(), length),
        })
    }

    /// The reverse of `read`, after `Engine::reset`.
    pub fn write(&mut self, number: usize, length: usize, codes: &[u8]) -> Result<()> {
        self.check_holds(number, length)?;
        let lanes = self.lanes.len();
        match self.lanes.get_mut(number) {
            Some(lane)
                if codes.len().is_multiple_of(lane.entry_bytes())
                    && codes.len() <= length * lane.entry_bytes() =>
            {
                lane.write(length, codes)
            }
            None if codes.len() == self.states.current[number - lanes].codes.len() => {
                self.states.current[number - lanes].codes.copy_from_slice(codes)
            }
            _ => return Err(error!(Usage, "The entries aren't of the length given.")),
        }
        Ok(())
    }

    pub(super) fn check_resumable(&self, length: usize) -> Result<()> {
        let held = self.resumable(length);
        ensure!(
            held == length,
            Usage,
            "The cache can't go back to {length} tokens. Prefill again from {held}."
        );
        Ok(())
    }

    fn shortest_for_lanes(&self) -> usize {
        self.lanes.iter().map(Lane::shortest_resumable).max().unwrap_or(0)
    }

    fn check_holds(&self, number: usize, length: usize) -> Result<()> {
        let exists = number < self.lanes.len() + self.states.current.len();
        ensure!(
            exists && self.layout.is_some_and(|(slots, _)| length <= slots),
            Usage,
            "The cache has no such entries."
        );
        Ok(())
    }
}
