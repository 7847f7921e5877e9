//! The head's 8-bit matrix, from which the CPU scores ids exactly. Mirrors runner/shortlist.py, bit for bit.

use std::path::Path;

use super::description::Plan;
use super::tensors::{Dtype, Tensor, TensorFile, floats};
use crate::{Result, ensure, error};

const CODES: &str = "head.weight:codes";
const LEVELS: usize = 1 << 16;
/// The HTP floors a product's sums to a multiple of 2 to this power.
const SUM_BITS: u32 = 8;

pub struct HeadRows {
    file: TensorFile,
    /// For each row, what one step of its floored sum is worth.
    factors: Vec<f32>,
    /// The logit that each output code stands for.
    levels: Vec<f32>,
    input_scale: f32,
    scale: f32,
    zero_point: f32,
}

impl HeadRows {
    /// An error's message is a clause about the model.
    pub fn open(path: &Path, tables: &Path, plan: &Plan) -> Result<Self> {
        let open = |path: &Path| {
            TensorFile::open(path).map_err(|cause| error!(Pack, "{} can't be read: {cause}", path.display()))
        };
        let (file, tables, rows) = (open(path)?, open(tables)?, plan.vocabulary as usize);
        let vector = |tensor: Option<Tensor>, size: usize| {
            let tensor = tensor.filter(|tensor| tensor.dtype == Dtype::F32 && tensor.shape == [size]);
            let values = tensor.map(|tensor| floats(tensor.bytes).collect::<Vec<_>>());
            values.ok_or_else(|| error!(Pack, "it lacks the scales of its head"))
        };
        let (scales, steps) =
            (vector(file.tensor("head.weight:scales"), rows)?, vector(tables.tensor("logit_steps"), 3)?);
        let shape = [rows, plan.hidden_size as usize];
        let fits = file.tensor(CODES).is_some_and(|codes| codes.dtype == Dtype::I8 && codes.shape == shape);
        ensure!(fits, Pack, "its head has another shape");
        Ok(Self {
            factors: scales.iter().map(|scale| scale * steps[0] * (1 << SUM_BITS) as f32).collect(),
            levels: vector(tables.tensor("logit_levels"), LEVELS)?,
            input_scale: steps[0],
            scale: steps[1],
            zero_point: steps[2],
            file,
        })
    }

    /// The logit of each of `ids`, from a row's query.
    pub fn logits(&self, query: &[f32], ids: impl Iterator<Item = usize>) -> Vec<f32> {
        // The inputs span 16 bits. Around their middle they fit an i16, which vector instructions multiply.
        let inputs: Vec<_> = query.iter().map(|value| (value / self.input_scale).round_ties_even()).collect();
        let middle = inputs.iter().copied().fold(0.0, f32::min).max(-65535.0) + 32768.0;
        let inputs: Vec<_> = inputs.iter().map(|input| (input - middle) as i16).collect();
        let codes = self.file.tensor(CODES).expect("checked codes").bytes;
        let logit = |id: usize| {
            let sum = product(&codes[id * inputs.len()..][..inputs.len()], &inputs, middle as i64);
            let value = (sum >> SUM_BITS) as f32 * self.factors[id];
            self.levels[usize::from(((value / self.scale).round_ties_even() + self.zero_point) as u16)]
        };
        ids.map(logit).collect()
    }
}

/// The sum of each weight times its input plus `offset`. No sum over 256 of them overflows an i32.
fn product(weights: &[u8], inputs: &[i16], offset: i64) -> i64 {
    let part = |(weights, inputs): (&[u8], &[i16])| {
        let terms =
            weights.iter().zip(inputs).map(|(&weight, &input)| i32::from(weight as i8) * i32::from(input));
        let total: i16 = weights.iter().map(|&weight| i16::from(weight as i8)).sum();
        i64::from(terms.sum::<i32>()) + offset * i64::from(total)
    };
    weights.chunks(256).zip(inputs.chunks(256)).map(part).sum()
}
