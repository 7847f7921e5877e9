//! Guesses the next tokens from n-grams, as a tree for one call to verify. runner/speculation/drafts.py explains the
//! method, and this gives the same trees.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::engines::logits::Logits;
use crate::engines::sequence::common_prefix;
use crate::files::continuations::Continuations;
use crate::files::description::Plan;
use crate::sampling::grammar::{Grammar, Guesses};
use crate::sampling::sampler::{Link, Sampler};

/// Witten-Bell smoothing: for each length of n-gram, the weight per follower that it leaves to shorter ones.
const SMOOTHING: [(usize, f64); 5] = [(6, 0.5), (3, 1.5), (2, 2.0), (1, 3.0), (0, 0.0)];
const LONGEST: usize = SMOOTHING[0].0;
/// The same for the pack's, but for all followers together.
const STORED_SMOOTHING: [(usize, f64); 3] = [(3, 3.0), (2, 4.0), (1, 4.0)];
/// Of what is left for single tokens' frequencies.
const STORED_SHARE: f64 = 0.8;
/// Of a draft model's predictions, against the n-grams'.
const MODEL_SHARE: f64 = 0.8;
/// The most guesses after a guess.
const FOLLOWERS: usize = 8;
/// Of the likeliest tokens after each row.
const LEARNED: usize = 3;
/// Of a row's pick, against a token of the conversation.
const PICK_WEIGHT: f64 = 0.5;
const LOOKAHEAD_SHARE: f64 = 0.15;
/// Beyond those of the conversation; the counts then start afresh.
const MAX_NGRAMS: usize = 16_000;
/// Drafting pauses while fewer than this share of recent drafts had a right token.
const WORTHWHILE: f64 = 0.1;
const CONFIDENT: f64 = 0.6;
/// The temperature at which chances tell how often a guess is a greedy reply's token.
const SOFTNESS: f64 = 0.6;

/// A draft model's, by the branch of drafts that they follow.
pub type Predictions = HashMap<Vec<u32>, Guesses>;

fn last(tokens: &[u32], count: usize) -> &[u32] {
    &tokens[tokens.len().saturating_sub(count)..]
}

fn add(weighted: &mut Guesses, token: u32, weight: f64) {
    match weighted.iter_mut().find(|(known, _)| *known == token) {
        Some((_, sum)) => *sum += weight,
        None => weighted.push((token, weight)),
    }
}

/// The likeliest few tokens of a row, with chances that are good enough to draft by.
pub fn predicted_by(logits: &Logits, sampler: &Sampler<impl Link>) -> Guesses {
    let best = logits.likeliest(sampler.vocabulary(), FOLLOWERS).unwrap_or_default();
    let softness = SOFTNESS + sampler.sampling.temperature / 2.0;
    let weight = |logit: f32| ((f64::from(logit) - f64::from(best[0].1)) / softness).exp();
    let total: f64 = best.iter().map(|&(_, logit)| weight(logit)).sum();
    best.iter().map(|&(id, logit)| (id, weight(logit) / total)).collect()
}

/// Row 0 is the last token that is certain. Every other row guesses what follows its parent.
#[derive(Default)]
pub struct Tree {
    pub tokens: Vec<u32>,
    pub parents: Vec<Option<usize>>,
    /// That each row comes true.
    pub chances: Vec<f64>,
    /// The tokens up to and including each row.
    ngrams: Vec<Vec<u32>>,
}

impl Tree {
    fn add(&mut self, parent: Option<usize>, tokens: &[u32], chance: f64) {
        self.chances.push(chance);
        self.tokens.extend(tokens.last());
        self.parents.push(parent);
        self.ngrams.push(last(tokens, LONGEST).to_vec());
    }

    /// The guesses from the root down to `row`.
    pub fn branch(&self, row: usize) -> Vec<u32> {
        self.parents[row].map_or(Vec::new(), |parent| [self.branch(parent), vec![self.tokens[row]]].concat())
    }

    pub fn child(&self, parent: usize, token: u32) -> Option<usize> {
        (1..self.tokens.len()).find(|&row| (self.parents[row], self.tokens[row]) == (Some(parent), token))
    }
}

/// The tokens seen after one n-gram.
#[derive(Default)]
struct Followers {
    /// Each token, how many others came before it, and its weight. Sorted by token, as a list can have thousands.
    weights: Vec<(u32, u32, f64)>,
    /// The tokens, the heaviest first.
    ranked: Vec<u32>,
    total: f64,
    ranked_at: f64,
}

