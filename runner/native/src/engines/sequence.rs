//! A sequence in an engine's cache: knows which ids the cache holds, and plans each call that adds to them.
//!
//! Mirrors runner/engines/sequence.py.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use super::cache::Cache;
use super::logits::OnRow;
use super::prefixes::Prefix;
use super::shared::SharedEngine;
use super::stats::Stats;
use super::step::Step;
use crate::Result;
use crate::files::adapter::Adapter;
use crate::files::encoding::Encoding;
use crate::files::saved::LazyTensor;
use crate::images::store::StoredImage;

pub fn common_prefix<T: PartialEq>(first: &[T], second: &[T]) -> usize {
    let length = first.len().min(second.len());
    if first[..length] == second[..length] {
        return length; // the usual case, at the speed of memcmp
    }
    first.iter().zip(second).take_while(|(a, b)| a == b).count()
}

/// Whatever fails, `ids` never lists an entry that the cache doesn't hold.
pub struct CachedSequence {
    pub ids: Vec<u32>,
    pub engine: Arc<SharedEngine>,
    /// Of a prefill call.
    pub most_rows: usize,
    /// None if it can't verify drafts.
    pub draft_width: Option<usize>,
    /// Its calls count as a draft model's.
    pub is_draft: bool,
    /// It neither borrows a prefix nor shares one.
    pub is_isolated: bool,
    /// Its checksum, or nothing.
    adapter: String,
    contexts: BTreeSet<usize>,
    cache: Cache,
    long_positions: bool,
    slots: usize,
    /// The images of `ids`, in order.
    images: Vec<Arc<StoredImage>>,
    /// The accepted branch of a tree lies scattered until the next step gathers it.
    moves: Vec<(usize, usize)>,
}

impl CachedSequence {
    pub fn new(engine: &Arc<SharedEngine>, adapter: Option<&Adapter>) -> Result<Self> {
        let plan = &engine.plan;
        Ok(Self {
            ids: Vec::new(),
            engine: engine.clone(),
            most_rows: plan.steps.iter().map(|step| step.width as usize).max().unwrap_or(1),
            draft_width: plan.draft_width(),
            is_draft: false,
            is_isolated: false,
            adapter: adapter.map_or("", Adapter::sha256).into(),
            contexts: plan.steps.iter().map(|step| step.context as usize).collect(),
            cache: engine.lock().open_cache(adapter)?,
            long_positions: false,
            slots: 0,
            images: Vec::new(),
            moves: Vec::new(),
        })
    }

    fn context_for(&self, length: usize) -> usize {
        self.contexts.range(length..).next().copied().expect("a context that holds it")
    }

    fn widths(&self, context: usize) -> impl Iterator<Item = usize> {
        let steps = self.engine.plan.steps.iter().filter(move |step| step.context as usize == context);
        steps.map(|step| step.width as usize)
    }

    /// A call costs a pass over the weights whatever its width, so prefill takes its context's widest graph.
    pub fn chunk(&self) -> usize {
        let context = self.context_for(self.engine.capacity().min(self.ids.len() + self.most_rows));
        self.widths(context).max().unwrap_or(1).min(self.most_rows)
    }

    /// A state can't forget a wrong draft. So the cache takes a reply in blocks of this many right tokens, and each
    /// call reads the open block again from its start. A chunk's rounding then doesn't depend on the drafts.
    fn block(&self) -> Option<usize> {
        self.draft_width.filter(|_| !self.engine.plan.states.is_empty())
    }

