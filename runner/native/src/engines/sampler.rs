//! Turns a row of logits into a token, by the numbered rules at the top of runner/sampling/sampler.py.

use std::borrow::Cow;

use serde::Deserialize;

use super::estimate::Estimates;
use super::step::Step;
use crate::files::encoding::Encoding;
use crate::{Result, ensure};

pub const PENALTY_TOKENS: usize = 64;

/// How a token is drawn. A draw depends only on the seed and the token's position.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sampling {
    pub temperature: f64,
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f64,
    pub repetition_penalty: f64,
    pub seed: u64,
}

/// Asks for a token for each wanted row, in place of the row's logits.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pick {
    pub sampling: Sampling,
    /// Ids from here up pad the embedding, and are never picked.
    pub vocabulary: usize,
    /// The tokens before the step that the repetition penalty looks at.
    pub recent: Vec<u32>,
    /// A bit for each id, least significant first. None allows all.
    #[serde(skip)]
    pub allowed: Option<Vec<u8>>,
    /// A draft that the picks before it refute takes its likeliest token, which is far quicker to find.
    pub branch_only: bool,
}

impl Pick {
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.vocabulary > 0 && self.sampling.temperature >= 0.0,
            Usage,
            "The sampling settings are out of range."
        );
        Ok(())
    }
}

pub struct Picked {
    pub token: u32,
    refuted: bool,
}

/// One row of the head's output: runs of codes in the order of their ids.
pub struct Logits<'a>(pub Vec<(Encoding, Cow<'a, [u8]>)>);

impl Logits<'_> {
    /// The runs with their first ids, cut to the ids below `limit`.
    pub(super) fn runs(&self, limit: usize) -> impl Iterator<Item = (usize, Encoding, &[u8])> {
        self.0.iter().scan(0, move |next, (encoding, codes)| {
            let (first, count) = (*next, (codes.len() / encoding.code_size()).min(limit - *next));
            *next += count;
            (count > 0).then(|| (first, *encoding, &codes[..count * encoding.code_size()]))
        })
    }

    /// They stay codes, as most rows of a tree of drafts are never decoded.
    pub fn into_owned(self) -> Logits<'static> {
        Logits(self.0.into_iter().map(|(encoding, codes)| (encoding, codes.into_owned().into())).collect())
    }

    pub fn to_floats(&self) -> Vec<f32> {
        let mut real = Vec::new();
        self.decode(usize::MAX, &mut real);
        real
    }

    /// Appends the logits of the ids below `limit`.
    fn decode(&self, limit: usize, real: &mut Vec<f32>) {
        for (_, encoding, codes) in self.runs(limit) {
            let start = real.len();
            real.resize(start + codes.len() / encoding.code_size(), 0.0);
            encoding.decode(codes, &mut real[start..]);
        }
    }

    /// The likeliest id below `limit`, if it can be found with no decoding.
    fn largest_code(&self, limit: usize) -> Option<usize> {
        let mut best = (0, f32::NEG_INFINITY);
        for (first, encoding, codes) in self.runs(limit) {
            let (index, score) = encoding.largest(codes)?;
            if score > best.1 {
                best = (first + index, score);
            }
        }
        Some(best.0)
    }
}

/// Keeps its vocabulary-sized buffers from one row to the next.
#[derive(Default)]
pub struct Picker {
    scores: Vec<f32>,
    weights: Vec<f64>,
    estimates: Estimates,
}

impl Picker {
    /// The token for the step's next wanted row, after those that gave `earlier`.
    pub fn pick(&mut self, logits: &Logits, step: &Step, pick: &Pick, earlier: &[Picked]) -> Result<Picked> {
        let (row, sampling) = (step.rows[earlier.len()], &pick.sampling);
        let parent =
            earlier.iter().zip(&step.rows).rfind(|(_, earlier)| Some(**earlier) == step.parents[row]);
        let refuted = pick.branch_only
            && parent.is_some_and(|(parent, _)| parent.refuted || parent.token != step.tokens[row]);
        let greedy = refuted || sampling.temperature == 0.0;
        let newest_first =
            || step.lineage(row).map(|row| step.tokens[row]).chain(pick.recent.iter().rev().copied());
        let penalty = sampling.repetition_penalty;
        // A penalty above 1 only lowers logits, so the likeliest token stays so unless it is penalized itself.
        if greedy
            && pick.allowed.is_none()
            && penalty >= 1.0
            && let Some(id) = logits.largest_code(pick.vocabulary)
            && (penalty == 1.0 || !newest_first().take(PENALTY_TOKENS).any(|seen| seen as usize == id))
        {
            return Ok(Picked { token: id as u32, refuted });
        }
        self.scores.clear();
        logits.decode(pick.vocabulary, &mut self.scores);
        penalize(&mut self.scores, newest_first(), sampling);
        let token = self.choose(pick, greedy, step.view.length + step.lineage(row).count())?;
        Ok(Picked { token, refuted })
    }

