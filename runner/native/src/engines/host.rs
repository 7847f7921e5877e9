//! Applies steps: looks up rows, fills masks, calls graphs and moves caches. It knows no model family.
//!
//! It does on integer codes what runner/engines/host.py does on real numbers.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::backend::{Backend, Buffer, Facts, Failure, Loader, Region, SharedMemory};
use super::cache::{Cache, CachedPrefix};
use super::lane::Lane;
use super::logits::{Logits, OnRow};
use super::states::{State, States};
use super::stats::Cost;
use super::step::{CacheView, Step};
use super::wiring::{Place, Route, Wiring};
use crate::files::adapter::Adapter;
use crate::files::description::{Binary, Description, Plan, Port, Role, Update};
use crate::files::embedding::Embedding;
use crate::files::encoding::Encoding;
use crate::files::tensors::{Stamp, TensorFile, changed, stamp};
use crate::{Result, ensure, error};

pub struct Engine {
    pub(super) description: Description,
    pub(super) wiring: Arc<Wiring>,
    pub(super) embedding: Embedding,
    pub(super) tables: TensorFile,
    /// Of each binary, which a restart of the NPU reads again.
    stamps: Vec<Option<Stamp>>,
    /// Allocated at their first use: most conversations never need the widest head's logits.
    pub(super) scratch: Vec<Option<Buffer>>,
    /// By checksum, so that sessions with one adapter share its memory.
    adapters: HashMap<String, Weak<Vec<Buffer>>>,
    pub(super) shared: Option<Arc<dyn SharedMemory>>,
    /// Whether that is some, for a thread that doesn't wait for the engine.
    pub(super) shares_memory: Arc<AtomicBool>,
    /// None after a failure or a restart of the NPU, until the next call loads it again.
    pub(super) backend: Option<Box<dyn Backend>>,
    pub(super) loader: Loader,
}

impl Engine {
    /// Checks everything, but loads nothing yet. An error's message is a clause about the model.
    pub fn new(description: Description, loader: Loader) -> Result<Self> {
        let tables = TensorFile::open(&description.tables)
            .map_err(|cause| error!(Pack, "its position tables can't be read: {cause}"))?;
        let (wiring, plan) = (Wiring::new(&description, &tables)?, &description.plan);
        let embedding =
            Embedding::open(&description.embedding, plan.vocabulary as usize, plan.embedding_size())?;
        Ok(Self {
            embedding,
            scratch: wiring.scratch.iter().map(|_| None).collect(),
            wiring: Arc::new(wiring),
            stamps: description.binaries.iter().map(stamp_of).collect(),
            description,
            tables,
            adapters: HashMap::new(),
            shared: None,
            shares_memory: Arc::default(),
            backend: None,
            loader,
        })
    }

    /// Loads the graphs, unless they are loaded.
    pub fn load(&mut self, on_loaded: &dyn Fn(&Binary)) -> Result<()> {
        if self.backend.is_none() {
            let backend = (self.loader)(&self.description.binaries, &self.wiring.chains, on_loaded)?;
            let mut binaries = self.description.binaries.iter().zip(&self.stamps);
            if let Some((binary, _)) = binaries.find(|(binary, checked)| stamp_of(binary) != **checked) {
                return Err(changed(&binary.file));
            }
            self.backend = Some(backend);
        }
        self.note_shared_memory();
        Ok(())
    }

    /// Frees its buffers and, with `graphs`, those too. The next call brings back what it needs.
    pub fn trim(&mut self, graphs: bool) {
        self.scratch.fill_with(|| None);
        self.backend.take_if(|_| graphs);
    }

    pub fn binaries(&self) -> &[Binary] {
        &self.description.binaries
    }

    /// A call may have found that the NPU can't map it.
    fn note_shared_memory(&mut self) {
        self.shared = self.backend.as_ref().and_then(|backend| backend.shared_memory());
        self.shares_memory.store(self.shared.is_some(), Relaxed);
    }

    pub fn facts(&self) -> Facts {
        self.backend.as_ref().map(|backend| backend.facts()).unwrap_or_default()
    }

    pub fn plan(&self) -> &Plan {
        &self.description.plan
    }

