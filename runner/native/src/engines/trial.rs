//! Feeds a stored text through every graph of the layers, and sees whether each predicts what the simulation did.

use std::time::Instant;

use serde::Deserialize;

use super::host::Engine;
use super::step::{KvUpdater, Step};
use crate::{Result, ensure};

/// qnn_llama/targets/app/expectations.py stores as many tokens as three widths take of these.
const CALLS: usize = 4;
const MOST_TOKENS_A_CALL: usize = 5;

#[derive(Deserialize)]
pub struct Expectation {
    ids: Vec<u32>,
    /// For each position, the tokens that may be likeliest after it.
    next: Vec<Vec<u32>>,
}

/// Of one width and context.
pub struct Trial {
    pub width: usize,
    pub context: usize,
    /// Of each call, with its head.
    pub seconds: Vec<f64>,
    pub tokens: usize,
    pub misses: usize,
}

impl Trial {
    /// Rounding can tip a near tie, while a faulty graph misses nearly always.
    pub fn passed(&self) -> bool {
        self.misses * 8 <= self.tokens
    }
}

impl Engine {
    /// In each context the widest graph comes first, and the narrower ones go on from its cache.
    pub fn trials(
        &mut self,
        expected: &Expectation,
        updater: KvUpdater,
        trials: &mut Vec<Trial>,
    ) -> Result<()> {
        let (Expectation { ids, next }, vocabulary) = (expected, self.plan().vocabulary);
        let sound = ids.len() == next.len() && ids.iter().all(|&id| id < vocabulary);
        ensure!(sound, Pack, "The pack's stored text doesn't suit its model. Pack it again.");
        let mut shapes = Vec::from_iter(self.wiring.steps.iter().map(|route| (route.context, route.width)));
        shapes.sort_by_key(|&(context, width)| (context, std::cmp::Reverse(width)));
        for widths in shapes.chunk_by(|a, b| a.0 == b.0) {
            let (mut cache, mut length, context) = (self.open_cache(None)?, 0, widths[0].0);
            for (number, &(_, width)) in widths.iter().enumerate() {
                let mut trial = Trial { width, context, seconds: Vec::new(), tokens: 0, misses: 0 };
                // A short context leaves a token for each later call.
                for later in (0..CALLS).rev().map(|call| call + (widths.len() - 1 - number) * CALLS) {
                    let room = ids.len().min(context) - length;
                    let count =
                        width.min(MOST_TOKENS_A_CALL).min(room.saturating_sub(later).max(1)).min(room);
                    if count == 0 {
                        break;
                    }
                    let step = Step {
                        width: if self.plan().dynamic { count } else { width },
                        view: updater.view(length, context),
                        tokens: ids[length..][..count].into(),
                        parents: (0..count).map(|row| row.checked_sub(1)).collect(),
                        rows: (0..count).collect(),
                        ..Step::default()
                    };
                    let started = Instant::now();
                    self.run(&mut cache, &step, &mut |row, logits| {
                        let best = logits.likeliest(vocabulary as usize, 1);
                        trial.misses +=
                            usize::from(best.is_none_or(|best| !next[length + row].contains(&best[0].0)));
                        Ok(())
                    })?;
                    trial.seconds.push(started.elapsed().as_secs_f64());
                    (trial.tokens, length) = (trial.tokens + count, length + count);
                }
                trials.push(trial);
            }
        }
        Ok(())
    }
}
