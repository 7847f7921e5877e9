//! What the model tends to say after a few tokens. runner/speculation/continuations.py describes the file.

use std::path::Path;

use super::tensors::{Dtype, TensorFile, floats, integers};
use crate::{Result, ensure, error};

const ID_BITS: u32 = 21;

pub struct Continuations {
    ngrams: Vec<u64>,
    starts: Vec<u32>,
    totals: Vec<f32>,
    followers: Vec<(u32, f32)>,
}

impl Continuations {
    /// An error's message is a clause about the model.
    pub fn open(path: &Path, vocabulary: u32) -> Result<Self> {
        let damaged = || error!(Pack, "{} isn't its table of continuations", path.display());
        let file = TensorFile::open(path).map_err(|_| damaged())?;
        let bytes = |name: &str, dtype: Dtype| {
            let tensor = file.tensor(name).filter(|tensor| tensor.dtype == dtype);
            tensor.ok_or_else(damaged)?.read()
        };
        let ngrams = bytes("ngrams", Dtype::I64)?;
        let (tokens, weights) = (bytes("tokens", Dtype::I32)?, bytes("weights", Dtype::F32)?);
        let table = Self {
            ngrams: ngrams.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect(),
            starts: integers(&bytes("starts", Dtype::I32)?).collect(),
            totals: floats(&bytes("totals", Dtype::F32)?).collect(),
            followers: integers(&tokens).zip(floats(&weights)).collect(),
        };
        let Self { ngrams, starts, totals, followers } = &table;
        let whole = (totals.len(), starts.len()) == (ngrams.len(), ngrams.len() + 1)
            && starts.is_sorted()
            && starts[ngrams.len()] as usize == followers.len()
            && followers.iter().all(|&(token, _)| token < vocabulary);
        ensure!(whole, Pack, "{}", damaged().message);
        Ok(table)
    }

    /// The weight of all that followed an n-gram of up to 3 ids, and the heaviest of those tokens, in order.
    pub fn after(&self, ngram: &[u32]) -> Option<(f32, &[(u32, f32)])> {
        let key = ngram.iter().fold(0, |key, &token| (key << ID_BITS) + u64::from(token) + 1);
        let at = self.ngrams.binary_search(&key).ok()?;
        Some((self.totals[at], &self.followers[self.starts[at] as usize..self.starts[at + 1] as usize]))
    }
}
