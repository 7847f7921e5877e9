//! The graphs of a pack, ready to run: the model's own, or its draft model's.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::model::KvUpdater;
use crate::engines::Engine;
use crate::engines::backend::Loader;
use crate::files::description::Plan;
use crate::files::head_rows::HeadRows;
use crate::files::pack::{Machine, Pack};
use crate::{Error, Result};

pub struct Network {
    pub plan: Plan,
    pub kv_updater: KvUpdater,
    /// With these, the engine gives a rough head's logits, and queries to score ids exactly with.
    pub head_rows: Option<HeadRows>,
    engine: Mutex<Engine>,
}

impl Network {
    /// Checks every file, but loads no graph yet.
    pub fn open(pack: &Pack, machine: &Machine, kv_updater: KvUpdater, loader: Loader) -> Result<Self> {
        let (description, contradiction) =
            (pack.description(machine)?, |cause: Error| pack.contradiction(&cause.message));
        let (plan, tables) = (description.plan.clone(), description.tables.clone());
        let engine = Mutex::new(Engine::new(description, loader).map_err(contradiction)?);
        let head = (!plan.rough_heads.is_empty()).then(|| pack.file("head.safetensors")).transpose()?;
        let head_rows =
            head.map(|path| HeadRows::open(&path, &tables, &plan)).transpose().map_err(contradiction)?;
        Ok(Self { plan, kv_updater, head_rows, engine })
    }

    /// A panic leaves only scratch buffers half written, which each call fills anew.
    pub fn engine(&self) -> MutexGuard<'_, Engine> {
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The longest context.
    pub fn capacity(&self) -> usize {
        self.plan.steps.iter().map(|step| step.context as usize).max().unwrap_or(0)
    }
}
