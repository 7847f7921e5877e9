//! Guesses the next tokens from n-grams, as a tree for one call to verify. runner/speculation/drafts.py explains the
//! method, and this gives the same trees.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::grammar::Grammar;
use super::stepper::common_prefix;
use crate::files::continuations::Continuations;

/// For each length of n-gram, the weight per follower at which it is trusted as much as all shorter ones.
const DOUBT: [(usize, f64); 5] = [(6, 0.5), (3, 1.5), (2, 2.0), (1, 3.0), (0, 0.0)];
const LONGEST: usize = DOUBT[0].0;
/// The same for the table, but as a weight for all followers together.
const TABLE_DOUBT: [(usize, f64); 3] = [(3, 3.0), (2, 4.0), (1, 4.0)];
/// Of what is left for single tokens' frequencies.
const TABLE_SHARE: f64 = 0.8;
/// Of a draft model's predictions, against the n-grams'.
const MODEL_SHARE: f64 = 0.8;
/// The most guesses after a guess.
const FOLLOWERS: usize = 8;
/// Of the likeliest tokens after each row.
const LEARNED: usize = 3;
/// Of a row's pick, against a token of the conversation.
const PICK_WEIGHT: f64 = 0.5;
const LOOKAHEAD_SHARE: f64 = 0.15;
/// Beyond those of the conversation; the table then starts afresh.
const MAX_NGRAMS: usize = 16_000;
/// Drafting pauses while fewer than this share of recent drafts had a right token.
const WORTHWHILE: f64 = 0.1;
const CONFIDENT: f64 = 0.6;

/// Tokens with their weights or chances, in the order in which they first came.
pub type Weighted = Vec<(u32, f64)>;
/// A draft model's, by the branch of drafts that they follow.
pub type Predictions = HashMap<Vec<u32>, Weighted>;

fn last(tokens: &[u32], count: usize) -> &[u32] {
    &tokens[tokens.len().saturating_sub(count)..]
}

fn add(weighted: &mut Weighted, token: u32, weight: f64) {
    match weighted.iter_mut().find(|(known, _)| *known == token) {
        Some((_, sum)) => *sum += weight,
        None => weighted.push((token, weight)),
    }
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

    /// The rows of the branch on which every guess is what the model picked.
    pub fn accepted(&self, picks: &[u32]) -> Vec<usize> {
        let mut rows = vec![0];
        for row in 1..self.tokens.len() {
            let tip = rows[rows.len() - 1];
            if self.parents[row] == Some(tip) && self.tokens[row] == picks[tip] {
                rows.push(row);
            }
        }
        rows
    }
}

/// The tokens seen after one n-gram.
#[derive(Default)]
struct Followers {
    weights: Weighted,
    /// Indices into `weights`, the heaviest first.
    ranked: Vec<usize>,
    total: f64,
    ranked_at: f64,
}

impl Followers {
    fn add(&mut self, token: u32, weight: f64) {
        add(&mut self.weights, token, weight);
        self.total += weight;
    }

    /// Shares the trusted part of `stake` among the `count` likeliest tokens. Returns the rest.
    fn vote(&mut self, chances: &mut Weighted, count: usize, stake: f64, doubt: f64) -> f64 {
        if self.total == 0.0 {
            return stake;
        }
        // A long list's order hardly changes with one more token.
        if self.total > 1.03 * self.ranked_at {
            self.ranked = (0..self.weights.len()).collect();
            self.ranked.sort_by(|&a, &b| self.weights[b].1.total_cmp(&self.weights[a].1));
            self.ranked_at = self.total;
        }
        let unit = stake / (self.total + doubt * self.weights.len() as f64);
        for &index in self.ranked.iter().take(count) {
            add(chances, self.weights[index].0, unit * self.weights[index].1);
        }
        stake - unit * self.total
    }
}

/// Like `Followers::vote`, from the table.
fn table_vote(
    table: &Continuations,
    ngram: &[u32],
    chances: &mut Weighted,
    count: usize,
    stake: f64,
    doubt: f64,
) -> f64 {
    let Some((total, followers)) = table.after(ngram) else { return stake };
    let unit = stake / (f64::from(total) + doubt);
    followers.iter().take(count).for_each(|&(token, weight)| add(chances, token, unit * f64::from(weight)));
    stake - unit * f64::from(total)
}

