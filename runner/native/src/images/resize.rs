//! Resizing that gives Pillow 13's very bytes, since the models' processors use Pillow.
//!
//! It is two convolutions with fixed-point weights, one for each axis, and rounds to bytes after each.

use std::collections::VecDeque;
use std::f64::consts::PI;

use super::pixels::Pixels;
use crate::Result;
use crate::files::image_format::Filter;

const FRACTION_BITS: u32 = 22;
const HALF: i32 = 1 << (FRACTION_BITS - 1);

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let (x, sinc) = (distance.abs(), |x: f64| if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) });
        match self {
            _ if x >= self.radius() => 0.0,
            Self::Bilinear => 1.0 - x,
            // Keys' cubic, with a = -0.5.
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// One output pixel's weights, for the input pixels from `first` on.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

/// When it shrinks, the filter widens by the same factor, so that every input pixel counts.
fn taps(filter: Filter, from: usize, to: usize) -> Vec<Taps> {
    let scale = from as f64 / to as f64;
    let (reach, step) = (filter.radius() * scale.max(1.0), 1.0 / scale.max(1.0));
    let of_pixel = |index| {
        let centre = (index as f64 + 0.5) * scale;
        let (first, end) = ((centre - reach + 0.5) as usize, from.min((centre + reach + 0.5) as usize));
        let real = Vec::from_iter((first..end).map(|at| filter.weight((at as f64 - centre + 0.5) * step)));
        let sum: f64 = real.iter().sum();
        let weights = real.iter().map(|weight| (weight / sum * f64::from(1 << FRACTION_BITS)).round() as i32);
        Taps { first, weights: weights.collect() }
    };
    (0..to).map(of_pixel).collect()
}

fn to_byte(sum: i32) -> u8 {
    (sum >> FRACTION_BITS).clamp(0, 255) as u8
}

fn resize_row(row: &[u8], columns: &[Taps]) -> Vec<u8> {
    let pixel = |taps: &Taps| {
        let mut sums = [HALF; 3];
        for (rgb, weight) in row.as_chunks::<3>().0[taps.first..].iter().zip(&taps.weights) {
            sums.iter_mut().zip(rgb).for_each(|(sum, &byte)| *sum += i32::from(byte) * weight);
        }
        sums.map(to_byte)
    };
    Vec::from_iter(columns.iter().map(pixel)).into_flattened()
}

/// RGB bytes [height, width, 3]. Each row of the image is read once, and few are held at a time.
pub fn resize(image: &Pixels, (width, height): (usize, usize), filter: Filter) -> Result<Vec<u8>> {
    let columns = taps(filter, image.width, width);
    // The order changes the rounding. Pillow starts with the height if that loses over twice as many pixels.
    let height_first = image.height.saturating_sub(height) > 2 * image.width.saturating_sub(width);
    let (mut held, mut next) = (VecDeque::<Vec<u8>>::new(), 0); // the rows just before `next`
    let mut resized = Vec::with_capacity(width * height * 3);
    for Taps { first, weights } in taps(filter, image.height, height) {
        while next < first + weights.len() {
            let mut row = vec![0; image.width * 3];
            (image.read_row)(next, &mut row)?;
            held.push_back(if height_first { row } else { resize_row(&row, &columns) });
            next += 1;
        }
        held.drain(..held.len() - (next - first));
        let mut sums = vec![HALF; held[0].len()];
        for (row, weight) in held.iter().zip(weights) {
            sums.iter_mut().zip(row).for_each(|(sum, &byte)| *sum += i32::from(byte) * weight);
        }
        let row = Vec::from_iter(sums.into_iter().map(to_byte));
        resized.extend(if height_first { resize_row(&row, &columns) } else { row });
    }
    Ok(resized)
}
