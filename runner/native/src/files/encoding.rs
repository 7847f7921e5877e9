//! Quantized values as QNN defines them. Mirrors `Encoding` in qnn_llama/model/quantized.py, bit for bit.

use half::f16;
use serde::{Deserialize, Serialize};

use super::tensors::{Dtype, floats};

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DataType {
    Uint8,
    Uint16,
    Float16,
    /// Only the CPU has it.
    Float32,
}

/// real = scale * (code - zero_point). A tensor of floats has no use for either.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Encoding {
    pub dtype: DataType,
    pub scale: f32,
    pub zero_point: f32,
}

impl Encoding {
    pub const FLOAT32: Self = Self { dtype: DataType::Float32, scale: 1.0, zero_point: 0.0 };

    pub fn code_size(&self) -> usize {
        self.file_dtype().bitsize() / 8
    }

    pub fn file_dtype(&self) -> Dtype {
        match self.dtype {
            DataType::Uint8 => Dtype::U8,
            DataType::Uint16 => Dtype::U16,
            DataType::Float16 => Dtype::F16,
            DataType::Float32 => Dtype::F32,
        }
    }

    pub fn decoded(&self, codes: &[u8]) -> Vec<f32> {
        let mut real = vec![0.0; codes.len() / self.code_size()];
        self.decode(codes, &mut real);
        real
    }

    /// The same values in another encoding.
    pub fn converted(&self, codes: Vec<u8>, other: Self) -> Vec<u8> {
        if other == *self {
            return codes;
        }
        let mut converted = vec![0; codes.len() / self.code_size() * other.code_size()];
        other.encode(&self.decoded(&codes), &mut converted);
        converted
    }

    pub fn encode(&self, real: &[f32], codes: &mut [u8]) {
        if self.dtype == DataType::Float32 {
            let words = codes.as_chunks_mut().0.iter_mut().zip(real);
            return words.for_each(|(word, value)| *word = value.to_le_bytes());
        }
        // Adding this rounds a tie to even, and leaves the integer in the low bits. Unlike `round_ties_even` and a
        // cast, it compiles to vector instructions everywhere.
        const ROUNDER: f32 = 12_582_912.0;
        let (zero, highest) = (self.zero_point, if self.dtype == DataType::Uint8 { 255.0 } else { 65535.0 });
        let code =
            |value: f32| ((value / self.scale).max(-zero).min(highest - zero) + ROUNDER + zero).to_bits();
        if self.dtype == DataType::Uint8 {
            return codes.iter_mut().zip(real).for_each(|(byte, &value)| *byte = code(value) as u8);
        }
        let pairs = codes.as_chunks_mut().0.iter_mut().zip(real);
        if self.dtype == DataType::Uint16 {
            pairs.for_each(|(pair, &value)| *pair = (code(value) as u16).to_le_bytes());
        } else {
            pairs.for_each(|(pair, &value)| *pair = finite(f16::from_f32(value)).to_le_bytes());
        }
    }

    pub fn decode(&self, codes: &[u8], real: &mut [f32]) {
        if self.dtype == DataType::Float32 {
            return real.iter_mut().zip(floats(codes)).for_each(|(real, value)| *real = value);
        }
        let value = |code: f32| (code - self.zero_point) * self.scale;
        if self.dtype == DataType::Uint8 {
            return real.iter_mut().zip(codes).for_each(|(real, &byte)| *real = value(byte.into()));
        }
        let pairs = real.iter_mut().zip(codes.as_chunks().0);
        if self.dtype == DataType::Uint16 {
            pairs.for_each(|(real, &pair)| *real = value(u16::from_le_bytes(pair).into()));
        } else {
            pairs.for_each(|(real, &pair)| *real = f16::from_le_bytes(pair).to_f32());
        }
    }

    pub fn fill(&self, real: f32, codes: &mut [u8]) {
        let mut code = [0; 4];
        self.encode(&[real], &mut code);
        match self.dtype {
            DataType::Uint8 => codes.fill(code[0]),
            DataType::Float32 => codes.as_chunks_mut().0.fill(code),
            _ => codes.as_chunks_mut().0.fill([code[0], code[1]]),
        }
    }

    /// Clips float16's infinities, which would turn every later attention score into NaN.
    pub fn saturate(&self, codes: &mut [u8]) {
        if self.dtype == DataType::Float16 {
            for pair in codes.as_chunks_mut().0 {
                *pair = finite(f16::from_le_bytes(*pair)).to_le_bytes();
            }
        }
    }

    pub fn is_finite(&self, codes: &[u8]) -> bool {
        if self.dtype == DataType::Float32 {
            return floats(codes).fold(true, |finite, value| finite & value.is_finite());
        }
        let sizes = codes.as_chunks().0.iter().map(|&pair| i16::from_le_bytes(pair) & 0x7FFF);
        self.dtype != DataType::Float16 || sizes.fold(0, i16::max) < 0x7C00
    }

    /// The largest value, or NaN if there is one. Integer codes aren't decoded for it.
    pub fn largest(&self, codes: &[u8]) -> f32 {
        let pairs = codes.as_chunks().0.iter().copied();
        let code: u16 = match self.dtype {
            DataType::Uint8 => codes.iter().copied().fold(0, u8::max).into(),
            // Baseline x86 has a vector maximum for signed 16-bit numbers only.
            DataType::Uint16 => {
                (pairs.map(|pair| i16::from_le_bytes(pair) ^ i16::MIN).fold(i16::MIN, i16::max) ^ i16::MIN)
                    as u16
            }
            DataType::Float32 => {
                // As integers in the floats' order, whose maximum compiles to vector instructions. NaN is the highest.
                let flipped = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
                let key =
                    |value: f32| if value.is_nan() { i32::MAX } else { flipped(value.to_bits() as i32) };
                return f32::from_bits(flipped(floats(codes).map(key).fold(i32::MIN, i32::max)) as u32);
            }
            DataType::Float16 => {
                let values = pairs.map(|pair| f16::from_le_bytes(pair).to_f32());
                return values.fold(f32::NEG_INFINITY, |best, value| {
                    if best >= value || best.is_nan() { best } else { value }
                });
            }
        };
        (f32::from(code) - self.zero_point) * self.scale
    }
}

fn finite(value: f16) -> f16 {
    if value.is_infinite() { f16::MAX.copysign(value) } else { value }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_round_to_even_and_the_rest_clips() {
        let encoding = Encoding { dtype: DataType::Uint8, scale: 0.5, zero_point: 10.0 };
        let mut codes = [0; 4];
        encoding.encode(&[0.25, 0.75, -1e9, 1e9], &mut codes);
        assert_eq!(codes, [10, 12, 0, 255]);
    }
}
