//! A smaller model that improves trees of drafts. runner/speculation/draft_model.py explains the method, and this
//! asks it the same questions.

use super::drafts::{Predictions, Tree, predicted_by};
use crate::Result;
use crate::engines::logits::OnRow;
use crate::engines::sequence::CachedSequence;
use crate::engines::stats::Stats;
use crate::sampling::sampler::{Link, Sampler};

pub struct DraftModel {
    pub sequence: CachedSequence,
    /// The time of one of its calls, over that of one of the model's.
    pub cost: f64,
}

impl DraftModel {
    /// Reads `ids` until the rest fits into a call beside a tree. False if it can't, or was cancelled.
    pub fn catch_up(&mut self, ids: &[u32], cancelled: &dyn Fn() -> bool, stats: &mut Stats) -> Result<bool> {
        let (sequence, before) = (&mut self.sequence, &ids[..ids.len() - 1]);
        if ids.iter().any(|&id| id >= sequence.engine.plan.vocabulary) {
            return Ok(false); // an id that only the larger model has
        }
        sequence.rewind(ids, before.len());
        while before.len() - sequence.ids.len() > sequence.draft_width.unwrap_or(1) / 2 {
            if cancelled() {
                return Ok(false);
            }
            let behind = &before[sequence.ids.len()..];
            let chunk = &behind[..behind.len().min(sequence.chunk())];
            sequence.run(chunk, Vec::new(), None, stats, &mut |_, _| Ok(()))?;
        }
        Ok(true)
    }

    /// The tree that `grow` gives, once it has this model's predictions after the rows that matter.
    pub fn improve(
        &mut self,
        mut grow: impl FnMut(&Predictions) -> Tree,
        ids: &[u32],
        depth: usize,
        sampler: &Sampler<impl Link>,
        cancelled: &dyn Fn() -> bool,
        stats: &mut Stats,
    ) -> Result<Tree> {
        let (mut predictions, mut spent) = (Predictions::new(), 1.0);
        loop {
            let (tree, known) = (grow(&predictions), predictions.len());
            let is_unasked = |branch: Vec<u32>| !predictions.contains_key(&branch) && branch.len() < depth;
            let unasked = Vec::from_iter((0..tree.tokens.len()).filter(|&row| is_unasked(tree.branch(row))));
            let gain = unasked.iter().map(|&row| missed(&tree, row)).sum::<f64>();
            // The call must add a larger share to the expected tokens than to the time.
            if gain * spent > tree.chances.iter().sum::<f64>() * self.cost
                && self.catch_up(ids, cancelled, stats)?
            {
                self.ask(ids, &tree, &unasked, stats, &mut |row, logits| {
                    predictions.insert(tree.branch(row), predicted_by(logits, sampler));
                    Ok(())
                })?;
            }
            if predictions.len() == known {
                return Ok(tree);
            }
            spent += self.cost;
        }
    }

    /// The tokens that it hasn't read yet go before the tree in the same call, and may crowd out its last rows.
    fn ask(
        &mut self,
        ids: &[u32],
        tree: &Tree,
        rows: &[usize],
        stats: &mut Stats,
        on_row: OnRow,
    ) -> Result<()> {
        let sequence = &mut self.sequence;
        let (behind, vocabulary) = (&ids[sequence.ids.len()..ids.len() - 1], sequence.engine.plan.vocabulary);
        let fitting = tree.tokens.iter().take(sequence.draft_width.unwrap_or(1) - behind.len());
        let count = fitting.take_while(|&&token| token < vocabulary).count();
        let wanted = Vec::from_iter(rows.iter().filter(|&&row| row < count).map(|row| behind.len() + row));
        if !wanted.is_empty() {
            let chain = (0..=behind.len()).map(|row| row.checked_sub(1));
            let branches = tree.parents[1..count].iter().map(|parent| parent.map(|row| behind.len() + row));
            let (tokens, parents) =
                ([behind, &tree.tokens[..count]].concat(), Vec::from_iter(chain.chain(branches)));
            sequence
                .run(&tokens, wanted, Some(&parents), stats, &mut |row, it| on_row(row - behind.len(), it))?;
            sequence.accept(behind, &Vec::from_iter(0..behind.len()));
        }
        Ok(())
    }
}

/// The chance that a row comes true, and its best guess doesn't.
fn missed(tree: &Tree, row: usize) -> f64 {
    let followers = tree.parents.iter().zip(&tree.chances).filter(|(parent, _)| **parent == Some(row));
    tree.chances[row] - followers.map(|(_, &chance)| chance).fold(0.0, f64::max)
}
