//! A row of the head's output, as the codes that the graphs wrote. Most rows of a tree of drafts are never decoded.

use crate::Result;
use crate::files::encoding::Encoding;

const BLOCK: usize = 512;

/// Runs of codes, in the order of their ids.
pub struct Logits<'a>(pub(super) Vec<(Encoding, &'a [u8])>);

/// Takes a row's number in its step, and its logits.
pub type OnRow<'a> = &'a mut dyn FnMut(usize, &Logits) -> Result<()>;

impl Logits<'_> {
    /// The runs with their first ids, cut to the ids below `limit`.
    fn runs(&self, limit: usize) -> impl Iterator<Item = (usize, Encoding, &[u8])> {
        self.0.iter().scan(0, move |next, &(encoding, codes)| {
            let (first, count) = (*next, (codes.len() / encoding.code_size()).min(limit - *next));
            *next += count;
            (count > 0).then(|| (first, encoding, &codes[..count * encoding.code_size()]))
        })
    }

    pub fn to_floats(&self) -> Vec<f32> {
        let mut real =
            vec![0.0; self.0.iter().map(|(encoding, codes)| codes.len() / encoding.code_size()).sum()];
        self.decode(&mut real);
        real
    }

    /// As many of the first as `real` has room for.
    pub fn decode(&self, real: &mut [f32]) {
        self.runs(real.len()).for_each(|(first, encoding, codes)| encoding.decode(codes, &mut real[first..]));
    }

    /// The `count` largest of the ids below `limit`, best first. Lower ids win a tie. None if one is NaN or infinite.
    pub fn likeliest(&self, limit: usize, count: usize) -> Option<Vec<(u32, f32)>> {
        let mut blocks = Vec::new();
        for (first, encoding, codes) in self.runs(limit) {
            for (start, block) in
                (first as u32..).step_by(BLOCK).zip(codes.chunks(BLOCK * encoding.code_size()))
            {
                let largest = Some(encoding.largest(block)).filter(|&largest| largest < f32::INFINITY)?;
                blocks.push((start, largest, encoding, block));
            }
        }
        // They lie in the `count` blocks with the largest maxima, and none is below the least of those.
        let order = |a: (u32, f32), b: (u32, f32)| (b.1 + 0.0).total_cmp(&(a.1 + 0.0)).then(a.0.cmp(&b.0));
        let (mut best, mut floor, mut real) = (Vec::new(), f32::NEG_INFINITY, [0.0; BLOCK]);
        if blocks.len() >= count {
            floor = blocks.select_nth_unstable_by(count - 1, |a, b| order((a.0, a.1), (b.0, b.1))).1.1;
        }
        for &(start, _, encoding, block) in blocks.iter().take(count) {
            encoding.decode(block, &mut real);
            let logits = real[..block.len() / encoding.code_size()].iter().copied();
            best.extend((start..).zip(logits).filter(|&(_, logit)| logit >= floor));
        }
        best.sort_unstable_by(|&a, &b| order(a, b));
        best.truncate(count);
        Some(best)
    }
}
