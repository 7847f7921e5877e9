//! All that one conversation keeps between steps.

use std::sync::Arc;

use super::backend::Buffer;
use super::lane::Lane;
use super::states::States;

/// Keys, values and states, and the adapter that made them. They are numbered as the plan lists them: first its
/// caches, then its states.
pub struct Cache {
    pub(super) lanes: Vec<Lane>,
    /// The slots and origin that the lanes are laid out for. There are no lanes before the first step.
    pub(super) layout: Option<(usize, usize)>,
    pub(super) states: States,
    pub(super) adapter: Arc<Vec<Buffer>>,
    pub(super) adapts_images: bool,
}

/// A copy of a cache's first entries, and of the states after them.
pub struct CachedPrefix {
    pub(super) lanes: Vec<Lane>,
    pub(super) states: Vec<Vec<u8>>,
}

impl Cache {
    /// After `Engine::reset` to the prefix's length.
    pub fn copy_from(&mut self, prefix: &CachedPrefix, length: usize) {
        self.lanes.iter_mut().zip(&prefix.lanes).for_each(|(lane, other)| lane.copy_from(other, length));
        let states = self.states.current.iter_mut().zip(&prefix.states);
        states.for_each(|(state, codes)| state.codes.copy_from_slice(codes));
    }

    /// Empties it, and gives its entries' memory back.
    pub fn free(&mut self) {
        (self.lanes, self.layout) = (Vec::new(), None);
        self.states.reset(0);
    }

    /// The greatest length, up to `length`, from which a step can go on. 0 always can.
    ///
    /// It is less if a ring has overwritten entries that the step would need, or if there are states and no
    /// snapshot of them at `length`.
    pub fn resumable(&self, length: usize) -> usize {
        let shortest = self.lanes.iter().map(Lane::shortest_resumable).max().unwrap_or(0);
        Some(self.states.resumable(length)).filter(|&length| length >= shortest).unwrap_or(0)
    }

    /// How many of the entries before `length` a lane holds.
    pub fn held(&self, lane: usize, length: usize) -> usize {
        self.lanes.get(lane).map_or(0, |lane| lane.held(length).len())
    }

    /// The codes [heads, tokens, size] of the entries that a lane holds before `length`, or those of a state.
    pub fn read(&self, number: usize, length: usize) -> Vec<u8> {
        match self.lanes.get(number) {
            Some(lane) => lane.read(length),
            None => self.states.read(number - self.lanes.len(), length),
        }
    }

    /// The reverse of `read`, after `Engine::reset`.
    pub fn write(&mut self, number: usize, length: usize, codes: &[u8]) {
        match number.checked_sub(self.lanes.len()) {
            Some(state) => self.states.current[state].codes.copy_from_slice(codes),
            None => self.lanes[number].write(length, codes),
        }
    }
}
