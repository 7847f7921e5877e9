//! A loaded pack.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::priority::Foreground;
use crate::embedding::{Embedder, EncodeOptions, Encoded};
use crate::engines::backend::{Facts, Loader};
use crate::engines::sequence::CachedSequence;
use crate::engines::shared::SharedEngine;
use crate::engines::stats::Stats;
use crate::engines::step::KvUpdater;
use crate::engines::trial::{Expectation, Trial};
use crate::files::adapter::Adapter;
use crate::files::chips::{CPU, Machine};
use crate::files::continuations::Continuations;
use crate::files::description::Binary;
use crate::files::pack::Pack;
use crate::files::saved::{Owner, SavedSession};
use crate::files::state::State;
use crate::os::wall_clock;
use crate::sampling::grammar::Grammars;
use crate::text::checks::TextCheck;
use crate::text::tokenizer::Tokenizer;
use crate::{Result, cpu, ensure, error, npu};

const SYSTEM_SESSION: &str = "system.session";
const CONTINUATIONS: &str = "continuations.safetensors";
const MAX_TOKENIZER_BYTES: u64 = 256 << 20;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LoadOptions {
    pub kv_updater: KvUpdater,
    /// The device's chip, for one that doesn't name it. "cpu" takes the CPU even beside an NPU that fits.
    pub soc: Option<String>,
    /// Whether the CPU may stand in where none of the pack's NPUs fits.
    pub allow_cpu: bool,
    /// For the CPU.
    pub threads: Option<usize>,
    /// Where ONNX Runtime and QNN are. By default, beside this library.
    pub library_folder: Option<PathBuf>,
    /// Where QNN's libraries for the DSP are. By default, with the others.
    pub skel_folder: Option<PathBuf>,
    /// QNN's performance mode during a reply.
    pub power: String,
    /// For ONNX Runtime's QNN plugin, in place of ours of the same names.
    pub provider_options: BTreeMap<String, String>,
    /// Where to look for files that the pack's own folder lacks.
    pub more_folders: Vec<PathBuf>,
    /// Whether to compute every file's checksum. Sizes are checked either way.
    pub verify: bool,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            kv_updater: KvUpdater::SmartMask,
            soc: None,
            allow_cpu: true,
            threads: None,
            library_folder: None,
            skel_folder: None,
            power: "burst".into(),
            provider_options: BTreeMap::new(),
            more_folders: Vec::new(),
            verify: true,
        }
    }
}

impl LoadOptions {
    pub fn applied_to(&self, machine: Machine) -> Machine {
        Machine { soc: self.soc.clone().or(machine.soc), forbids_cpu: !self.allow_cpu, ..machine }
    }

    pub fn npu(&self) -> npu::Options {
        npu::Options {
            library_folder: self.library_folder.clone(),
            skel_folder: self.skel_folder.clone(),
            power: self.power.clone(),
            provider_options: self.provider_options.clone(),
            verbose: false,
        }
    }
}

/// How far a load has come, in bytes.
#[derive(Serialize)]
pub struct Progress {
    /// "checking" the files, and then "loading" the graphs.
    pub stage: &'static str,
    pub done: u64,
    pub total: u64,
}

#[derive(Serialize)]
pub struct ModelInfo {
    pub name: String,
    pub soc: String,
    pub engine: &'static str,
    pub context: usize,
    pub vocabulary: u32,
    pub adapters: BTreeSet<String>,
    pub system: Option<String>,
    pub has_template: bool,
    pub reads_images: bool,
    /// Of an embedding. None for a model that generates or reranks.
    pub dimensions: Option<usize>,
    pub reranks: bool,
    pub emulated: bool,
    pub shared_memory: bool,
    pub load_seconds: f64,
}

/// Cheap to clone, and safe to share between threads: its sessions take turns on the NPU, a call at a time.
#[derive(Clone)]
pub struct Model(pub(super) Arc<Loaded>);

