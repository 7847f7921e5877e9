//! One call of the model, as in qnn_llama/model/steps.py, and the masks and position rows that it needs.

use serde::Deserialize;

use crate::Result;
use crate::files::description::Port;
use crate::files::tensors::Tensor;

/// Far enough down that softmax gives exactly zero. A quantized mask saturates at its own lowest value.
pub(super) const MASKED: f32 = -1e9;

/// Where the graph's view of the cache lies in the buffer, and where the entries lie in the view.
#[derive(Clone, Copy, Default)]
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
}

/// Mirrors runner/engines/policies.py.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KvUpdater {
    /// The view of the cache stays in place, and the mask opens over new entries.
    #[default]
    SmartMask,
    /// The entries end where the view does, and the view moves on through a buffer twice as long.
    ShiftPointer,
}

impl KvUpdater {
    pub fn view(self, length: usize, slots: usize) -> CacheView {
        match self {
            Self::SmartMask => CacheView { slots, length, start: 0, first_slot: 0 },
            Self::ShiftPointer => CacheView { slots, length, start: length, first_slot: slots - length },
        }
    }
}

#[derive(Default)]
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
    /// Only some of its tokens may be kept.
    pub has_drafts: bool,
    /// [tokens, columns], to use in place of the tokens' rows of the embedding.
    pub embeddings: Option<Vec<f32>>,
}

impl Step {
    /// The rows that `row` attends to, from itself back. A row of padding sees only itself.
    fn lineage(&self, row: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(row), |&row| *self.parents.get(row)?)
    }

    /// `table` is float32 [positions, columns], and `codes` is [width, columns].
    pub fn write_positions(&self, port: &Port, table: Tensor, codes: &mut [u8]) -> Result<()> {
        let depths = Vec::from_iter((0..self.width).map(|row| self.lineage(row).count() - 1));
        let rows = table.rows(self.view.length, 1 + depths.iter().max().expect("a row")).floats()?;
        let real = depths.iter().flat_map(|depth| &rows[depth * table.shape[1]..][..table.shape[1]]);
        port.encoding.encode(&Vec::from_iter(real.copied()), codes);
        Ok(())
    }

    /// `codes` is [width, slots + width].
    pub fn write_mask(&self, port: &Port, codes: &mut [u8]) {
        let (encoding, view) = (port.encoding, &self.view);
        let (size, window) = (encoding.code_size(), port.window.map_or(usize::MAX, |window| window as usize));
        let (slots, mut visible) = (codes.len() / size / self.width - self.width, [0; 4]);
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
