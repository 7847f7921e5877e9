//! The next tokens after a sequence, by prefill, a decode step or a verified draft. Mirrors runner/session/generator.py.

use super::Canceller;
use super::draft_model::DraftModel;
use super::drafts::{Drafter, Predictions, Tree};
use super::guide::{Guide, Picked};
use super::stats::Phase;
use super::stepper::Stepper;
use crate::Result;
use crate::engines::StepResult;
use crate::engines::sampler::Pick;

/// Of the rough head's likeliest after a wrong draft, which only later drafts learn from.
const SCORED_IDS: usize = 32;

pub struct Generator<'a> {
    pub stepper: &'a mut Stepper,
    pub drafter: Option<&'a mut Drafter>,
    pub draft_model: Option<&'a mut DraftModel>,
    pub guide: Guide<'a>,
    pub canceller: &'a Canceller,
}

impl Generator<'_> {
    /// From 1 to `at_most` tokens that follow `ids`, or none if cancelled in the middle of a prefill.
    pub fn next_tokens(&mut self, ids: &[u32], at_most: usize) -> Result<Vec<Picked>> {
        let (stepper, guide) = (&mut *self.stepper, &mut self.guide);
        stepper.rewind(ids, ids.len() - 1);
        let width = stepper.draft_width.filter(|_| stepper.can_rewind);
        let decoding = stepper.phase == Phase::Decode && stepper.ids.len() == ids.len() - 1;
        if let (true, Some(width), Some(drafter)) = (decoding, width, &mut self.drafter) {
            let (rows, depth) = (width.min(1 + stepper.room_after(ids.len())), at_most - 1);
            let mut grow =
                |known: &Predictions| drafter.draft(ids, rows, depth, guide.active_grammar(), known);
            let tree = match &mut self.draft_model {
                Some(model) => model.improve(grow, ids, depth, &guide.pick, &mut stepper.stats)?,
                None => grow(&Predictions::new()),
            };
            return verify(&tree, ids, stepper, guide, drafter);
        }
        let by_engine = !guide.needs_logits() && stepper.network.head_rows.is_none();
        let pick = by_engine.then(|| guide.next_pick()).transpose()?;
        let Some(result) = stepper.prefill(ids, true, pick, &|| self.canceller.is_cancelled())? else {
            return Ok(Vec::new());
        };
        let picked = match result.picks.first() {
            Some(picked) => guide.advance(picked.token)?,
            None => pick_row(&result, 0, ids, stepper, guide)?,
        };
        stepper.phase = Phase::Decode;
        Ok(vec![picked])
    }
}

fn verify(
    tree: &Tree,
    ids: &[u32],
    stepper: &mut Stepper,
    guide: &mut Guide,
    drafter: &mut Drafter,
) -> Result<Vec<Picked>> {
    // A step has one mask for all its rows, so a guide that masks needs the logits too.
    let by_engine = !guide.needs_logits() && !guide.masks() && stepper.network.head_rows.is_none();
    let pick = by_engine.then(|| Pick { branch_only: true, ..guide.pick.clone() });
    let result = stepper.run(&tree.tokens, 0..tree.tokens.len(), pick, Some(&tree.parents))?;
    let picks: Vec<_> = result.picks.iter().map(|picked| picked.token).collect();
    let (rows, picked): (Vec<_>, Vec<_>) = match by_engine {
        true => tree
            .accepted(&picks)
            .into_iter()
            .map(|row| (row, Picked { token: picks[row], ..Picked::default() }))
            .unzip(),
        false => follow(tree, &result, ids, stepper, guide)?.into_iter().unzip(),
    };
    let likely = |row: usize| {
        let followed = rows.iter().position(|&each| each == row).map(|at| &picked[at].token);
        match picks.get(row).or(followed) {
            Some(&token) => vec![(token, 1.0)],
            None => stepper.guesses(&result, row, SCORED_IDS, &guide.pick),
        }
    };
    drafter.learn(tree, &(0..tree.tokens.len()).map(likely).collect::<Vec<_>>(), &rows);
    stepper.accept(&tree.tokens, &rows);
    Ok(picked)
}

/// Picks down the tree for as long as the guesses are right. Returns the rows with their picks.
fn follow(
    tree: &Tree,
    result: &StepResult,
    ids: &[u32],
    stepper: &mut Stepper,
    guide: &mut Guide,
) -> Result<Vec<(usize, Picked)>> {
    let (mut picked, mut before, mut next) = (Vec::new(), ids.to_vec(), Some(0));
    while let Some(row) = next {
        let last = pick_row(result, row, &before, stepper, guide)?;
        before.push(last.token);
        next = tree.child(row, last.token).filter(|_| !last.completes);
        picked.push((row, last));
    }
    Ok(picked)
}

fn pick_row(
    result: &StepResult,
    row: usize,
    before: &[u32],
    stepper: &mut Stepper,
    guide: &mut Guide,
) -> Result<Picked> {
    match guide.can_shortlist(stepper.network.plan.shortlist) {
        true => guide.pick(|pick| stepper.shortlisted(result, row, pick), before),
        false => guide.pick(|_| stepper.all_logits(result, row), before),
    }
}
