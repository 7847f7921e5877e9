//! Plans each call of the model, and knows which ids the cache holds. Mirrors runner/engines/sequence.py,
//! prefiller.py and policies.py.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::album::Photo;
use super::model::KvUpdater;
use super::network::Network;
use super::stats::{Phase, Stats};
use crate::Result;
use crate::engines::sampler::{PENALTY_TOKENS, Pick};
use crate::engines::step::{CacheView, Step};
use crate::engines::{Cache, StepResult};
use crate::files::saved::{self, Message, Owner, SavedImage, SavedSession};

/// A wider graph is a prefill graph, which costs more than drafts win back.
const MAX_DRAFT_WIDTH: usize = 32;

pub fn common_prefix<T: PartialEq>(first: &[T], second: &[T]) -> usize {
    let length = first.len().min(second.len());
    if first[..length] == second[..length] {
        return length; // the usual case, at the speed of memcmp
    }
    first.iter().zip(second).take_while(|(a, b)| a == b).count()
}

fn encode_tile(network: &Network, tile: &[u8], stats: &mut Stats) -> Result<Vec<f32>> {
    let (started, format) = (Instant::now(), network.plan.images.as_ref().expect("a model that sees"));
    let encoded = network.engine().encode_tile(format.patch_rows(tile))?;
    stats.encoded_tiles += 1;
    stats.image_seconds += started.elapsed().as_secs_f64();
    stats.ddr_bytes = stats.ddr_bytes.saturating_add(encoded.ddr_bytes);
    Ok(encoded.rows)
}

/// Whatever fails, `ids` never lists an entry that the cache doesn't hold.
pub struct Stepper {
    pub ids: Vec<u32>,
    pub stats: Stats,
    pub phase: Phase,
    pub capacity: usize,
    /// The latest tokens can be forgotten at no cost, as rejected drafts must be.
    pub can_rewind: bool,
    pub widths: BTreeSet<usize>,
    pub draft_width: Option<usize>,
    contexts: BTreeSet<usize>,
    /// A call costs a pass over the weights whatever its width, so prefill takes the widest graph.
    chunk: usize,
    cache: Cache,
    pub network: Arc<Network>,
    long_positions: bool,
    slots: usize,
    /// The images of `ids`, in order.
    photos: Vec<Arc<Photo>>,
    /// The accepted branch of a tree lies scattered until the next step gathers it.
    moves: Vec<(usize, usize)>,
}

impl Stepper {
    pub fn new(network: Arc<Network>, cache: Cache, token_by_token: bool) -> Self {
        let widths: BTreeSet<_> = network.plan.steps.iter().map(|step| step.width as usize).collect();
        Self {
            ids: Vec::new(),
            stats: Stats::default(),
            phase: Phase::Prefill,
            capacity: network.capacity(),
            can_rewind: network.plan.states.is_empty(),
            contexts: network.plan.steps.iter().map(|step| step.context as usize).collect(),
            chunk: widths.last().copied().filter(|_| !token_by_token).unwrap_or(1),
            draft_width: widths.range(2..=MAX_DRAFT_WIDTH).next().copied(),
            widths,
            cache,
            network,
            long_positions: false,
            slots: 0,
            photos: Vec::new(),
            moves: Vec::new(),
        }
    }

    fn context_for(&self, length: usize) -> usize {
        self.contexts.range(length..).next().copied().unwrap_or(self.capacity)
    }

    fn switch(&self) -> Option<usize> {
        self.network.plan.long_positions_after.map(|length| length as usize)
    }

    /// The tokens that can follow `length` before a larger context or another position table takes over.
    pub fn room_after(&self, length: usize) -> usize {
        self.context_for(length).min(self.switch().filter(|&switch| length <= switch).unwrap_or(usize::MAX))
            - length
    }

