//! The memory of one layer's keys or values, and the view that a graph gets. Mirrors runner/engines/buffers.py.
//!
//! A graph needs its input contiguous. Moving the start of a flat buffer by n slots shifts every row of that
//! input left by n, and each row's last n slots become what were the next row's first n. Those are masked
//! while the view isn't full, so new entries can go there, and shift pointer never copies the cache.
//!
//! The cache of a sliding window may be a ring, with fewer slots than the view. It ignores the updater, and each
//! new entry overwrites the oldest.

use std::ops::Range;
use std::sync::Arc;

use super::backend::{Buffer, Region, SharedMemory};
use super::step::CacheView;
use crate::Result;
use crate::files::description::CacheShape;
use crate::files::encoding::Encoding;

/// `rows` rows of `slots` slots of `slot_size` bytes each. Position p lies in slot `origin + p % slots`.
pub struct Lane {
    buffer: Buffer,
    rows: usize,
    slot_size: usize,
    slots: usize,
    origin: usize,
    /// The first position that it still holds.
    oldest: usize,
    is_ring: bool,
    shape: CacheShape,
}

impl Lane {
    pub fn new(
        shape: &CacheShape,
        encoding: Encoding,
        view: &CacheView,
        shared: Option<&Arc<dyn SharedMemory>>,
    ) -> Result<Self> {
        let (heads, size, code_size) = (shape.heads as usize, shape.size as usize, encoding.code_size());
        let (rows, slot_size) =
            if shape.axis == 3 { (heads * size, code_size) } else { (heads, size * code_size) };
        let slots = shape.slots_at(view.slots);
        let is_ring = slots < view.slots;
        let origin = if is_ring { 0 } else { view.origin() };
        // The NPU registers each shared address that it is given, so a view that moves must not be shared.
        let mut buffer = Buffer::new((rows * slots + origin) * slot_size, shared.filter(|_| origin == 0))?;
        if encoding.zero_point != 0.0 {
            encoding.fill(0.0, &mut buffer); // or else its pages take no memory until they are used
        }
        Ok(Self { buffer, rows, slot_size, slots, origin, oldest: 0, is_ring, shape: shape.clone() })
    }

    /// The graph's input, `start` slots into the buffer.
    pub fn view(&self, start: usize) -> Region {
        let start = if self.is_ring { 0 } else { start };
        self.buffer.region(start * self.slot_size, self.rows * self.slots * self.slot_size)
    }

    /// The shortest length but 0 at which it holds all that the next token attends to.
    pub fn shortest_resumable(&self) -> usize {
        match (self.oldest, self.shape.window) {
            (0, _) => 0,
            (oldest, Some(window)) => oldest + window as usize - 1,
            (_, None) => usize::MAX,
        }
    }

    /// The positions before `length` that it holds.
    pub fn held(&self, length: usize) -> Range<usize> {
        self.oldest.min(length)..length
    }

    /// Takes the first `count` slots of a graph's output of `width` slots, from `position` on.
    pub fn store(&mut self, position: usize, count: usize, output: &[u8], width: usize) {
        self.written_from(position);
        self.put(position..position + count, output, 0, width);
    }

    /// For a graph that has written its entries itself.
    pub fn written_from(&mut self, position: usize) {
        self.oldest = if position == 0 { 0 } else { self.oldest };
    }

    /// Copies entries from one position to another, in order.
    pub fn apply_moves(&mut self, moves: &[(usize, usize)]) {
        let size = self.slot_size;
        let moves: Vec<_> =
            moves.iter().map(|&(from, to)| (from % self.slots * size, to % self.slots * size)).collect();
        for row in self.buffer[self.origin * size..].chunks_mut(self.slots * size) {
            for &(from, to) in &moves {
                match size {
                    1 => row[to] = row[from],
                    _ => row.copy_within(from..from + size, to),
                }
            }
        }
    }

    pub fn copy_from(&mut self, other: &Lane, length: usize) {
        let held = other.held(if other.is_ring { length } else { length.min(other.slots) });
        self.oldest = held.start;
        self.put(held.clone(), &other.buffer[other.origin * other.slot_size..], held.start, other.slots);
    }

    /// Of one position.
    pub fn entry_bytes(&self) -> usize {
        self.rows * self.slot_size
    }

