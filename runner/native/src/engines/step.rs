//! One call of the model, as in qnn_llama/model/steps.py, and the masks and position rows that it needs.

use serde::Deserialize;

use super::sampler::Pick;
use crate::files::description::Port;
use crate::files::tensors::{Tensor, floats};
use crate::{Result, ensure};

/// Far enough down that softmax gives exactly zero. A quantized mask saturates at its own lowest value.
const MASKED: f32 = -1e9;

/// Where the graph's view of the cache lies in the buffer, and where the entries lie in the view.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct CacheView {
    /// The context of the graph.
    pub slots: usize,
    /// Entries that are valid.
    pub length: usize,
    /// Slots between the buffer's beginning and the view's.
    pub start: usize,
    /// The slot of the view that holds position 0.
    pub first_slot: usize,
}

impl CacheView {
    /// The slot of the buffer that holds position 0.
    pub fn origin(&self) -> usize {
        self.start + self.first_slot
    }

    pub fn check(&self) -> Result<()> {
        let room = self.slots.checked_sub(self.first_slot);
        ensure!(room >= Some(self.start.max(self.length)), Usage, "The view lies outside the cache.");
        Ok(())
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    pub width: usize,
    pub view: CacheView,
    pub tokens: Vec<u32>,
    /// For each token, the earlier row that it follows, or None for the cache.
    pub parents: Vec<Option<usize>>,
    /// Rows whose logits are wanted.
    pub rows: Vec<usize>,
    /// (from, to) positions of entries to copy first, in order. They gather the accepted branch of a tree.
    pub moves: Vec<(usize, usize)>,
    /// The sequence is longer than the plan's `long_positions_after`.
    pub long_positions: bool,
    pub pick: Option<Pick>,
    /// [tokens, columns], to use in place of the tokens' rows of the embedding.
    pub embeddings: Option<Vec<f32>>,
}

impl Step {
    pub fn check(&self, vocabulary: u32, columns: usize) -> Result<()> {
        let (view, count) = (&self.view, self.tokens.len());
        view.check()?;
        ensure!(
            (1..=self.width.min(view.slots - view.length)).contains(&count),
            Usage,
            "{count} tokens after {} don't fit a step of width {} and context {}.",
            view.length,
            self.width,
            view.slots
        );
        ensure!(
            self.tokens.iter().all(|&token| token < vocabulary),
            Usage,
            "A token lies past the vocabulary."
        );
        let ordered = self.parents.iter().enumerate().all(|(row, &parent)| parent < Some(row));
        ensure!(ordered && self.parents.len() == count, Usage, "A row follows no earlier row.");
        let wanted = self.rows.len() <= self.width && self.rows.iter().all(|&row| row < count);
        ensure!(wanted, Usage, "A wanted row has no token.");
        let embedded = self.embeddings.as_ref().is_none_or(|rows| rows.len() == count * columns);
        ensure!(embedded, Usage, "The embeddings don't match the tokens.");
        self.pick.as_ref().map_or(Ok(()), Pick::check)
    }

    pub fn is_chain(&self) -> bool {
        self.moves.is_empty()
            && self.parents.iter().enumerate().all(|(row, &parent)| parent == row.checked_sub(1))
    }

    /// The rows that `row` attends to, from itself back. A row of padding sees only itself.
    pub fn lineage(&self, row: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(row), |&row| *self.parents.get(row)?)
    }

    /// `table` is float32 [positions, columns], and `codes` is [width, columns].
    pub fn write_positions(&self, port: &Port, table: &Tensor, codes: &mut [u8]) {
        let (size, mut real) = (4 * table.shape[1], Vec::with_capacity(port.count()));
        for row in 0..self.width {
            let position = self.view.length + self.lineage(row).count() - 1;
            real.extend(floats(&table.bytes[position * size..][..size]));
        }
        port.encoding.encode(&real, codes);
    }

    /// `codes` is [width, slots + width].
    pub fn write_mask(&self, port: &Port, codes: &mut [u8]) {
        let (encoding, view) = (port.encoding, &self.view);
        let (size, window) = (encoding.code_size(), port.window.map_or(usize::MAX, |window| window as usize));
        let (slots, mut visible) = (port.slots.map_or(view.slots, |slots| slots as usize), [0; 2]);
        encoding.fill(0.0, &mut visible);
        encoding.fill(MASKED, codes);
        for (row, codes) in codes.chunks_mut((slots + self.width) * size).enumerate() {
            let mut own = 0;
            for earlier in self.lineage(row).take(window) {
                codes[(slots + earlier) * size..][..size].copy_from_slice(&visible[..size]);
                own += 1;
            }
            let cached = if row < self.tokens.len() { view.length.min(window - own) } else { 0 };
            let end = if port.slots.is_some() { view.length % slots } else { view.first_slot + view.length };
            let wrapped = cached.min(slots).saturating_sub(end); // only in a ring
            encoding.fill(0.0, &mut codes[end.saturating_sub(cached) * size..end * size]);
            encoding.fill(0.0, &mut codes[(slots - wrapped) * size..slots * size]);
        }
    }
}