pub(super) struct Loaded {
    pub pack: Pack,
    pub engine: Arc<SharedEngine>,
    /// A draft model, and its cost.
    pub draft: Option<(Arc<SharedEngine>, f64)>,
    pub continuations: Option<Arc<Continuations>>,
    pub tokenizer: Arc<Tokenizer>,
    /// Whether the template gives Python's ids with tools. If not, only a request with tools is refused.
    pub tools_agree: Result<()>,
    /// The default system prompt, with its cache.
    pub prefilled: Option<SavedSession>,
    pub emulated: bool,
    pub load_seconds: f64,
    pub foreground: Foreground,
    /// Built for the first constrained reply.
    grammars: OnceLock<Result<Grammars>>,
    embedder: Option<Embedder>,
    soc: String,
}

impl Model {
    pub fn load(folder: &Path, options: &LoadOptions) -> Result<Self> {
        Self::load_on(folder, options, npu::this_machine(), npu::loader(options.npu()), &|_| Ok(()))
    }

    /// With any back end for the NPU. Every file is checked before `loader` is called.
    ///
    /// An error from `progress` ends the load while it checks files. Later it is ignored.
    pub fn load_on(
        folder: &Path,
        options: &LoadOptions,
        machine: Machine,
        loader: Loader,
        progress: &dyn Fn(Progress) -> Result<()>,
    ) -> Result<Self> {
        let (started, machine) = (Instant::now(), options.applied_to(machine));
        let threads = options.npu().check().and(cpu::thread_count(options.threads))?;
        let pack = Pack::open(folder, &options.more_folders)?;
        let soc = pack.chip_for(&machine)?.to_owned();
        pack.check(&soc, options.verify, &|done, total| {
            progress(Progress { stage: "checking", done, total })
        })?;
        let libraries = options.library_folder.clone().unwrap_or_else(npu::own_library_folder);
        let loader = Arc::new(Mutex::new(if soc == CPU { cpu::loader(libraries, threads) } else { loader }));
        let open = |pack: &Pack| {
            let loader = loader.clone();
            let shared: Loader = Box::new(move |binaries, chains, on_loaded| {
                loader.lock().unwrap_or_else(PoisonError::into_inner)(binaries, chains, on_loaded)
            });
            SharedEngine::open(pack, &machine, options.kv_updater, shared)
        };
        let engine = open(&pack)?;
        let embedder = Embedder::new(&engine).map_err(|cause| pack.contradiction(&cause.message))?;
        let draft =
            pack.manifest.draft.as_ref().map(|draft| Ok((open(&pack.draft()?)?, draft.cost))).transpose()?;
        if draft.as_ref().is_some_and(|(draft, _)| !can_draft(draft, &engine)) {
            return Err(pack.contradiction("its draft model has other steps, or a state"));
        }
        let table = pack.lists(CONTINUATIONS).then(|| pack.file(CONTINUATIONS)).transpose()?;
        let table = table.map(|path| Continuations::open(&path, engine.plan.vocabulary)).transpose();
        let continuations = table.map_err(|cause| pack.contradiction(&cause.message))?.map(Arc::new);
        let tokenizer = Arc::new(read_tokenizer(&pack)?);
        let checks: Vec<TextCheck> = pack.parse(&pack.manifest.checks)?;
        let (with_tools, without): (Vec<_>, Vec<_>) = checks.into_iter().partition(TextCheck::has_tools);
        without.iter().try_for_each(|check| check.verify(&tokenizer))?;
        let tools_agree = with_tools.iter().try_for_each(|check| check.verify(&tokenizer));
        let owner = Owner { model: pack.manifest.fingerprint.clone(), adapter: String::new() };
        let prefilled = pack.manifest.system.as_ref().map(|_| pack.file(SYSTEM_SESSION)).transpose()?;
        let prefilled = prefilled.map(|path| SavedSession::open(&path, &owner, &engine.plan)).transpose()?;
        if prefilled
            .as_ref()
            .is_some_and(|saved| !saved.has_cache || saved.state.tokens.len() > engine.capacity())
        {
            return Err(pack.contradiction("its system prompt doesn't fit its context"));
        }
        load_graphs(
            &Vec::from_iter([&engine].into_iter().chain(draft.iter().map(|each| &each.0))),
            progress,
        )?;
        Ok(Self(Arc::new(Loaded {
            engine,
            draft,
            continuations,
            embedder,
            emulated: machine.emulated && soc != CPU,
            soc,
            foreground: Foreground::default(),
            load_seconds: started.elapsed().as_secs_f64(),
            grammars: OnceLock::new(),
            pack,
            tokenizer,
            tools_agree,
            prefilled,
        })))
    }