    /// The codes of the entries that it holds before `length`, as [heads, tokens, size].
    pub fn read(&self, length: usize) -> Vec<u8> {
        let mut codes = Vec::with_capacity(self.entry_bytes() * self.held(length).len());
        self.offsets(self.held(length))
            .for_each(|(_, at)| codes.extend_from_slice(&self.buffer[at..at + self.slot_size]));
        codes
    }

    /// The reverse of `read`: whole entries, which end at `length`.
    pub fn write(&mut self, length: usize, codes: &[u8]) {
        let first = length - codes.len() / self.entry_bytes();
        self.oldest = first.max(length.saturating_sub(self.slots));
        for ((position, at), code) in self.offsets(first..length).zip(codes.chunks(self.slot_size)) {
            if position >= self.oldest {
                self.buffer[at..at + code.len()].copy_from_slice(code);
            }
        }
    }

    /// Copies `positions` from rows of `width` slots, in which the first of them lies in slot `first % width`.
    fn put(&mut self, positions: Range<usize>, source: &[u8], first: usize, width: usize) {
        self.oldest = self.oldest.max(positions.end.saturating_sub(self.slots));
        let (mut position, slot_size) = (positions.start.max(self.oldest), self.slot_size);
        while position < positions.end {
            let (from, to) = ((first + position - positions.start) % width, position % self.slots);
            let count = (positions.end - position).min(width - from).min(self.slots - to);
            let target = self.buffer[(self.origin + to) * slot_size..].chunks_mut(self.slots * slot_size);
            let rows = target.zip(source[from * slot_size..].chunks(width * slot_size));
            // A step scatters thousands of keys, 1 or 16 at a time, and a call of memcpy for each would be most of it.
            match count * slot_size {
                1 => rows.for_each(|(to, from)| to[0] = from[0]),
                2 => rows.for_each(|(to, from)| to[..2].copy_from_slice(&from[..2])),
                16 => rows.for_each(|(to, from)| to[..16].copy_from_slice(&from[..16])),
                32 => rows.for_each(|(to, from)| to[..32].copy_from_slice(&from[..32])),
                size => rows.for_each(|(to, from)| to[..size].copy_from_slice(&from[..size])),
            }
            position += count;
        }
    }

    /// [heads, positions, size] in pieces of `slot_size` bytes: each one's position, and where in the buffer it lies.
    fn offsets(&self, positions: Range<usize>) -> impl Iterator<Item = (usize, usize)> + use<> {
        let (heads, slots, origin, size) =
            (self.shape.heads as usize, self.slots, self.origin, self.slot_size);
        let rows = self.rows / heads;
        (0..heads).flat_map(move |head| {
            positions.clone().flat_map(move |position| {
                let slot = origin + position % slots;
                (head * rows..(head + 1) * rows).map(move |row| (position, (row * slots + slot) * size))
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::description::CacheKind;
    use crate::files::encoding::DataType;

    fn lane(ring: Option<u32>) -> Lane {
        let (name, kind) = ("keys".into(), CacheKind::Keys);
        let shape = CacheShape { name, kind, heads: 1, size: 2, axis: 3, window: ring, slots: ring };
        let encoding = Encoding { dtype: DataType::Uint8, scale: 1.0, zero_point: 9.0 };
        Lane::new(&shape, encoding, &CacheView { slots: 4, length: 0, start: 0, first_slot: 4 }, None)
            .unwrap()
    }

    #[test]
    fn a_shifted_view_ends_with_the_entries() {
        let mut lane = lane(None);
        lane.store(0, 2, &[1, 2, 0, 3, 4, 0], 3);
        assert_eq!(lane.buffer[2..10], [9, 9, 1, 2, 9, 9, 3, 4]);
        assert_eq!(lane.read(2), [1, 3, 2, 4]);
    }

    #[test]
    fn a_ring_keeps_the_last_rows_of_a_wider_step() {
        let mut lane = lane(Some(2));
        lane.store(0, 3, &[1, 2, 3, 4, 5, 6], 3);
        assert_eq!(lane.buffer[..], [3, 2, 6, 5]);
        assert_eq!((lane.read(3), lane.shortest_resumable()), (vec![2, 5, 3, 6], 2));
    }
}