impl Followers {
    fn add(&mut self, token: u32, weight: f64) {
        match self.place(token) {
            Ok(at) => self.weights[at].2 += weight,
            Err(at) => self.weights.insert(at, (token, self.weights.len() as u32, weight)),
        }
        self.total += weight;
    }

    fn place(&self, token: u32) -> Result<usize, usize> {
        self.weights.binary_search_by_key(&token, |each| each.0)
    }

    /// Shares the trusted part of `mass` among the `count` likeliest tokens. Returns the rest.
    fn interpolate(&mut self, chances: &mut Guesses, count: usize, mass: f64, smoothing: f64) -> f64 {
        if self.total == 0.0 {
            return mass;
        }
        // A long list's order hardly changes with one more token.
        if self.total > 1.03 * self.ranked_at {
            let mut ranked = self.weights.clone();
            ranked.sort_unstable_by(|a, b| b.2.total_cmp(&a.2).then(a.1.cmp(&b.1)));
            self.ranked = ranked.into_iter().map(|each| each.0).collect();
            self.ranked_at = self.total;
        }
        let unit = mass / (self.total + smoothing * self.weights.len() as f64);
        for &token in self.ranked.iter().take(count) {
            add(chances, token, unit * self.weights[self.place(token).expect("a ranked token")].2);
        }
        mass - unit * self.total
    }
}

/// Like `Followers::interpolate`, from the table.
fn interpolate_stored(
    stored: &Continuations,
    ngram: &[u32],
    chances: &mut Guesses,
    count: usize,
    mass: f64,
    smoothing: f64,
) -> f64 {
    let Some((total, followers)) = stored.after(ngram) else { return mass };
    let unit = mass / (f64::from(total) + smoothing);
    followers.iter().take(count).for_each(|&(token, weight)| add(chances, token, unit * f64::from(weight)));
    mass - unit * f64::from(total)
}

pub struct Drafter {
    stored: Option<Arc<Continuations>>,
    stop_ids: BTreeSet<u32>,
    followers: HashMap<Vec<u32>, Followers>,
    read: Vec<u32>,
    lookahead: Followers,
    first_guesses: Guesses,
    hit_rate: f64,
    row_cost: f64,
    /// A state takes drafts only as one chain.
    most_children: usize,
}

impl Drafter {
    pub fn new(stop_ids: BTreeSet<u32>, stored: Option<Arc<Continuations>>, plan: &Plan) -> Self {
        let (followers, read, lookahead, first_guesses) = Default::default();
        Self {
            stored,
            stop_ids,
            followers,
            read,
            lookahead,
            first_guesses,
            hit_rate: 4.0 * WORTHWHILE,
            row_cost: plan.row_cost,
            most_children: if plan.states.is_empty() { usize::MAX } else { 1 },
        }
    }

    /// The likeliest tree after `ids`, of at most `rows` rows and `depth` guesses in a branch.
    pub fn draft(
        &mut self,
        ids: &[u32],
        rows: usize,
        depth: usize,
        grammar: Option<&Grammar>,
        predictions: &Predictions,
    ) -> Tree {
        self.read_conversation(ids);
        let mut tree = Tree::default();
        tree.add(None, ids, 1.0);
        let narrow = |tree: &Tree, row: usize, guesses: Guesses| match grammar {
            Some(grammar) => grammar.narrow(&tree.branch(row), guesses),
            None => guesses,
        };
        self.first_guesses =
            narrow(&tree, 0, self.guesses(&tree.ngrams[0], rows - 1, predictions.get(&Vec::new()), true));
        let promising = |&(_, chance): &(u32, f64)| self.hit_rate >= WORTHWHILE || chance >= CONFIDENT;
        if depth < 1 || !self.first_guesses.first().is_some_and(promising) {
            return tree;
        }
        // (minus the chance, parent, token, level), taken from the smallest up
        let mut frontier: Vec<_> = self
            .first_guesses
            .iter()
            .take(self.most_children)
            .map(|&(token, chance)| (-chance, 0, token, 1))
            .collect();
        while !frontier.is_empty() && tree.tokens.len() < rows {
            let best = (1..frontier.len())
                .fold(0, |best, next| if frontier[next] < frontier[best] { next } else { best });
            let ((cost, parent, token, level), row) = (frontier.swap_remove(best), tree.tokens.len());
            // A row must add a larger share to the expected tokens than to the time.
            if -cost * (1.0 + self.row_cost * (row - 1) as f64)
                < self.row_cost * tree.chances.iter().sum::<f64>()
            {
                break;
            }
            tree.add(Some(parent), &[&tree.ngrams[parent][..], &[token]].concat(), -cost);
            if level < depth && row + 1 < rows {
                let (count, predicted) = (FOLLOWERS.min(rows - row - 1), predictions.get(&tree.branch(row)));
                let followers = narrow(&tree, row, self.guesses(&tree.ngrams[row], count, predicted, false));
                frontier.extend(
                    followers
                        .into_iter()
                        .take(self.most_children)
                        .map(|(token, chance)| (cost * chance, row, token, level + 1)),
                );
            }
        }
        tree
    }