    /// Gives back what its sessions share and, with `graphs`, the weights too. The next call loads them again.
    pub fn trim(&self, graphs: bool) {
        self.0.engine.trim(graphs);
        self.0.draft.iter().for_each(|(draft, _)| draft.trim(graphs));
        // SAFETY: it takes no memory. glibc would keep most of what was freed.
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        unsafe {
            libc::malloc_trim(0)
        };
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.0.tokenizer
    }

    /// Embeds the texts or, with a `query`, scores them for it.
    pub fn encode(&self, texts: &[String], query: Option<&str>, options: &EncodeOptions) -> Result<Encoded> {
        let refusal = "This model generates text. To embed or rerank, export a model for that.";
        let embedder = self.0.embedder.as_ref().ok_or_else(|| error!(Usage, "{refusal}"))?;
        embedder.encode(&self.0.tokenizer.vocabulary, texts, query, options)
    }

    /// Hands over the logits after each of `ids`, from an empty cache.
    pub fn logits(
        &self,
        ids: &[u32],
        adapter: Option<&str>,
        on_row: &mut dyn FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        let (count, capacity) = (ids.len(), self.0.engine.capacity());
        self.0.check_generates().and(self.0.check_ids(ids))?;
        ensure!(
            count <= capacity,
            ContextOverflow,
            "There are {count} tokens, and the context holds {capacity}. Give fewer, or export a larger --context."
        );
        let mut sequence = CachedSequence::new(&self.0.engine, self.0.adapter(adapter)?.as_ref())?;
        sequence
            .prefill(ids, count, &|| false, &mut Stats::default(), &mut |_, row| on_row(&row.to_floats()))
            .map(drop)
    }

    /// From the codes of a graph's inputs, one after the other, to those of its outputs.
    pub fn run_graph(&self, stage: &str, graph: &str, inputs: &[u8]) -> Result<Vec<u8>> {
        self.0.engine.lock().run_graph(stage, graph, inputs)
    }

    /// Of the model's engine, and then of its draft model's.
    pub fn facts(&self) -> Vec<Facts> {
        let drafts = self.0.draft.iter().map(|(draft, _)| draft);
        [&self.0.engine].into_iter().chain(drafts).map(|engine| engine.lock().facts()).collect()
    }

    /// Runs the pack's stored text, and then its draft model's. After a failure, `trials` has those that ended.
    pub fn trials(&self, [own, drafts]: &mut [Vec<Trial>; 2]) -> Result<()> {
        self.0.check_generates()?;
        let run = |pack: &Pack, engine: &SharedEngine, trials| {
            let stored: Option<Expectation> = pack.parse(&pack.manifest.expectation)?;
            let lacking =
                "The pack loads, but stores no text to try. Pack its bundle again, on x86-64 Linux.";
            engine.lock().trials(&stored.ok_or_else(|| error!(Pack, "{lacking}"))?, engine.kv_updater, trials)
        };
        run(&self.0.pack, &self.0.engine, own)?;
        self.0.draft.as_ref().map_or(Ok(()), |(draft, _)| run(&self.0.pack.draft()?, draft, drafts))
    }

    pub fn info(&self) -> ModelInfo {
        let (model, manifest) = (&self.0, &self.0.pack.manifest);
        let pooling = model.engine.plan.pooling.as_ref();
        ModelInfo {
            dimensions: pooling.filter(|each| !each.reranks()).map(|each| each.dimensions),
            reranks: pooling.is_some_and(|each| each.reranks()),
            name: manifest.name.clone(),
            soc: model.soc.clone(),
            engine: model.engine_name(),
            context: model.engine.capacity(),
            vocabulary: model.engine.plan.vocabulary,
            adapters: model.pack.adapters(),
            system: manifest.system.clone(),
            has_template: model.tokenizer.has_template(),
            reads_images: model.engine.plan.images.is_some(),
            emulated: model.emulated,
            shared_memory: model.engine.shares_memory.load(Relaxed),
            load_seconds: model.load_seconds,
        }
    }
}