    /// Of a cache or a state, by its number in `Plan::kept`.
    pub fn kept_encoding(&self, number: usize) -> Encoding {
        self.wiring.kept_encodings[number].0
    }

    /// The same, once it is saved.
    pub fn stored_encoding(&self, number: usize) -> Encoding {
        self.wiring.kept_encodings[number].1
    }

    /// An empty cache. With no adapter, the graphs' adapter inputs are zero.
    pub fn open_cache(&mut self, adapter: Option<&Adapter>) -> Result<Cache> {
        ensure!(
            adapter.is_none() || !self.wiring.adapter_ports.is_empty(),
            Usage,
            "This model's graphs take no adapter. Export it with --adapter-rank."
        );
        let adapts_images = adapter.is_some_and(|adapter| self.adapts_images(adapter));
        let (adapter, plan) = (self.adapter_buffers(adapter)?, self.plan());
        let states = plan.states.iter().zip(&self.wiring.kept_encodings[plan.caches.len()..]);
        let states = states.map(|(shape, &(encoding, _))| State::new(shape, encoding, self.shared.as_ref()));
        let states = States::new(states.collect::<Result<_>>()?);
        Ok(Cache { lanes: Vec::new(), layout: None, states, adapter, adapts_images })
    }

    fn adapter_buffers(&mut self, adapter: Option<&Adapter>) -> Result<Arc<Vec<Buffer>>> {
        let known = self.adapters.entry(adapter.map_or("", Adapter::sha256).to_owned()).or_default();
        if let Some(buffers) = known.upgrade() {
            return Ok(buffers);
        }
        let mut buffers = Vec::new();
        for port in &self.wiring.adapter_ports {
            let mut buffer = Buffer::new(port.bytes(), self.shared.as_ref())?;
            match adapter.map(|adapter| adapter.codes(port)).transpose()?.flatten() {
                Some(codes) => buffer.copy_from_slice(&codes),
                None => port.encoding.fill(0.0, &mut buffer),
            }
            buffers.push(buffer);
        }
        let buffers = Arc::new(buffers);
        *known = Arc::downgrade(&buffers);
        Ok(buffers)
    }

    /// Empties the cache, for `Cache::write` to fill it up to the view's length.
    pub fn reset(&self, cache: &mut Cache, view: &CacheView) -> Result<()> {
        self.lay_out(cache, view, 0)?;
        cache.states.reset(view.length);
        Ok(())
    }

    /// `length` is resumable.
    pub fn copy_prefix(&self, cache: &Cache, length: usize) -> Result<CachedPrefix> {
        let (view, mut lanes) = (CacheView { slots: length, ..CacheView::default() }, Vec::new());
        for (index, (shape, whole)) in self.plan().caches.iter().zip(&cache.lanes).enumerate() {
            lanes.push(Lane::new(shape, self.kept_encoding(index), &view, None)?);
            lanes[index].copy_from(whole, length);
        }
        let states = (0..cache.states.current.len()).map(|index| cache.states.read(index, length));
        Ok(CachedPrefix { lanes, states: states.collect() })
    }

    /// Gives the cache new memory for `view`, and carries its entries before `length` over.
    fn lay_out(&self, cache: &mut Cache, view: &CacheView, length: usize) -> Result<()> {
        let mut lanes = Vec::new();
        for (index, shape) in self.plan().caches.iter().enumerate() {
            let mut lane = Lane::new(shape, self.kept_encoding(index), view, self.shared.as_ref())?;
            if let Some(old) = cache.lanes.get(index) {
                lane.copy_from(old, length);
            }
            lanes.push(lane);
        }
        (cache.lanes, cache.layout) = (lanes, Some((view.slots, view.origin())));
        Ok(())
    }

