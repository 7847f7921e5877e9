//! Finds the highest logits of a rough head without decoding them. All its parts have one 16-bit encoding.

use super::sampler::Logits;

impl Logits<'_> {
    /// The `count` ids below `limit` with the highest codes, in order. Lower ids win a tie.
    pub fn highest(&self, limit: usize, count: usize) -> Vec<usize> {
        // So many groups of ids each hold a code of at least `floor`, which rules out nearly all ids.
        let mut maxima = vec![i16::MIN; (4 * count).max(512)];
        self.runs(limit).for_each(|(_, _, codes)| raise_maxima(codes, &mut maxima));
        let floor = *maxima.select_nth_unstable_by(count - 1, |a, b| b.cmp(a)).1 as u16 ^ 0x8000;
        let mut found = Vec::new();
        self.runs(limit).for_each(|(first, _, codes)| codes_from(codes, floor, first, &mut found));
        if found.len() > count {
            found.select_nth_unstable_by_key(count, |&(id, code)| (!code, id));
        }
        let mut ids: Vec<_> = found.iter().take(count).map(|&(id, _)| id).collect();
        ids.sort_unstable();
        ids
    }
}

/// Appends the index and code of each 16-bit code that is at least `floor`.
fn codes_from(codes: &[u8], floor: u16, first: usize, found: &mut Vec<(usize, u16)>) {
    for (block, start) in codes.as_chunks().0.chunks(32).zip((first..).step_by(32)) {
        let codes = block.iter().map(|&pair| u16::from_le_bytes(pair));
        // Nearly every block has none, which a fold finds with vector instructions.
        if codes.clone().fold(false, |any, code| any | (code >= floor)) {
            found.extend((start..).zip(codes).filter(|&(_, code)| code >= floor));
        }
    }
}

/// Raises each of `maxima` to the largest of the 16-bit codes at its place, modulo their number.
/// They are offset to be signed, as baseline x86 has a vector maximum for no other kind.
fn raise_maxima(codes: &[u8], maxima: &mut [i16]) {
    for block in codes.as_chunks().0.chunks(maxima.len()) {
        for (maximum, &pair) in maxima.iter_mut().zip(block) {
            *maximum = (*maximum).max((u16::from_le_bytes(pair) ^ 0x8000) as i16);
        }
    }
}