impl Loaded {
    pub fn engine_name(&self) -> &'static str {
        if self.soc == CPU { "cpu" } else { "npu" }
    }

    pub fn check_generates(&self) -> Result<()> {
        let refusal =
            "This model embeds or reranks, and generates no text. Call embed or rerank, from C or Kotlin.";
        ensure!(self.embedder.is_none(), Usage, "{refusal}");
        Ok(())
    }

    pub fn adapter(&self, name: Option<&str>) -> Result<Option<Adapter>> {
        name.map(|name| Adapter::open(&self.pack.adapter_file(name)?, &self.pack.manifest.fingerprint))
            .transpose()
    }

    /// With the date to print. The pack's own system prompt keeps that of its cache, which no adapter can use.
    pub fn dated(&self, state: State, adapter: Option<&str>) -> State {
        let packed = self.prefilled.as_ref().filter(|_| adapter.is_none()).map(|saved| &saved.state);
        let packed = packed.filter(|packed| state.messages.starts_with(&packed.messages));
        State {
            date: Some(state.date.or(packed.and_then(|packed| packed.date)).unwrap_or_else(wall_clock)),
            ..state
        }
    }

    pub fn grammars(&self) -> Result<&Grammars> {
        self.grammars.get_or_init(|| Grammars::new(&self.tokenizer)).as_ref().map_err(Clone::clone)
    }

    pub fn check_ids(&self, ids: &[u32]) -> Result<()> {
        ensure!(!ids.is_empty(), Usage, "The prompt is empty. Give at least one token.");
        let size = self.engine.plan.vocabulary;
        let Some(stray) = ids.iter().find(|&&id| id >= size) else { return Ok(()) };
        Err(error!(Usage, "The model has no token {stray}. Its ids run from 0 to {}.", size - 1))
    }
}

fn load_graphs(engines: &[&Arc<SharedEngine>], progress: &dyn Fn(Progress) -> Result<()>) -> Result<()> {
    let size = |binary: &Binary| binary.file.metadata().map_or(0, |file| file.len());
    let total = engines.iter().map(|engine| engine.lock().binaries().iter().map(size).sum::<u64>()).sum();
    let done = Cell::new(0);
    let advance = |bytes: u64| {
        done.set(done.get() + bytes);
        let _ = progress(Progress { stage: "loading", done: done.get(), total });
    };
    advance(0);
    engines.iter().try_for_each(|engine| engine.lock().load(&|binary| advance(size(binary))))
}

fn can_draft(draft: &SharedEngine, model: &SharedEngine) -> bool {
    let contexts =
        |engine: &SharedEngine| BTreeSet::from_iter(engine.plan.steps.iter().map(|step| step.context));
    draft.plan.states.is_empty() && contexts(draft) == contexts(model)
}

fn read_tokenizer(pack: &Pack) -> Result<Tokenizer> {
    const FILE: &str = "tokenizer.json.gzip";
    ensure!(
        pack.lists(FILE),
        Pack,
        "The pack has no tokenizer. Export the model with --tokenizer, and pack that."
    );
    let (path, mut json) = (pack.file(FILE)?, Vec::new());
    let unzipped = std::fs::File::open(path)
        .and_then(|file| flate2::read::GzDecoder::new(file).take(MAX_TOKENIZER_BYTES).read_to_end(&mut json));
    unzipped.map_err(|cause| pack.contradiction(&format!("{FILE} can't be read ({cause})")))?;
    Tokenizer::new(&json, &pack.parse(&pack.manifest.chat)?).map_err(|cause| {
        error!(
            Pack,
            "This runtime can't read the pack's tokenizer or chat template: {cause}. Export with another."
        )
    })
}
