//! Finds what a draw needs of a whole vocabulary without looking closely at every id.
//!
//! The largest score of each block of ids rules most blocks out. Where all ids count, their exact weights would take an
//! exp in float64 each, which is most of a token's time. Estimates in float32 take a tenth of that, and decide only
//! where their error can't matter, so the token is the same.

/// Bounds the relative error of a sum of estimates, with a factor of ten to spare.
const ERROR: f64 = 2e-5;
const COARSE_ERROR: f64 = 0.04;
const BLOCK: usize = 256;

#[derive(Default)]
pub struct Estimates {
    /// The largest score of each block, and of all.
    maxima: Vec<f32>,
    best: f32,
    /// The estimated weight of each block.
    sums: Vec<f64>,
}

impl Estimates {
    /// Comes first for each row. Returns the largest score, or NaN if there is one.
    pub fn read(&mut self, scores: &[f32]) -> f32 {
        self.maxima.clear();
        self.maxima.extend(scores.chunks(BLOCK).map(largest));
        self.best = largest(&self.maxima);
        self.best
    }

    /// The ids whose scores are `lowest` or more, in order.
    pub fn at_least(&self, scores: &[f32], lowest: f32) -> Vec<usize> {
        let blocks = (0..self.maxima.len()).filter(|&block| self.maxima[block] >= lowest);
        let ids = blocks.flat_map(|block| block * BLOCK..scores.len().min((block + 1) * BLOCK));
        ids.filter(|&id| scores[id] >= lowest).collect()
    }

    /// The ids of the k largest scores, in the order of the ids. Lower ids win a tie.
    pub fn top_k(&self, scores: &[f32], k: usize) -> Vec<usize> {
        // k blocks each hold a score of at least `floor`.
        let mut maxima = self.maxima.clone();
        let floor =
            (k <= maxima.len()).then(|| *maxima.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1);
        let mut ids = self.at_least(scores, floor.unwrap_or(f32::NEG_INFINITY));
        ids.select_nth_unstable_by(k - 1, |&a, &b| {
            (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)).then(a.cmp(&b))
        });
        ids.truncate(k);
        ids.sort_unstable();
        ids
    }

    /// Bounds on the sum of all weights. None at a temperature that float32 can't work with.
    ///
    /// `coarse` takes a quarter of the time, and is enough where a few ids have most of the weight.
    pub fn total(&mut self, scores: &[f32], temperature: f64, coarse: bool) -> Option<(f64, f64)> {
        let (best, factor, mut error) = (self.best, factor(temperature)?, 0.0);
        self.sums.clear();
        for (block, largest) in scores.chunks(BLOCK).zip(&self.maxima) {
            let (sum, share) = match (largest - best) * factor {
                // Such blocks add less than a tenth of the error allowed, even in the largest vocabulary.
                ..-40.0 => (0.0, 0.0),
                ..-10.0 if coarse => {
                    (sum_of(block, |score| coarse_exp2((score - best) * factor)), COARSE_ERROR)
                }
                _ => (sum_of(block, |score| exp2((score - best) * factor)), ERROR),
            };
            self.sums.push(sum);
            error += sum * share;
        }
        let total: f64 = self.sums.iter().sum();
        Some((total - error, total + error))
    }

    /// The id at which the running sum of all weights exceeds that share of them. None if the estimates can't tell.
    pub fn invert_cdf(
        &mut self,
        scores: &[f32],
        temperature: f64,
        coarse: bool,
        share: f64,
    ) -> Option<usize> {
        let ((least, most), factor) = (self.total(scores, temperature, coarse)?, factor(temperature)?);
        let (mut target, margin) = (share * least.midpoint(most), (most - least) / 2.0);
        let mut holds_target = |weight: f64| {
            let holds = target < weight;
            target -= if holds { 0.0 } else { weight };
            holds
        };
        let weight = |id: usize| f64::from(exp2((scores[id] - self.best) * factor));
        let start = BLOCK * self.sums.iter().position(|&sum| holds_target(sum))?;
        let id = (start..scores.len()).find(|&id| holds_target(weight(id)))?;
        (margin..weight(id) - margin).contains(&target).then_some(id)
    }
}

/// What a difference of scores is multiplied by to give its weight's power of two.
fn factor(temperature: f64) -> Option<f32> {
    Some((std::f64::consts::LOG2_E / temperature) as f32).filter(|factor| factor.is_normal())
}

/// NaN if any score is. Sixteen running maxima let the compiler use vector instructions.
fn largest(scores: &[f32]) -> f32 {
    let (rows, rest) = scores.as_chunks::<16>();
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    let maxima = rows.iter().fold([f32::NEG_INFINITY; 16], |maxima, row| {
        std::array::from_fn(|lane| larger(maxima[lane], row[lane]))
    });
    let any_nan = scores.iter().fold(false, |found, score| found | score.is_nan());
    if any_nan { f32::NAN } else { maxima.iter().chain(rest).copied().fold(f32::NEG_INFINITY, larger) }
}

fn sum_of(scores: &[f32], weigh: impl Fn(f32) -> f32) -> f64 {
    let mut weights = [0.0; BLOCK];
    weights.iter_mut().zip(scores).for_each(|(weight, &score)| *weight = weigh(score));
    let rows = weights.as_chunks::<16>().0.iter();
    let sums = rows.fold([0.0; 16], |sums, row| std::array::from_fn(|lane| sums[lane] + row[lane]));
    sums.into_iter().map(f64::from).sum()
}

/// A straight line between powers of two: the sum leaves the power in the low bits, in 128ths.
fn coarse_exp2(power: f32) -> f32 {
    const BIASED: f32 = 98_304.0 + 127.0;
    let power = if power > -126.0 { power } else { -126.0 };
    0.97 * f32::from_bits((power + BIASED).to_bits() << 16)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimates_are_within_the_errors_allowed() {
        for power in (0..100_000).map(|step| step as f32 * -0.00125) {
            let error = |estimate: f32| (f64::from(power).exp2() / f64::from(estimate) - 1.0).abs();
            assert!(error(exp2(power)) < ERROR / 10.0, "at {power}");
            assert!(error(coarse_exp2(power)) < COARSE_ERROR - ERROR, "at {power}");
        }
    }

    #[test]
    fn top_k_equals_a_stable_sort() {
        let scores: Vec<f32> = (0..3000u32).map(|id| (id.wrapping_mul(2_654_435_761) >> 24) as f32).collect();
        let (mut ranked, mut estimates) = (Vec::from_iter(0..scores.len()), Estimates::default());
        ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        estimates.read(&scores);
        for k in [1, 7, 12, 500, 2999] {
            let mut expected = ranked[..k].to_vec();
            expected.sort_unstable();
            assert_eq!(estimates.top_k(&scores, k), expected);
        }
    }
}