    /// The token that follows the ids `before`. `bias` is added before the repetition penalty, `penalties` after.
    pub fn pick_after(
        &mut self,
        logits: &[f32],
        pick: &Pick,
        before: &[u32],
        bias: &[(u32, f32)],
        penalties: &[(u32, f32)],
    ) -> Result<u32> {
        self.scores.clear();
        self.scores.extend_from_slice(&logits[..pick.vocabulary]);
        add(&mut self.scores, bias);
        penalize(&mut self.scores, before.iter().rev().copied(), &pick.sampling);
        add(&mut self.scores, penalties);
        self.choose(pick, pick.sampling.temperature == 0.0, before.len())
    }

    fn choose(&mut self, pick: &Pick, greedy: bool, position: usize) -> Result<u32> {
        if let Some(allowed) = &pick.allowed {
            forbid(&mut self.scores, allowed);
        }
        let best = largest(&self.scores);
        ensure!(
            best.is_finite(),
            Engine,
            "The model's logits aren't finite numbers. Check it with `qnn-llama verify`."
        );
        Ok(match greedy {
            true => self.scores.iter().position(|&score| score == best).expect("the largest score"),
            false => self.sample(best, &pick.sampling, position),
        } as u32)
    }

    fn sample(&mut self, best: f32, sampling: &Sampling, position: usize) -> usize {
        let (scores, weights) = (&self.scores, &mut self.weights);
        let ids = (1..scores.len()).contains(&sampling.top_k).then(|| top_k(scores, sampling.top_k));
        let uniform = draw(sampling.seed, position as u64);
        if ids.is_none()
            && let Some(id) = self.estimates.sample(scores, best, sampling, uniform)
        {
            return id;
        }
        let weigh = |score: f32| ((f64::from(score) - f64::from(best)) / sampling.temperature).exp();
        weights.clear();
        match &ids {
            Some(ids) => weights.extend(ids.iter().map(|&id| weigh(scores[id]))),
            None => weights.extend(scores.iter().map(|&score| weigh(score))),
        }
        let lightest = sampling.min_p.max(if sampling.top_p < 1.0 {
            nucleus_edge(weights, sampling.top_p)
        } else {
            0.0
        });
        if lightest > 0.0 {
            weights.iter_mut().for_each(|weight| *weight = if *weight >= lightest { *weight } else { 0.0 });
        }
        let index = invert_cdf(weights, uniform);
        ids.map_or(index, |ids| ids[index])
    }
}