    /// Takes in what the model picked after each row, or found likely there.
    pub fn learn(&mut self, tree: &Tree, picks: &[Guesses], accepted: &[usize]) {
        // Guesses are scored even while drafting pauses, which is how it resumes.
        let hit = self.first_guesses.iter().any(|&(token, _)| token == picks[0][0].0);
        self.hit_rate += (f64::from(hit) - self.hit_rate) / 8.0;
        self.lookahead = Followers::default();
        for (row, ngram) in tree.ngrams.iter().enumerate() {
            for &(token, chance) in picks[row].iter().take(LEARNED) {
                if !accepted.contains(&row) {
                    self.count(last(ngram, 3), token, PICK_WEIGHT * chance);
                }
                if tree.parents[row].as_ref() == accepted.last() {
                    self.lookahead.add(token, chance); // after a wrong guess at the token that is now known
                }
            }
        }
    }

    fn read_conversation(&mut self, ids: &[u32]) {
        if self.followers.len() > MAX_NGRAMS + SMOOTHING.len() * ids.len() {
            (self.followers, self.read) = Default::default();
        }
        let known = common_prefix(&self.read, ids);
        for position in known..ids.len() {
            self.count(last(&ids[..position], LONGEST), ids[position], 1.0);
        }
        self.read.splice(known.., ids[known..].iter().copied());
    }

    fn count(&mut self, ngram: &[u32], token: u32, weight: f64) {
        for (length, _) in SMOOTHING.into_iter().filter(|&(length, _)| length <= ngram.len()) {
            self.followers.entry(last(ngram, length).to_vec()).or_default().add(token, weight);
        }
    }

    /// The likeliest followers and their chances. Each length of n-gram gets what longer ones leave.
    fn guesses(
        &mut self,
        ngram: &[u32],
        count: usize,
        predicted: Option<&Guesses>,
        look_ahead: bool,
    ) -> Guesses {
        let (mut chances, mut mass) = (Vec::new(), if predicted.is_some() { 1.0 - MODEL_SHARE } else { 1.0 });
        for &(token, chance) in predicted.into_iter().flatten() {
            add(&mut chances, token, MODEL_SHARE * chance);
        }
        for (length, smoothing) in SMOOTHING.into_iter().filter(|&(length, _)| length <= ngram.len()) {
            if length == 0 && look_ahead {
                self.lookahead.interpolate(&mut chances, count, mass * LOOKAHEAD_SHARE, 0.0);
            }
            if let Some(stored) = self.stored.as_ref().filter(|_| length == 0) {
                let rest = interpolate_stored(stored, &[], &mut chances, count, STORED_SHARE * mass, 0.0);
                mass = (1.0 - STORED_SHARE) * mass + rest;
            }
            if let Some(followers) = self.followers.get_mut(last(ngram, length)) {
                mass = followers.interpolate(&mut chances, count, mass, smoothing);
            }
            if let Some((stored, &(_, smoothing))) =
                self.stored.as_ref().zip(STORED_SMOOTHING.iter().find(|each| each.0 == length))
            {
                mass = interpolate_stored(stored, last(ngram, length), &mut chances, count, mass, smoothing);
            }
        }
        // Nothing is read after an end token, so a row for one would be wasted.
        chances.retain(|(token, _)| !self.stop_ids.contains(token));
        chances.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        chances.truncate(count);
        chances
    }
}
