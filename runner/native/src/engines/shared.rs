//! An engine that several sessions take turns on: the model's own, or its draft model's.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::backend::Loader;
use super::host::Engine;
use super::prefixes::Prefixes;
use super::step::KvUpdater;
use crate::Result;
use crate::files::chips::Machine;
use crate::files::description::Plan;
use crate::files::pack::Pack;

pub struct SharedEngine {
    pub plan: Plan,
    pub kv_updater: KvUpdater,
    pub shares_memory: Arc<AtomicBool>,
    pub(super) prefixes: Prefixes,
    engine: Mutex<Engine>,
}

impl SharedEngine {
    /// Loads no graph yet.
    pub fn open(pack: &Pack, machine: &Machine, kv_updater: KvUpdater, loader: Loader) -> Result<Arc<Self>> {
        let engine = Engine::new(pack.description(machine)?, loader);
        let engine = engine.map_err(|cause| pack.contradiction(&cause.message))?;
        let (plan, shares_memory) = (engine.plan().clone(), engine.shares_memory.clone());
        let kv_updater = if plan.dynamic || plan.fixed_slots { KvUpdater::SmartMask } else { kv_updater };
        Ok(Arc::new(Self {
            plan,
            kv_updater,
            shares_memory,
            prefixes: Prefixes::default(),
            engine: Mutex::new(engine),
        }))
    }

    pub fn trim(&self, graphs: bool) {
        self.prefixes.clear();
        self.lock().trim(graphs);
    }

    /// A panic leaves only scratch buffers half written, which each call fills anew.
    pub fn lock(&self) -> MutexGuard<'_, Engine> {
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The longest context.
    pub fn capacity(&self) -> usize {
        self.plan.steps.iter().map(|step| step.context as usize).max().unwrap_or(0)
    }
}