/// Output number `position` (from 0) of splitmix64 seeded with `seed`, as its top 53 bits over 2**53.
pub fn draw(seed: u64, position: u64) -> f64 {
    let mut z = seed.wrapping_add((position + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    z = (z ^ z >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    ((z ^ z >> 31) >> 11) as f64 / (1u64 << 53) as f64
}

fn add(scores: &mut [f32], amounts: &[(u32, f32)]) {
    for &(id, amount) in amounts {
        if let Some(score) = scores.get_mut(id as usize) {
            *score += amount;
        }
    }
}

fn penalize(scores: &mut [f32], newest_first: impl Iterator<Item = u32>, sampling: &Sampling) {
    let penalty = sampling.repetition_penalty as f32;
    let mut seen: Vec<_> = newest_first.take(PENALTY_TOKENS).collect();
    seen.sort_unstable();
    seen.dedup();
    for id in seen {
        if let Some(score) = scores.get_mut(id as usize) {
            *score = if *score > 0.0 { *score / penalty } else { *score * penalty };
        }
    }
}

pub fn forbid(scores: &mut [f32], allowed: &[u8]) {
    for (eight, &bits) in scores.chunks_mut(8).zip(allowed.iter().chain(std::iter::repeat(&0))) {
        match bits {
            0 => eight.fill(f32::NEG_INFINITY),
            0xFF => {}
            _ => (eight.iter_mut().enumerate().filter(|(bit, _)| bits >> bit & 1 == 0))
                .for_each(|(_, score)| *score = f32::NEG_INFINITY),
        }
    }
}

/// NaN if any score is. Sixteen running maxima let the compiler use vector instructions.
pub fn largest(scores: &[f32]) -> f32 {
    let (blocks, rest) = scores.as_chunks::<16>();
    let mut maxima = [f32::NEG_INFINITY; 16];
    for block in blocks {
        maxima =
            std::array::from_fn(|lane| if block[lane] > maxima[lane] { block[lane] } else { maxima[lane] });
    }
    let any_nan = scores.iter().fold(false, |found, score| found | score.is_nan());
    if any_nan { f32::NAN } else { maxima.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max) }
}

/// The ids of the k largest scores, in the order of the ids. Lower ids win a tie.
pub fn top_k(scores: &[f32], k: usize) -> Vec<usize> {
    let keep_best = |ids: &mut Vec<usize>| {
        ids.select_nth_unstable_by(k - 1, |&a, &b| {
            (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)).then(a.cmp(&b))
        });
        ids.truncate(k);
        scores[ids[k - 1]]
    };
    let mut ids: Vec<_> = (0..k).collect();
    let mut floor = keep_best(&mut ids);
    for (block, start) in scores[k..].chunks(64).zip((k..).step_by(64)) {
        // Nearly every block has no such score, which a fold finds with vector instructions.
        if block.iter().fold(false, |found, &score| found | (score > floor)) {
            ids.extend((start..start + block.len()).filter(|&id| scores[id] > floor));
            if ids.len() >= 2 * k + 64 {
                floor = keep_best(&mut ids);
            }
        }
    }
    keep_best(&mut ids);
    ids.sort_unstable();
    ids
}

/// The smallest weight that top-p keeps. Weights are sorted a band at a time, as the first is usually enough.
fn nucleus_edge(weights: &[f64], top_p: f64) -> f64 {
    let (needed, mut sum) = (top_p * total(weights), 0.0);
    for limits in [f64::INFINITY, 1e-3, 1e-4, 1e-5, 0.0].windows(2) {
        let mut band: Vec<_> =
            weights.iter().copied().filter(|&weight| weight > limits[1] && weight <= limits[0]).collect();
        band.sort_unstable_by(|a, b| b.total_cmp(a));
        for weight in band {
            sum += weight;
            if sum >= needed {
                return weight;
            }
        }
    }
    0.0
}

/// In eight running sums, since one would wait for each addition to finish.
fn total(weights: &[f64]) -> f64 {
    let (blocks, rest) = weights.as_chunks::<8>();
    let sums =
        blocks.iter().fold([0.0; 8], |sums, block| std::array::from_fn(|lane| sums[lane] + block[lane]));
    sums.iter().chain(rest).sum()
}

pub fn invert_cdf(weights: &[f64], uniform: f64) -> usize {
    const BLOCK: usize = 512;
    let blocks: Vec<_> = weights.chunks(BLOCK).map(total).collect();
    let (block, rest) = first_above(&blocks, uniform * blocks.iter().sum::<f64>());
    block * BLOCK + first_above(&weights[block * BLOCK..weights.len().min((block + 1) * BLOCK)], rest).0
}

/// The first index at which the running sum exceeds `target`, or else the last with a weight; and what was
/// left of the target before that index.
fn first_above(weights: &[f64], target: f64) -> (usize, f64) {
    let (mut sum, mut found) = (0.0, (0, target));
    for (index, &weight) in weights.iter().enumerate().filter(|(_, weight)| **weight > 0.0) {
        found = (index, target - sum);
        sum += weight;
        if sum > target {
            break;
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_are_splitmix64() {
        assert_eq!(draw(0, 0), (0xE220_A839_7B1D_CDAF_u64 >> 11) as f64 / (1u64 << 53) as f64);
    }

    #[test]
    fn top_k_equals_a_stable_sort() {
        for (seed, k) in [(1, 1), (2, 7), (3, 500), (4, 2999)] {
            let scores: Vec<_> = (0..3000).map(|id| (draw(seed, id) * 200.0).floor() as f32).collect();
            let mut expected: Vec<_> = (0..scores.len()).collect();
            expected.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            expected.truncate(k);
            expected.sort_unstable();
            assert_eq!(top_k(&scores, k), expected);
        }
    }
}