    /// Hands each wanted row's logits to `on_row`, in order, where they lie.
    /// After an error, the step's moves may be undone, but the view's other entries are intact.
    pub fn run(&mut self, cache: &mut Cache, step: &Step, on_row: OnRow) -> Result<Cost> {
        let (wiring, view, size) = (self.wiring.clone(), &step.view, self.plan().hidden_size as usize);
        let routes =
            wiring.steps.iter().filter(|route| route.width >= step.width && route.context == view.slots);
        let route = routes.min_by_key(|route| route.width).expect("a graph for each width and context");
        if !step.moves.is_empty() {
            cache.lanes.iter_mut().for_each(|lane| lane.apply_moves(&step.moves));
        }
        if cache.layout != Some((view.slots, view.origin())) {
            self.lay_out(cache, view, view.length)?;
        }
        cache.states.rewind(view.length);
        let hidden = self.run_layers(route, cache, step)?;
        self.check_states(route)?;

        let mut cost = route.cost;
        let widest = wiring.heads.last().expect("a head");
        for rows in step.rows.chunks(widest.width) {
            let head = wiring.heads.iter().find(|head| head.width >= rows.len()).unwrap_or(widest);
            let mut padded = vec![0.0; if self.plan().dynamic { rows.len() } else { head.width } * size];
            for (target, &row) in padded.chunks_mut(size).zip(rows) {
                target.copy_from_slice(&hidden[row * size..][..size]);
            }
            head.chains.iter().try_for_each(|&chain| self.call(head, chain, &padded, &[], cache, step))?;
            (0..rows.len()).try_for_each(|at| on_row(rows[at], &self.logits(head, at)))?;
            cost += head.cost;
        }
        self.keep_outputs(route, cache, step);
        Ok(cost)
    }

    /// The last layer's output, [width, hidden].
    fn run_layers(&mut self, route: &Route, cache: &Cache, step: &Step) -> Result<Vec<f32>> {
        let (size, columns) = (self.plan().hidden_size as usize, self.plan().embedding_size());
        let mut embedded = vec![0.0; step.width * columns];
        match &step.embeddings {
            Some(rows) => embedded[..rows.len()].copy_from_slice(rows),
            None => embedded
                .chunks_mut(columns)
                .zip(&step.tokens)
                .try_for_each(|(row, &id)| self.embedding.look_up(id, row))?,
        }
        let mut hidden = columns_of(&embedded, step.width, 0..size);
        for &chain in &route.chains {
            self.call(route, chain, &hidden, &embedded, cache, step)?;
            for &place in &self.wiring.chains[chain].last().expect("a call").outputs {
                if let Place::Scratch(index) = place
                    && self.wiring.scratch[index].role == Role::Hidden
                {
                    let codes = self.scratch[index].as_deref().expect("an output");
                    self.wiring.scratch[index].encoding.decode(codes, &mut hidden);
                }
            }
        }
        Ok(hidden)
    }

    /// Quantized logits can't show that a state went wrong, and it would spoil every later token.
    fn check_states(&self, route: &Route) -> Result<()> {
        let outputs = route.kept.iter().flatten().skip(self.plan().caches.len());
        for (state, &place) in self.plan().states.iter().zip(outputs) {
            let (Update::Replace, Place::Scratch(index)) = (state.update, place) else { continue };
            ensure!(
                self.wiring.scratch[index]
                    .encoding
                    .is_finite(self.scratch[index].as_deref().expect("an output")),
                Engine,
                "The model's state {} has numbers that aren't finite. Check its bundle with `qnn-llama verify`.",
                state.name
            );
        }
        Ok(())
    }

    /// Only when the whole step has run: a later graph may read the same cache, and a state can't be undone.
    fn keep_outputs(&mut self, route: &Route, cache: &mut Cache, step: &Step) {
        let (count, lanes) = (step.tokens.len(), cache.lanes.len());
        cache.states.advance(count, step.has_drafts);
        for (number, &place) in route.kept.iter().flatten().enumerate() {
            let Place::Scratch(index) = place else {
                cache.lanes[number].written_from(step.view.length);
                continue;
            };
            let codes = self.scratch[index].as_mut().expect("an output");
            self.wiring.scratch[index].encoding.saturate(codes);
            match cache.lanes.get_mut(number) {
                Some(lane) => lane.store(step.view.length, count, codes, step.width),
                None => cache.states.current[number - lanes].update(codes, count, step.width),
            }
        }
    }