    /// Gets ready to feed `ids`: keeps the entries that a fresh prefill of them would give as well.
    pub fn rewind(&mut self, ids: &[u32], at_most: usize) {
        let long = self.switch().is_some_and(|switch| ids.len() > switch);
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

    /// Names the sequence's images. All images have the same ids, so the cache is cut where they first differ.
    pub fn show(&mut self, photos: &[Arc<Photo>]) {
        let same = photos.iter().zip(&self.photos).take_while(|(new, old)| new.key == old.key).count();
        if let Some(format) = &self.network.plan.images
            && same < photos.len().max(self.photos.len())
        {
            let rows = photos[..same].iter().map(|photo| format.image_rows(&photo.grid)).sum();
            let differs = (0..self.ids.len()).filter(|&at| self.ids[at] == format.token).nth(rows);
            differs.inspect(|&at| self.truncate(at));
        }
        self.photos = photos.to_vec();
    }

    /// The k-th image token of the sequence takes the k-th row of its images. Any further ones are just tokens.
    fn embeddings(&mut self, tokens: &[u32]) -> Result<Option<Vec<f32>>> {
        let (network, format) = (&*self.network, self.network.plan.images.as_ref());
        let Some(format) = format.filter(|format| !self.photos.is_empty() && tokens.contains(&format.token))
        else {
            return Ok(None);
        };
        let (mut embeddings, size) = (network.engine().embed(tokens), network.plan.hidden_size as usize);
        let marked = embeddings.chunks_mut(size).zip(tokens).filter(|(_, id)| **id == format.token);
        let (mut marked, mut fed) =
            (marked.peekable(), self.ids.iter().filter(|&&id| id == format.token).count());
        for photo in &self.photos {
            let count = format.image_rows(&photo.grid);
            if fed < count && marked.peek().is_some() {
                let copy = |rows: &[f32]| {
                    rows.chunks(size)
                        .skip(fed)
                        .zip(&mut marked)
                        .for_each(|(row, (target, _))| target.copy_from_slice(row))
                };
                photo.with_embeddings(|tile| encode_tile(network, tile, &mut self.stats), copy)?;
            }
            fed = fed.saturating_sub(count);
        }
        Ok(Some(embeddings))
    }

    pub fn forget_scattered(&mut self) {
        if let Some(&(_, to)) = self.moves.first() {
            self.truncate(to);
        }
    }

    pub fn truncate(&mut self, length: usize) {
        let length = self.cache.resumable(length.min(self.ids.len()));
        self.ids.truncate(length);
        self.moves.retain(|&(_, to)| to < length);
    }

    /// Brings the cache up to `ids`, and returns the last call's result, which has the last id's row if `read`.
    /// With None, `cancelled` ended it between two calls.
    pub fn prefill(
        &mut self,
        ids: &[u32],
        read: bool,
        pick: Option<Pick>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Option<StepResult>> {
        self.rewind(ids, ids.len() - usize::from(read));
        while ids.len() - self.ids.len() > self.chunk {
            self.run(&ids[self.ids.len()..][..self.chunk], 0..0, None, None)?;
            if cancelled() {
                return Ok(None);
            }
        }
        let rest = &ids[self.ids.len()..];
        if rest.is_empty() {
            return Ok(Some(StepResult::default()));
        }
        self.run(rest, rest.len() - usize::from(read)..rest.len(), pick, None).map(Some)
    }

    /// One call, on the cheapest graph. A chain joins the cache; of a tree, what `accept` then names.
    pub fn run(
        &mut self,
        tokens: &[u32],
        rows: impl Iterator<Item = usize>,
        mut pick: Option<Pick>,
        parents: Option<&[Option<usize>]>,
    ) -> Result<StepResult> {
        let slots = self.context_for(self.ids.len() + tokens.len());
        if let Some(pick) = &mut pick {
            pick.recent = self.ids[self.ids.len().saturating_sub(PENALTY_TOKENS)..].to_vec();
        }
        let step = Step {
            width: *self.widths.range(tokens.len()..).next().expect("a graph as wide as the tokens"),
            view: self.view(self.ids.len(), slots),
            tokens: tokens.to_vec(),
            parents: parents
                .map_or_else(|| (0..tokens.len()).map(|row| row.checked_sub(1)).collect(), <[_]>::to_vec),
            rows: rows.collect(),
            moves: self.moves.clone(),
            long_positions: self.long_positions,
            pick,
            embeddings: self.embeddings(tokens)?,
        };
        let mut engine = self.network.engine();
        let started = Instant::now();
        let result = engine.run(&mut self.cache, &step);
        drop(engine);
        let result = result.inspect_err(|_| self.forget_scattered())?;
        self.stats.count(self.phase, &step, started.elapsed().as_secs_f64(), result.ddr_bytes);
        (self.slots, self.moves) = (slots, Vec::new());
        if parents.is_none() {
            self.ids.extend(tokens);
        }
        Ok(result)
    }

    /// Keeps one branch of the tree of `tokens` that ran last.
    pub fn accept(&mut self, tokens: &[u32], rows: &[usize]) {
        let base = self.ids.len();
        let misplaced = rows.iter().enumerate().filter(|(depth, row)| depth != *row);
        self.moves = misplaced.map(|(depth, row)| (base + row, base + depth)).collect();
        self.ids.extend(rows.iter().map(|&row| tokens[row]));
    }

    /// Writes the ids and all that the cache holds for them. No entry may lie scattered.
    pub fn save(&mut self, path: &Path, owner: &Owner, messages: &[Message]) -> Result<()> {
        let (length, plan) = (self.ids.len(), &self.network.plan);
        if self.slots == 0 {
            self.slots = self.context_for(0);
            let view = self.view(0, self.slots);
            self.network.engine().reset(&mut self.cache, &view)?; // no step has laid it out
        }
        let mut images = Vec::<SavedImage>::new();
        for photo in &self.photos {
            if images.iter().all(|image| image.key != photo.key) {
                let rows = photo.with_embeddings(
                    |tile| encode_tile(&self.network, tile, &mut self.stats),
                    <[_]>::to_vec,
                )?;
                images.push(SavedImage { key: photo.key.clone(), grid: photo.grid.clone(), rows });
            }
        }
        let entries = |number: usize| {
            if let Some(image) = number.checked_sub(plan.kept().count()) {
                return images[image].rows.clone();
            }
            let (codes, encoding) = (
                self.cache.read(number, length).expect("entries"),
                self.network.engine().kept_encoding(number),
            );
            let mut real = vec![0.0; codes.len() / encoding.code_size()];
            encoding.decode(&codes, &mut real);
            real
        };
        let held: Vec<_> = (0..plan.caches.len()).map(|lane| self.cache.held(lane, length)).collect();
        let (version, mut tensors) = saved::tensors(plan, &held, images.is_empty() && saved::can_stack(plan));
        tensors.extend(saved::image_tensors(plan, &images));
        saved::save(path, owner, &self.ids, messages, (version, tensors), entries)
    }

    pub fn restore(&mut self, saved: &SavedSession) -> Result<()> {
        let length = saved.ids.len();
        self.truncate(0);
        self.slots = self.context_for(length);
        self.long_positions = self.switch().is_some_and(|switch| length > switch);
        let (view, engine) = (self.view(length, self.slots), self.network.engine());
        engine.reset(&mut self.cache, &view)?;
        for lane in 0..self.network.plan.kept().count() {
            let (real, encoding) = (saved.entries(lane), engine.kept_encoding(lane));
            let mut codes = vec![0; real.len() * encoding.code_size()];
            encoding.encode(&real, &mut codes);
            self.cache.write(lane, length, &codes)?;
        }
        self.ids = saved.ids.clone();
        Ok(())
    }

    fn view(&self, length: usize, slots: usize) -> CacheView {
        match self.network.kv_updater {
            KvUpdater::SmartMask => CacheView { slots, length, start: 0, first_slot: 0 },
            KvUpdater::ShiftPointer => CacheView { slots, length, start: length, first_slot: slots - length },
        }
    }
}
