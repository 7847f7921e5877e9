//! The states of one conversation, and snapshots of them from which it can go on after an undo or an edit.
//!
//! Mirrors runner/engines/states.py.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::backend::{Buffer, SharedMemory};
use crate::Result;
use crate::files::description::{StateShape, Update};
use crate::files::encoding::Encoding;

const MAX_SNAPSHOTS: usize = 8;

pub struct State {
    /// What the graphs read.
    pub codes: Buffer,
    shape: StateShape,
    encoding: Encoding,
}

impl State {
    pub fn new(
        shape: &StateShape,
        encoding: Encoding,
        shared: Option<&Arc<dyn SharedMemory>>,
    ) -> Result<Self> {
        let mut codes = Buffer::new(shape.count() * encoding.code_size(), shared)?;
        encoding.fill(0.0, &mut codes);
        Ok(Self { codes, shape: shape.clone(), encoding })
    }

    /// Takes a graph's output for a step of `count` tokens.
    pub fn update(&mut self, output: &[u8], count: usize, width: usize) {
        if self.shape.update == Update::Replace {
            return self.codes.copy_from_slice(output);
        }
        let (rows, size) =
            (self.shape.shape[2] as usize, self.shape.shape[3] as usize * self.encoding.code_size());
        let added = count.min(rows);
        for (kept, new) in self.codes.chunks_mut(rows * size).zip(output.chunks(width * size)) {
            kept.copy_within(added * size.., 0);
            kept[(rows - added) * size..].copy_from_slice(&new[(count - added) * size..count * size]);
        }
    }
}

#[derive(Default)]
pub struct States {
    pub current: Vec<State>,
    /// The tokens that the current states have seen.
    length: usize,
    /// By length.
    snapshots: BTreeMap<usize, Vec<Vec<u8>>>,
    /// The snapshot that was taken only for the last step's drafts.
    before_drafts: Option<usize>,
}

impl States {
    pub fn new(current: Vec<State>) -> Self {
        Self { current, ..Self::default() }
    }

    pub fn resumable(&self, length: usize) -> usize {
        let known = self.snapshots.keys().copied().chain([self.length]).filter(|&known| known <= length);
        if self.current.is_empty() { length } else { known.max().unwrap_or(0) }
    }

    /// The codes of one state at a resumable length.
    pub fn read(&self, index: usize, length: usize) -> Vec<u8> {
        let State { codes, encoding, .. } = &self.current[index];
        let mut codes = codes.to_vec();
        match self.snapshots.get(&length) {
            _ if length == self.length => {}
            Some(snapshot) => codes.clone_from(&snapshot[index]),
            None => encoding.fill(0.0, &mut codes),
        }
        codes
    }

    /// Goes back to a resumable length.
    pub fn rewind(&mut self, length: usize) {
        if length != self.length {
            for index in 0..self.current.len() {
                let codes = self.read(index, length);
                self.current[index].codes.copy_from_slice(&codes);
            }
            self.snapshots.retain(|&start, _| start <= length);
            self.length = length;
        }
    }

    /// Forgets everything. The caller then writes the states at `length`.
    pub fn reset(&mut self, length: usize) {
        self.rewind(0);
        self.length = length;
    }

    /// After a step of `count` tokens, and before the states take its outputs.
    pub fn advance(&mut self, count: usize, has_drafts: bool) {
        self.before_drafts.take().map(|length| self.snapshots.remove(&length));
        // A prefill starts where a turn does, which is where undo and editing come back to.
        if (count > 1 || has_drafts) && self.length > 0 && !self.current.is_empty() {
            let codes = self.current.iter().map(|state| state.codes.to_vec()).collect();
            let is_new = self.snapshots.insert(self.length, codes).is_none();
            self.before_drafts = (has_drafts && is_new).then_some(self.length);
        }
        if !has_drafts && self.snapshots.len() > MAX_SNAPSHOTS {
            self.snapshots.remove(&self.least_missed());
        }
        self.length += count;
    }

    /// The snapshot that is nearest to the one before it, for how far back they lie. Old ones thus thin out.
    fn least_missed(&self) -> usize {
        let lengths: Vec<_> = [0].into_iter().chain(self.snapshots.keys().copied()).collect();
        let (&newest, older) = lengths.split_last().expect("snapshots");
        let share = |pair: &[usize]| (pair[1] - pair[0]) as f64 / (newest - pair[0]) as f64;
        older.windows(2).min_by(|a, b| share(a).total_cmp(&share(b))).expect("snapshots")[1]
    }
}
