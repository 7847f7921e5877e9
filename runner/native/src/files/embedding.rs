//! The quantized embedding table. Mirrors `Matrix.real` in qnn_llama/model/quantized.py, one row at a time.

use std::path::PathBuf;

use half::f16;

use super::tensors::{Dtype, Tensor, TensorFile, floats};
use crate::{Result, ensure, error};

pub struct Embedding {
    parts: Vec<Part>,
}

/// A file with a run of the rows, and the names of its tensors.
struct Part {
    file: TensorFile,
    first_row: usize,
    codes: String,
    scales: String,
    block_scales: Option<String>,
}

impl Embedding {
    pub fn open(paths: &[PathBuf], vocabulary: usize, columns: usize) -> Result<Self> {
        let (mut parts, mut rows) = (Vec::new(), 0);
        for path in paths {
            let damaged =
                |cause: &str| error!(Pack, "{} isn't this model's embedding: {cause}", path.display());
            let file = TensorFile::open(path).map_err(|cause| damaged(&cause.to_string()))?;
            let part = Part::new(file, rows).ok_or_else(|| damaged("it lacks codes or scales"))?;
            rows += part.rows(columns).ok_or_else(|| damaged("its tensors have other shapes"))?;
            parts.push(part);
        }
        ensure!(rows == vocabulary, Pack, "the embedding has {rows} rows for {vocabulary} tokens");
        Ok(Self { parts })
    }

    pub fn look_up(&self, token: u32, real: &mut [f32]) -> Result<()> {
        let part = self.parts.iter().rfind(|part| part.first_row <= token as usize).expect("a first part");
        let row = token as usize - part.first_row;
        let row_of = |name: &str| part.tensor(name).row(row).read();
        let codes = &row_of(&part.codes)?;
        let pairs = codes.as_chunks::<2>().0;
        match part.tensor(&part.codes).dtype {
            // Two signed values a byte, with the even column in the low half.
            Dtype::U8 => real.as_chunks_mut().0.iter_mut().zip(codes).for_each(|(two, &byte)| {
                *two = [f32::from((byte << 4) as i8 >> 4), f32::from(byte as i8 >> 4)];
            }),
            Dtype::I8 => real.iter_mut().zip(codes).for_each(|(real, &byte)| *real = f32::from(byte as i8)),
            Dtype::I16 => {
                real.iter_mut().zip(pairs).for_each(|(real, &at)| *real = i16::from_le_bytes(at).into())
            }
            _ => real.iter_mut().zip(pairs).for_each(|(real, &at)| *real = f16::from_le_bytes(at).to_f32()),
        }
        let scale = floats(&row_of(&part.scales)?).next().expect("a scale for each row");
        let block_scales = part.block_scales.as_deref().map_or(Ok(vec![1]), row_of)?;
        for (block, block_scale) in real.chunks_mut(real.len() / block_scales.len()).zip(block_scales) {
            block.iter_mut().for_each(|value| *value = *value * f32::from(block_scale) * scale);
        }
        Ok(())
    }
}

impl Part {
    fn new(file: TensorFile, first_row: usize) -> Option<Self> {
        let names = file.names();
        let named = |suffix: &str| names.iter().find(|name| name.ends_with(suffix)).cloned();
        let (codes, scales) = (named(":codes").or_else(|| named(":nibbles"))?, named(":scales")?);
        Some(Self { first_row, codes, scales, block_scales: named(":block_scales"), file })
    }

    fn tensor(&self, name: &str) -> Tensor<'_> {
        self.file.tensor(name).expect("a listed tensor")
    }

    /// None unless the tensors make rows of `columns` values.
    fn rows(&self, columns: usize) -> Option<usize> {
        let (codes, scales) = (self.tensor(&self.codes), self.tensor(&self.scales));
        let &[rows @ (1..), stored] = codes.shape else { return None };
        let codes_fit = match codes.dtype {
            Dtype::U8 => 2 * stored == columns,
            Dtype::I8 | Dtype::I16 | Dtype::F16 => stored == columns,
            _ => false,
        };
        let blocks_fit = self.block_scales.as_deref().map(|name| self.tensor(name)).is_none_or(|blocks| {
            blocks.dtype == Dtype::U8
                && matches!(*blocks.shape, [count, each @ (1..)] if count == rows && columns.is_multiple_of(each))
        });
        (codes_fit && blocks_fit && scales.dtype == Dtype::F32 && scales.shape == [rows]).then_some(rows)
    }
}
