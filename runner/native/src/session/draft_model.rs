//! A smaller model that improves trees of drafts. runner/speculation/draft_model.py explains the method, and this asks it the
//! same questions.

use super::drafts::{Predictions, Tree, Weighted};
use super::stats::{Phase, Stats};
use super::stepper::Stepper;
use crate::Result;
use crate::engines::sampler::Pick;

/// Of its rough head's likeliest.
const SCORED_IDS: usize = 64;

pub struct DraftModel {
    pub stepper: Stepper,
    /// The bytes of one of its calls, over those of one of the model's.
    pub cost: f64,
}

impl DraftModel {
    /// The tree that `grow` gives, once it has this model's predictions after the rows that matter.
    pub fn improve(
        &mut self,
        mut grow: impl FnMut(&Predictions) -> Tree,
        ids: &[u32],
        depth: usize,
        pick: &Pick,
        stats: &mut Stats,
    ) -> Result<Tree> {
        let (mut predictions, mut spent) = (Predictions::new(), 1.0);
        let mut tree = grow(&predictions);
        (self.stepper.stats, self.stepper.phase) = (Stats::default(), Phase::Decode);
        if ids.iter().any(|&id| id >= self.stepper.network.plan.vocabulary) {
            return Ok(tree); // an id that only the larger model has
        }
        loop {
            let branches: Vec<_> = (0..tree.tokens.len()).map(|row| tree.branch(row)).collect();
            let is_unasked =
                |&row: &usize| !predictions.contains_key(&branches[row]) && branches[row].len() < depth;
            let unasked: Vec<_> = (0..branches.len()).filter(is_unasked).collect();
            let gain = unasked.iter().map(|&row| doubt(&tree, row)).sum::<f64>();
            // The call must add a larger share to the expected tokens than to the bytes.
            if gain * spent <= tree.chances.iter().sum::<f64>() * self.cost {
                break;
            }
            let answers = self.ask(ids, &tree, &unasked, pick)?;
            if answers.is_empty() {
                break;
            }
            predictions.extend(answers.into_iter().map(|(row, guesses)| (branches[row].clone(), guesses)));
            (tree, spent) = (grow(&predictions), spent + self.cost);
        }
        let own = &self.stepper.stats;
        stats.draft_calls += own.decode_calls;
        stats.spend(Phase::Decode, own.decode_seconds, own.ddr_bytes);
        Ok(tree)
    }

    /// The tokens that it hasn't read yet go before the tree in the same call, and may crowd out its last rows.
    fn ask(
        &mut self,
        ids: &[u32],
        tree: &Tree,
        rows: &[usize],
        pick: &Pick,
    ) -> Result<Vec<(usize, Weighted)>> {
        let (stepper, before) = (&mut self.stepper, &ids[..ids.len() - 1]);
        let (width, widest) = (stepper.draft_width.unwrap_or(1), stepper.widths.last().copied().unwrap_or(1));
        stepper.rewind(ids, before.len());
        while before.len() - stepper.ids.len() > width / 2 {
            let behind = &before[stepper.ids.len()..];
            stepper.run(&behind[..behind.len().min(widest)], 0..0, None, None)?;
        }
        let (behind, known) = (&before[stepper.ids.len()..], stepper.network.plan.vocabulary);
        let count = tree.tokens.iter().take(width - behind.len()).take_while(|&&token| token < known).count();
        let rows: Vec<_> = rows.iter().copied().filter(|&row| row < count).collect();
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        let tokens = [behind, &tree.tokens[..count]].concat();
        let chain = (0..=behind.len()).map(|row| row.checked_sub(1));
        let branches = tree.parents[1..count].iter().map(|parent| parent.map(|row| behind.len() + row));
        let parents: Vec<_> = chain.chain(branches).collect();
        let result = stepper.run(&tokens, rows.iter().map(|row| behind.len() + row), None, Some(&parents))?;
        stepper.accept(&tokens, &Vec::from_iter(0..behind.len()));
        Ok((0..).zip(rows).map(|(at, row)| (row, stepper.guesses(&result, at, SCORED_IDS, pick))).collect())
    }
}

/// The chance that a row comes true, and its best guess doesn't.
fn doubt(tree: &Tree, row: usize) -> f64 {
    let followers = tree.parents.iter().zip(&tree.chances).filter(|(parent, _)| **parent == Some(row));
    tree.chances[row] - followers.map(|(_, &chance)| chance).fold(0.0, f64::max)
}
