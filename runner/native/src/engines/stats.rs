//! What a reply cost. Padding is never counted as tokens, and loading never as prefill.

use serde::Serialize;

use super::step::Step;

/// Prefill ends with the first generated token. Every call after it is decode, whatever its width.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Prefill,
    Decode,
}

/// How often one graph ran, asked for this many rows of the head.
#[derive(Clone, PartialEq, Serialize)]
pub struct Calls {
    pub phase: Phase,
    pub width: usize,
    pub context: usize,
    pub head_rows: usize,
    pub count: usize,
}

/// Of calls on the chip, by the compiler's figures and by a formula.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub ddr_bytes: u64,
    pub estimated_seconds: f64,
}

impl std::ops::AddAssign for Cost {
    fn add_assign(&mut self, more: Self) {
        self.ddr_bytes = self.ddr_bytes.saturating_add(more.ddr_bytes);
        self.estimated_seconds += more.estimated_seconds;
    }
}

/// Seconds are those of the engine's steps: an NPU's if `timed_on_device`, and otherwise the emulator's.
#[derive(Clone, Default, Serialize)]
pub struct Stats {
    pub load_seconds: f64,
    pub prompt_tokens: usize,
    /// The part of the prompt that wasn't cached yet.
    pub prefill_tokens: usize,
    pub prefill_calls: usize,
    pub prefill_seconds: f64,
    pub generated_tokens: usize,
    pub decode_calls: usize,
    pub decode_seconds: f64,
    pub timed_on_device: bool,
    pub calls: Vec<Calls>,
    /// What all calls moved to and from memory, by the compiler's figures.
    pub ddr_bytes: u64,
    /// Of images that the session didn't hold yet.
    pub encoded_tiles: usize,
    pub image_seconds: f64,
    /// Of a draft model. Their seconds and bytes count with the model's.
    pub draft_calls: usize,
    /// The part of `ddr_bytes` after the first token.
    pub decode_ddr_bytes: u64,
    /// Of all calls on the chip, with the host's work, by a formula.
    pub estimated_seconds: f64,
}

impl Stats {
    fn phase(&self) -> Phase {
        if self.generated_tokens > 0 { Phase::Decode } else { Phase::Prefill }
    }

    /// A call of the model itself.
    pub(super) fn count(&mut self, step: &Step) {
        let (phase, head_rows) = (self.phase(), step.rows.len());
        let kind = Calls { phase, width: step.width, context: step.view.slots, head_rows, count: 1 };
        match self.calls.iter_mut().find(|calls| Calls { count: 1, ..**calls } == kind) {
            Some(calls) => calls.count += 1,
            None => self.calls.push(kind),
        }
        if phase == Phase::Prefill {
            self.prefill_tokens += step.tokens.len();
            self.prefill_calls += 1;
        } else {
            self.decode_calls += 1;
        }
    }

    pub(super) fn add(&mut self, cost: Cost) {
        self.ddr_bytes = self.ddr_bytes.saturating_add(cost.ddr_bytes);
        self.estimated_seconds += cost.estimated_seconds;
    }

    pub(super) fn spend(&mut self, seconds: f64, cost: Cost) {
        self.add(cost);
        if self.phase() == Phase::Prefill {
            self.prefill_seconds += seconds;
        } else {
            self.decode_seconds += seconds;
            self.decode_ddr_bytes = self.decode_ddr_bytes.saturating_add(cost.ddr_bytes);
        }
    }
}
