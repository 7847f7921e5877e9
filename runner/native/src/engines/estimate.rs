//! Draws a token from a whole vocabulary without computing every weight exactly.
//!
//! The exact weights take an exp in float64 for each id, which is most of a token's time. Estimates in float32 take a
//! tenth of that. They decide only where their error can't matter, so the token is the same.

use super::sampler::{Sampling, invert_cdf};

/// Bounds the relative error of a sum of estimates, with a factor of ten to spare.
const ERROR: f64 = 2e-5;
const BLOCK: usize = 256;

#[derive(Default)]
pub struct Estimates {
    weights: Vec<f32>,
    /// The sum of each block of them.
    blocks: Vec<f64>,
}

impl Estimates {
    /// For a sampling with no top-k. None if the estimates can't tell.
    pub fn sample(&mut self, scores: &[f32], best: f32, sampling: &Sampling, uniform: f64) -> Option<usize> {
        let factor = Some((std::f64::consts::LOG2_E / sampling.temperature) as f32)
            .filter(|factor| factor.is_normal())?;
        self.weights.clear();
        self.weights.extend(scores.iter().map(|score| exp2((score - best) * factor)));
        self.blocks.clear();
        self.blocks.extend(self.weights.chunks(BLOCK).map(sum));
        let total: f64 = self.blocks.iter().sum();
        if sampling.top_p == 1.0 && sampling.min_p == 0.0 {
            return self.invert_cdf(uniform * total, ERROR * total);
        }
        // The few ids that top-p or min-p keep get exact weights.
        let exact = |id: usize| ((f64::from(scores[id]) - f64::from(best)) / sampling.temperature).exp();
        [1e-3, 1e-4, 1e-5, 1e-6].into_iter().find_map(|floor| {
            let ids = self.heavier_than(floor / 2.0);
            let mut weights: Vec<_> = ids.iter().map(|&id| exact(id)).collect();
            let edge =
                if sampling.top_p < 1.0 { nucleus_edge(&weights, sampling.top_p * total)? } else { 0.0 };
            let lightest = Some(edge.max(sampling.min_p)).filter(|&lightest| lightest >= floor)?;
            weights.iter_mut().for_each(|weight| *weight = if *weight >= lightest { *weight } else { 0.0 });
            Some(ids[invert_cdf(&weights, uniform)])
        })
    }

    fn heavier_than(&self, floor: f64) -> Vec<usize> {
        let blocks = (0..self.blocks.len()).filter(|&block| self.blocks[block] > floor);
        let ids = blocks.flat_map(|block| block * BLOCK..self.weights.len().min((block + 1) * BLOCK));
        ids.filter(|&id| self.weights[id] > floor as f32).collect()
    }

    fn invert_cdf(&self, mut target: f64, margin: f64) -> Option<usize> {
        let mut holds_target = |weight: f64| {
            let holds = target < weight;
            target -= if holds { 0.0 } else { weight };
            holds
        };
        let start = BLOCK * self.blocks.iter().position(|&weight| holds_target(weight))?;
        let id = start + self.weights[start..].iter().position(|&weight| holds_target(weight.into()))?;
        (margin..f64::from(self.weights[id]) - margin).contains(&target).then_some(id)
    }
}

/// The smallest of the weights that add up to `needed`, if that is certain although `needed` is an estimate.
fn nucleus_edge(weights: &[f64], needed: f64) -> Option<f64> {
    let (mut sorted, mut sum) = (weights.to_vec(), 0.0);
    sorted.sort_unstable_by(|a, b| b.total_cmp(a));
    let edge = sorted.into_iter().find(|weight| {
        sum += weight;
        sum >= needed * (1.0 - ERROR)
    });
    edge.filter(|_| sum >= needed * (1.0 + ERROR))
}

/// For a power of at most 0. It has no branch or call, so the compiler uses vector instructions.
fn exp2(power: f32) -> f32 {
    const ROUNDER: f32 = 12_582_912.0; // adding it leaves the nearest integer in the low bits
    let power = if power > -126.0 { power } else { -126.0 };
    let rounded = power + ROUNDER;
    let rest = (power - (rounded - ROUNDER)) * std::f32::consts::LN_2;
    let series = [120.0, 24.0, 6.0, 2.0, 1.0, 1.0]
        .iter()
        .fold(1.0 / 720.0, |sum, factorial| sum * rest + 1.0 / factorial);
    series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}

fn sum(weights: &[f32]) -> f64 {
    let (rows, rest) = weights.as_chunks::<16>();
    let sums = rows.iter().fold([0.0; 16], |sums, row| std::array::from_fn(|lane| sums[lane] + row[lane]));
    sums.iter().chain(rest).map(|&sum| f64::from(sum)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_estimate_is_within_a_tenth_of_the_error_allowed() {
        for power in (0..100_000).map(|step| step as f32 * -0.00125) {
            assert!(
                (f64::from(exp2(power)) / f64::from(power).exp2() - 1.0).abs() < ERROR / 10.0,
                "at {power}"
            );
        }
    }
}
