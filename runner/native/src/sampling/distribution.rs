//! Draws a token from a row of scores, by the numbered rules at the top of runner/sampling/distribution.py.

use super::estimate::Estimates;
use crate::{Result, ensure};

pub struct Sampling {
    pub temperature: f64,
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f64,
    pub seed: u64,
}

/// `estimates` only keeps memory from one draw to the next.
pub fn draw(scores: &[f32], sampling: &Sampling, position: usize, estimates: &mut Estimates) -> Result<u32> {
    let best = estimates.read(scores);
    ensure!(
        best.is_finite(),
        Engine,
        "The model's logits aren't finite numbers. Check it with `qnn-llama verify`."
    );
    if sampling.temperature == 0.0 {
        return Ok(estimates.at_least(scores, best)[0] as u32);
    }
    let (share, &Sampling { temperature, top_p, min_p, .. }) =
        (uniform(sampling.seed, position as u64), sampling);
    let weigh = |id: usize| ((f64::from(scores[id]) - f64::from(best)) / temperature).exp();
    let pick = |ids: Vec<usize>, total: Option<(f64, f64)>, floor: f64| {
        let mut weights: Vec<_> = ids.iter().map(|&id| weigh(id)).collect();
        let lightest = min_p.max(if top_p < 1.0 { nucleus_edge(&weights, top_p, total)? } else { 0.0 });
        weights.iter_mut().for_each(|weight| *weight = if *weight >= lightest { *weight } else { 0.0 });
        (lightest >= floor).then(|| ids[invert_cdf(&weights, share)] as u32)
    };
    let estimated = if (1..scores.len()).contains(&sampling.top_k) {
        pick(estimates.top_k(scores, sampling.top_k), None, 0.0)
    } else if top_p == 1.0 && min_p == 0.0 {
        [true, false]
            .into_iter()
            .find_map(|coarse| Some(estimates.invert_cdf(scores, temperature, coarse, share)? as u32))
    } else {
        // The few ids that top-p or min-p keep get exact weights, and all others only count in the total.
        [Some(true), Some(false), None].into_iter().find_map(|coarse| {
            let total = match coarse {
                Some(coarse) => estimates.total(scores, temperature, coarse)?,
                None => [(0..scores.len()).map(weigh).sum(); 2].into(),
            };
            // Coarse bounds are too wide for a light id to lie between them.
            let mut floors =
                [1e-3, 1e-4, 1e-5, 1e-6].into_iter().take(if coarse == Some(true) { 1 } else { 4 });
            floors.find_map(|floor: f64| {
                let lowest = best + (temperature * (floor / 2.0).ln()) as f32;
                pick(estimates.at_least(scores, lowest.next_down()), Some(total), floor)
            })
        })
    };
    Ok(estimated.or_else(|| pick((0..scores.len()).collect(), None, 0.0)).expect("an exact draw"))
}

/// Output number `position` (from 0) of splitmix64 seeded with `seed`, as its top 53 bits over 2**53.
pub fn uniform(seed: u64, position: u64) -> f64 {
    let mut z = seed.wrapping_add((position + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    z = (z ^ z >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    ((z ^ z >> 31) >> 11) as f64 / (1u64 << 53) as f64
}

/// The smallest weight that top-p keeps. If `weights` are only the heaviest, `total` has bounds on the sum of all,
/// and the answer is None unless it is the same between them.
fn nucleus_edge(weights: &[f64], top_p: f64, total: Option<(f64, f64)>) -> Option<f64> {
    let (mut sorted, mut sum) = (weights.to_vec(), 0.0);
    let (least, most) = total.unwrap_or_else(|| [weights.iter().sum(); 2].into());
    sorted.sort_unstable_by(|a, b| b.total_cmp(a));
    let edge = sorted.into_iter().find(|weight| {
        sum += weight;
        sum >= top_p * least
    });
    edge.filter(|_| sum >= top_p * most).or(total.is_none().then_some(0.0))
}

/// The first index at which the running sum exceeds that share of the total, or else the last with a weight.
fn invert_cdf(weights: &[f64], share: f64) -> usize {
    let (target, mut sum) = (share * weights.iter().sum::<f64>(), 0.0);
    let first = weights.iter().position(|weight| {
        sum += weight;
        sum > target
    });
    first.or(weights.iter().rposition(|&weight| weight > 0.0)).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_are_splitmix64() {
        assert_eq!(uniform(0, 0), (0xE220_A839_7B1D_CDAF_u64 >> 11) as f64 / (1u64 << 53) as f64);
    }
}
