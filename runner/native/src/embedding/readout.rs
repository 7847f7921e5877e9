//! The last layer's rows to a vector: a norm, pooling, and the dense layers.

use crate::engines::Engine;
use crate::files::pooling::{Activation, Mode, Pooling};
use crate::{Result, ensure, error};

pub struct Readout {
    hidden_size: usize,
    /// Each one's weight [out, in] and bias.
    layers: Vec<(Vec<f32>, Vec<f32>)>,
}

impl Readout {
    pub fn new(pooling: &Pooling, engine: &Engine) -> Result<Self> {
        let hidden_size = engine.plan().hidden_size as usize;
        let (mut layers, mut size) = (Vec::new(), hidden_size);
        for index in 0..pooling.dense.len() {
            let read = |part: &str| {
                engine
                    .table(&format!("dense_{index}.{part}"))?
                    .ok_or_else(|| error!(Pack, "it lacks a dense layer"))
            };
            let ((shape, weight), (_, bias)) = (read("weight")?, read("bias")?);
            let fits = !bias.is_empty() && shape == [bias.len(), size] && weight.len() == bias.len() * size;
            ensure!(fits, Pack, "its dense layers don't fit each other");
            size = bias.len();
            layers.push((weight, bias));
        }
        ensure!((1..=size).contains(&pooling.dimensions), Pack, "its dense layers give too few dimensions");
        Ok(Self { hidden_size, layers })
    }

    /// `rows` is [T, hidden].
    pub fn apply(&self, pooling: &Pooling, rows: &[f32]) -> Vec<f32> {
        let size = self.hidden_size;
        let rows = match pooling.mode {
            Mode::Mean => rows,
            Mode::Cls => &rows[..size],
            Mode::LastToken => &rows[rows.len() - size..],
        };
        let mut sums = vec![0.0; size];
        for row in rows.chunks(size) {
            let values = row.iter().map(|&value| f64::from(value));
            let mean = if pooling.centred { values.clone().sum::<f64>() / size as f64 } else { 0.0 };
            let variance = values.clone().map(|value| (value - mean).powi(2)).sum::<f64>() / size as f64;
            let scale = (variance + pooling.norm_eps).sqrt().recip();
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += (value - mean) * scale);
        }
        let mut vector = Vec::from_iter(sums.iter().map(|sum| (sum / (rows.len() / size) as f64) as f32));
        for ((weight, bias), activation) in self.layers.iter().zip(&pooling.dense) {
            let outputs = weight.chunks(vector.len()).zip(bias).map(|(row, bias)| {
                let sum = row.iter().zip(&vector).map(|(a, b)| a * b).sum::<f32>() + bias;
                match activation {
                    Activation::None => sum,
                    Activation::Tanh => sum.tanh(),
                    Activation::Sigmoid => 0.5 + 0.5 * (sum / 2.0).tanh(),
                }
            });
            vector = outputs.collect();
        }
        if pooling.normalize {
            let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
            vector.iter_mut().for_each(|value| *value /= length);
        }
        vector
    }
}