pub struct Drafter {
    table: Option<Arc<Continuations>>,
    stop_ids: BTreeSet<u32>,
    followers: HashMap<Vec<u32>, Followers>,
    read: Vec<u32>,
    lookahead: Followers,
    first_guesses: Weighted,
    hit_rate: f64,
}

impl Drafter {
    pub fn new(stop_ids: BTreeSet<u32>, table: Option<Arc<Continuations>>) -> Self {
        let (followers, read, lookahead, first_guesses) = Default::default();
        Self { table, stop_ids, followers, read, lookahead, first_guesses, hit_rate: 4.0 * WORTHWHILE }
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
        let narrow = |tree: &Tree, row: usize, guesses: Weighted| match grammar {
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
        let mut frontier: Vec<_> =
            self.first_guesses.iter().map(|&(token, chance)| (-chance, 0, token, 1)).collect();
        while !frontier.is_empty() && tree.tokens.len() < rows {
            let best = (1..frontier.len())
                .fold(0, |best, next| if frontier[next] < frontier[best] { next } else { best });
            let ((cost, parent, token, level), row) = (frontier.swap_remove(best), tree.tokens.len());
            tree.add(Some(parent), &[&tree.ngrams[parent][..], &[token]].concat(), -cost);
            if level < depth && row + 1 < rows {
                let (count, predicted) = (FOLLOWERS.min(rows - row - 1), predictions.get(&tree.branch(row)));
                let followers = narrow(&tree, row, self.guesses(&tree.ngrams[row], count, predicted, false));
                frontier.extend(
                    followers.into_iter().map(|(token, chance)| (cost * chance, row, token, level + 1)),
                );
            }
        }
        tree
    }

    /// Takes in what the model picked after each row, or found likely there.
    pub fn learn(&mut self, tree: &Tree, picks: &[Weighted], accepted: &[usize]) {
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
        if self.followers.len() > MAX_NGRAMS + DOUBT.len() * ids.len() {
            (self.followers, self.read) = Default::default();
        }
        let known = common_prefix(&self.read, ids);
        for position in known..ids.len() {
            self.count(last(&ids[..position], LONGEST), ids[position], 1.0);
        }
        self.read.splice(known.., ids[known..].iter().copied());
    }

    fn count(&mut self, ngram: &[u32], token: u32, weight: f64) {
        for (length, _) in DOUBT.into_iter().filter(|&(length, _)| length <= ngram.len()) {
            self.followers.entry(last(ngram, length).to_vec()).or_default().add(token, weight);
        }
    }

    /// The likeliest followers and their chances. Each length of n-gram gets what longer ones leave.
    fn guesses(
        &mut self,
        ngram: &[u32],
        count: usize,
        predicted: Option<&Weighted>,
        look_ahead: bool,
    ) -> Weighted {
        let (mut chances, mut stake) =
            (Vec::new(), if predicted.is_some() { 1.0 - MODEL_SHARE } else { 1.0 });
        for &(token, chance) in predicted.into_iter().flatten() {
            add(&mut chances, token, MODEL_SHARE * chance);
        }
        for (length, doubt) in DOUBT.into_iter().filter(|&(length, _)| length <= ngram.len()) {
            if length == 0 && look_ahead {
                self.lookahead.vote(&mut chances, count, stake * LOOKAHEAD_SHARE, 0.0);
            }
            if let Some(table) = self.table.as_ref().filter(|_| length == 0) {
                let rest = table_vote(table, &[], &mut chances, count, TABLE_SHARE * stake, 0.0);
                stake = (1.0 - TABLE_SHARE) * stake + rest;
            }
            if let Some(followers) = self.followers.get_mut(last(ngram, length)) {
                stake = followers.vote(&mut chances, count, stake, doubt);
            }
            if let Some((table, &(_, doubt))) =
                self.table.as_ref().zip(TABLE_DOUBT.iter().find(|each| each.0 == length))
            {
                stake = table_vote(table, last(ngram, length), &mut chances, count, stake, doubt);
            }
        }
        // Nothing is read after an end token, so a row for one would be wasted.
        chances.retain(|(token, _)| !self.stop_ids.contains(token));
        chances.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        chances.truncate(count);
        chances
    }
}
