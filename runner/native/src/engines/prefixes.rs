//! The caches of system prompts, which a model's sessions share. Mirrors runner/engines/prefixes.py.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::cache::CachedPrefix;

pub struct Prefix {
    /// The checksum of the adapter that computed it, or nothing.
    pub adapter: String,
    pub ids: Vec<u32>,
    pub cached: CachedPrefix,
}

/// The one that was used last comes last.
#[derive(Default)]
pub struct Prefixes(Mutex<Vec<Arc<Prefix>>>);

impl Prefixes {
    fn lock(&self) -> MutexGuard<'_, Vec<Arc<Prefix>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The longest that `ids` start with.
    pub fn find(&self, adapter: &str, ids: &[u32]) -> Option<Arc<Prefix>> {
        let mut kept = self.lock();
        let fits = |&at: &usize| kept[at].adapter == adapter && ids.starts_with(&kept[at].ids);
        let longest = (0..kept.len()).filter(fits).max_by_key(|&at| kept[at].ids.len())?;
        kept[longest..].rotate_left(1);
        kept.last().cloned()
    }

    /// Together they hold at most `capacity` tokens, and each counts as a quarter of that or more.
    pub fn add(&self, prefix: Prefix, capacity: usize) {
        let mut kept = self.lock();
        kept.retain(|each| (&each.adapter, &each.ids) != (&prefix.adapter, &prefix.ids));
        kept.push(Arc::new(prefix));
        while kept.iter().map(|each| each.ids.len().max(capacity / 4)).sum::<usize>() > capacity {
            kept.remove(0);
        }
    }

    pub fn clear(&self) {
        self.lock().clear();
    }
}