    /// What a tree whose root is the last of `ids` must follow in its call. None if that needs a prefill.
    pub fn open_block<'a>(&self, ids: &'a [u32]) -> Option<&'a [u32]> {
        Some(&ids[self.ids.len()..ids.len() - 1]).filter(|behind| behind.len() < self.block().unwrap_or(1))
    }

    fn switch(&self) -> Option<usize> {
        self.engine.plan.long_positions_after.map(|length| length as usize)
    }

    pub fn is_long(&self, length: usize) -> bool {
        self.switch().is_some_and(|switch| length > switch)
    }

    /// The tokens that can follow `length` before a larger context or another position table takes over.
    pub fn room_after(&self, length: usize) -> usize {
        self.context_for(length).min(self.switch().filter(|&switch| length <= switch).unwrap_or(usize::MAX))
            - length
    }

    /// Gets ready to feed `ids`: keeps the entries that a fresh prefill of them would give as well.
    pub fn rewind(&mut self, ids: &[u32], at_most: usize) {
        let long = self.is_long(ids.len());
        self.truncate(if long == self.long_positions {
            common_prefix(&self.ids, ids).min(at_most)
        } else {
            0
        });
        self.long_positions = long;
        if self
            .moves
            .first()
            .is_some_and(|&(_, to)| [to, ids.len()].iter().any(|&n| self.context_for(n) != self.slots))
        {
            self.forget_scattered(); // a new layout carries over only what is in place
        }
    }

    /// All images have the same ids, so the cache is cut where these first differ from the last ones.
    pub fn set_images(&mut self, images: &[Arc<StoredImage>]) {
        let same = images.iter().zip(&self.images).take_while(|(new, old)| new.key == old.key).count();
        if let Some(format) = &self.engine.plan.images
            && same < images.len().max(self.images.len())
        {
            let rows = images[..same].iter().map(|image| format.image_rows(&image.grid)).sum();
            let differs = (0..self.ids.len()).filter(|&at| self.ids[at] == format.token).nth(rows);
            differs.inspect(|&at| self.truncate(at));
        }
        self.images = images.to_vec();
    }

    pub fn adapts_images(&self) -> bool {
        self.cache.adapts_images
    }

    pub fn encode_tile(&self, tile: &[u8], stats: &mut Stats) -> Result<Vec<f32>> {
        let (started, format) =
            (Instant::now(), self.engine.plan.images.as_ref().expect("a model that sees"));
        let encoded = self.engine.lock().encode_tile(format.patch_rows(tile), &self.cache)?;
        stats.encoded_tiles += 1;
        stats.image_seconds += started.elapsed().as_secs_f64();
        stats.add(encoded.cost);
        Ok(encoded.rows)
    }

    /// Encodes the tiles that the cache lacks, ahead of the steps that read them. False if `cancelled` ended it.
    pub fn encode_images(&self, cancelled: &dyn Fn() -> bool, stats: &mut Stats) -> Result<bool> {
        let Some(format) = &self.engine.plan.images else { return Ok(true) };
        let (fed, mut rows) = (self.ids.iter().filter(|&&id| id == format.token).count(), 0);
        for image in &self.images {
            rows += format.image_rows(&image.grid);
            while rows > fed && image.encode_next(|tile| self.encode_tile(tile, stats))? {
                if cancelled() {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// The k-th image token of the sequence takes the k-th row of its images. Any further ones are just tokens.
    fn embeddings(&mut self, tokens: &[u32], stats: &mut Stats) -> Result<Option<Vec<f32>>> {
        let (engine, format) = (&*self.engine, self.engine.plan.images.as_ref());
        let Some(format) = format.filter(|format| !self.images.is_empty() && tokens.contains(&format.token))
        else {
            return Ok(None);
        };
        let (mut embeddings, size) = (engine.lock().embed(tokens)?, engine.plan.hidden_size as usize);
        let marked = embeddings.chunks_mut(size).zip(tokens).filter(|(_, id)| **id == format.token);
        let (mut marked, mut fed) =
            (marked.peekable(), self.ids.iter().filter(|&&id| id == format.token).count());
        for image in &self.images {
            let count = format.image_rows(&image.grid);
            if fed < count && marked.peek().is_some() {
                let copy = |rows: &[f32]| {
                    let unfed = rows.chunks(size).skip(fed);
                    unfed.zip(&mut marked).for_each(|(row, (target, _))| target.copy_from_slice(row))
                };
                image.with_embeddings(|tile| self.encode_tile(tile, stats), copy)?;
            }
            fed = fed.saturating_sub(count);
        }
        Ok(Some(embeddings))
    }

    fn forget_scattered(&mut self) {
        if let Some(&(_, to)) = self.moves.first() {
            self.truncate(to);
        }
    }

    pub fn truncate(&mut self, length: usize) {
        let length = self.cache.resumable(length.min(self.ids.len()));
        self.ids.truncate(length);
        self.moves.retain(|&(_, to)| to < length);
    }

    /// Runs the ids that the cache lacks, and hands over the logits of the last `read` with their positions.
    /// False if `cancelled` ended it between two calls.
    pub fn prefill(
        &mut self,
        ids: &[u32],
        read: usize,
        cancelled: &dyn Fn() -> bool,
        stats: &mut Stats,
        on_row: OnRow,
    ) -> Result<bool> {
        let first_read = ids.len() - read;
        self.rewind(ids, first_read);
        while self.ids.len() < ids.len() {
            let start = self.ids.len();
            let tokens = &ids[start..ids.len().min(start + self.chunk())];
            let rows = (first_read.saturating_sub(start)..tokens.len()).collect();
            self.run(tokens, rows, None, stats, &mut |row, logits| on_row(start + row, logits))?;
            if self.ids.len() < ids.len() && cancelled() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// One call, on the cheapest graph. A chain joins the cache; of a tree, what `accept` then names.
    pub fn run(
        &mut self,
        tokens: &[u32],
        rows: Vec<usize>,
        parents: Option<&[Option<usize>]>,
        stats: &mut Stats,
        on_row: OnRow,
    ) -> Result<()> {
        let slots = self.context_for(self.ids.len() + tokens.len());
        let chain = || (0..tokens.len()).map(|row| row.checked_sub(1)).collect();
        let least = parents.and(self.block()).unwrap_or(tokens.len());
        let width = self.widths(slots).filter(|&width| width >= least).min().expect("a graph as wide");
        let step = Step {
            width: if self.engine.plan.dynamic { tokens.len() } else { width },
            view: self.engine.kv_updater.view(self.ids.len(), slots),
            tokens: tokens.to_vec(),
            parents: parents.map_or_else(chain, <[_]>::to_vec),
            rows,
            moves: self.moves.clone(),
            long_positions: self.long_positions,
            has_drafts: parents.is_some(),
            embeddings: self.embeddings(tokens, stats)?,
        };
        let (mut engine, started) = (self.engine.lock(), Instant::now());
        let cost = engine.run(&mut self.cache, &step, on_row);
        drop(engine);
        stats.spend(started.elapsed().as_secs_f64(), cost.inspect_err(|_| self.forget_scattered())?);
        match self.is_draft {
            true => stats.draft_calls += 1,
            false => stats.count(&step),
        }
        (self.slots, self.moves) = (slots, Vec::new());
        if parents.is_none() {
            self.ids.extend(tokens);
        }
        Ok(())
    }

    /// Keeps one branch of the tree of `tokens` that ran last.
    pub fn accept(&mut self, tokens: &[u32], rows: &[usize]) {
        if self.block().is_some_and(|block| rows.len() != block) {
            return;
        }
        let base = self.ids.len();
        let misplaced = rows.iter().enumerate().filter(|(depth, row)| depth != *row);
        self.moves = misplaced.map(|(depth, row)| (base + row, base + depth)).collect();
        self.ids.extend(rows.iter().map(|&row| tokens[row]));
    }

    /// All that the cache holds for `ids`, after running those that aren't in their place.
    pub fn read(&mut self, ids: &[u32]) -> Result<Vec<LazyTensor<'_>>> {
        self.forget_scattered();
        self.prefill(ids, 0, &|| false, &mut Stats::default(), &mut |_, _| Ok(()))?;
        if self.slots == 0 {
            self.clear_for(0)?; // no step has laid it out
        }
        let (plan, cache, length) = (&self.engine.plan, &self.cache, ids.len());
        let caches = (0..).zip(&plan.caches);
        let caches =
            caches.map(|(lane, it)| vec![it.heads as usize, cache.held(lane, length), it.size as usize]);
        let shapes =
            caches.chain(plan.states.iter().map(|state| state.shape.map(|size| size as usize).into()));
        let tensor = |(number, (name, shape))| {
            let engine = self.engine.lock();
            let (kept, stored) = (engine.kept_encoding(number), engine.stored_encoding(number));
            LazyTensor::new(name, shape, stored, move || kept.converted(cache.read(number, length), stored))
        };
        Ok(plan.kept().zip(shapes).enumerate().map(tensor).collect())
    }

    /// `entries` gives the codes of a cache or a state, by its name.
    pub fn write(
        &mut self,
        ids: &[u32],
        entries: impl Fn(&str) -> Result<(Encoding, Vec<u8>)>,
    ) -> Result<()> {
        self.clear_for(ids.len())?;
        for (number, name) in self.engine.plan.kept().enumerate() {
            let ((given, codes), kept) = (entries(name)?, self.engine.lock().kept_encoding(number));
            self.cache.write(number, ids.len(), &given.converted(codes, kept));
        }
        self.ids = ids.to_vec();
        Ok(())
    }

    /// Takes the start of `ids` from another session, if one has shared more of it than this cache holds.
    pub fn borrow_prefix(&mut self, ids: &[u32]) -> Result<()> {
        let found = self.engine.prefixes.find(&self.adapter, &ids[..ids.len() - 1]);
        if let Some(prefix) = found.filter(|prefix| prefix.ids.len() > self.ids.len() && !self.long_positions)
        {
            self.clear_for(prefix.ids.len())?;
            self.cache.copy_from(&prefix.cached, prefix.ids.len());
            self.ids.clone_from(&prefix.ids);
        }
        Ok(())
    }

    /// Leaves a copy of its first `length` entries for other sessions, if it can still give them.
    pub fn share_prefix(&self, length: usize) -> Result<()> {
        if length <= self.ids.len() && self.cache.resumable(length) == length && !self.long_positions {
            let cached = self.engine.lock().copy_prefix(&self.cache, length)?;
            let prefix = Prefix { adapter: self.adapter.clone(), ids: self.ids[..length].into(), cached };
            self.engine.prefixes.add(prefix, self.engine.capacity());
        }
        Ok(())
    }

    /// Whether later tokens leave the earlier ones' entries as they are: it has no state, and no ring.
    pub fn keeps_prefixes(&self) -> bool {
        self.engine.plan.states.is_empty()
            && self.engine.plan.caches.iter().all(|cache| cache.slots.is_none())
    }

    pub fn free(&mut self) {
        self.truncate(0);
        self.cache.free();
        self.slots = 0;
    }

    fn clear_for(&mut self, length: usize) -> Result<()> {
        self.truncate(0);
        self.slots = self.context_for(length);
        self.long_positions = self.is_long(length);
        self.engine.lock().reset(&mut self.cache, &self.engine.kv_updater.view(length, self.slots))
    }
}