    /// A row of what the head gave last.
    fn logits(&self, head: &Route, row: usize) -> Logits<'_> {
        let part = |&place: &Place| {
            let Place::Scratch(index) = place else { unreachable!("outputs go to scratch buffers") };
            let codes = self.scratch[index].as_deref().expect("an output");
            let size = codes.len() / head.width;
            (self.wiring.scratch[index].encoding, &codes[row * size..][..size])
        };
        Logits(
            head.chains.iter().flat_map(|&chain| &self.wiring.chains[chain][0].outputs).map(part).collect(),
        )
    }

    /// Fills a chain's inputs and runs it.
    fn call(
        &mut self,
        route: &Route,
        chain: usize,
        hidden: &[f32],
        embedded: &[f32],
        cache: &Cache,
        step: &Step,
    ) -> Result<()> {
        let (mut regions, mut ready) = (Vec::new(), vec![false; self.scratch.len()]);
        let (dynamic, rows) = (self.plan().dynamic, hidden.len() / self.plan().hidden_size as usize);
        let used_bytes = |port: &Port| match port.role {
            Role::Mask if dynamic => rows * (step.view.length + rows) * port.encoding.code_size(),
            Role::State if port.shape.len() == 4 => port.bytes(), // it has no row for each token
            _ if dynamic => port.bytes() / route.width * rows,
            _ => port.bytes(),
        };
        for call in &self.wiring.chains[chain] {
            for (number, &place) in call.inputs.iter().chain(&call.outputs).enumerate() {
                regions.push(match place {
                    Place::Cache(lane) => cache.lanes[lane].view(step.view.start),
                    Place::State(index) => cache.states.current[index].codes.whole(),
                    Place::Adapter(index) => cache.adapter[index].whole(),
                    Place::Scratch(index) => {
                        let port = &self.wiring.scratch[index];
                        let codes = match &mut self.scratch[index] {
                            Some(buffer) => buffer,
                            none => none.insert(Buffer::new(port.bytes(), self.shared.as_ref())?),
                        };
                        if !std::mem::replace(&mut ready[index], true) && number < call.inputs.len() {
                            fill_input(
                                port,
                                &mut codes[..used_bytes(port)],
                                hidden,
                                embedded,
                                step,
                                &self.tables,
                            )?;
                        }
                        codes.region(0, used_bytes(port))
                    }
                });
            }
        }
        self.run_chain(chain, &regions)
    }

    /// The cache lies in this process's memory, so after a restart the conversation goes on from this call.
    pub(super) fn run_chain(&mut self, chain: usize, regions: &[Region]) -> Result<()> {
        let mut restarted = false;
        loop {
            self.load(&|_| ())?;
            // SAFETY: the wiring checked each region's size against its port, and no buffer is borrowed.
            match unsafe { self.backend.as_mut().expect("a loaded back end").run(chain, regions) } {
                Ok(()) => {
                    self.note_shared_memory();
                    return Ok(());
                }
                Err(failure) => {
                    self.backend = None;
                    match failure {
                        Failure::Restarted(_) if !restarted => restarted = true,
                        Failure::Restarted(error) | Failure::Other(error) => return Err(error),
                    }
                }
            }
        }
    }
}

fn stamp_of(binary: &Binary) -> Option<Stamp> {
    binary.file.metadata().ok().map(stamp)
}

fn fill_input(
    port: &Port,
    codes: &mut [u8],
    hidden: &[f32],
    embedded: &[f32],
    step: &Step,
    tables: &TensorFile,
) -> Result<()> {
    match port.role {
        Role::Mask => step.write_mask(port, codes),
        Role::Position => {
            let name = port.source.as_deref().unwrap_or_default();
            let long = step.long_positions.then(|| tables.tensor(&format!("{name}:long"))).flatten();
            let table = long.or_else(|| tables.tensor(name)).expect("a checked table");
            step.write_positions(port, table, codes)?;
        }
        Role::Valid => {
            port.encoding.fill(0.0, codes);
            port.encoding.fill(1.0, &mut codes[..step.tokens.len() * port.encoding.code_size()]);
        }
        Role::Embedding => {
            let (start, stop) = port.columns.expect("checked columns");
            port.encoding.encode(&columns_of(embedded, step.width, start as usize..stop as usize), codes);
        }
        Role::Hidden => port.encoding.encode(hidden, codes),
        _ => {} // the output of an earlier graph
    }
    Ok(())
}

fn columns_of(matrix: &[f32], rows: usize, columns: std::ops::Range<usize>) -> Vec<f32> {
    matrix.chunks(matrix.len() / rows).map(|row| &row[columns.clone()]).collect::<Vec<_>>().concat()
}
