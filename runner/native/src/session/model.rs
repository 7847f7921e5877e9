//! A loaded pack.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::engines::backend::{Facts, Loader};
use crate::engines::sequence::CachedSequence;
use crate::engines::shared::SharedEngine;
use crate::engines::stats::Stats;
use crate::engines::step::KvUpdater;
use crate::engines::trial::{Expectation, Trial};
use crate::files::adapter::Adapter;
use crate::files::continuations::Continuations;
use crate::files::pack::{Machine, Pack};
use crate::files::saved::{Owner, SavedSession};
use crate::files::state::State;
use crate::os::wall_clock;
use crate::sampling::grammar::Grammars;
use crate::text::checks::TextCheck;
use crate::text::tokenizer::Tokenizer;
use crate::{Result, ensure, error, npu};

const SYSTEM_SESSION: &str = "system.session";
const CONTINUATIONS: &str = "continuations.safetensors";
const MAX_TOKENIZER_BYTES: u64 = 256 << 20;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LoadOptions {
    pub kv_updater: KvUpdater,
    /// The device's chip, for one that doesn't name it.
    pub soc: Option<String>,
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

#[derive(Serialize)]
pub struct ModelInfo {
    pub name: String,
    pub soc: String,
    pub context: usize,
    pub vocabulary: u32,
    pub adapters: BTreeSet<String>,
    pub system: Option<String>,
    pub has_template: bool,
    pub reads_images: bool,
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
    /// Built for the first constrained reply.
    grammars: OnceLock<Result<Grammars>>,
    soc: String,
}

impl Model {
    pub fn load(folder: &Path, options: &LoadOptions) -> Result<Self> {
        Self::load_on(folder, options, npu::this_machine(), npu::loader(options.npu()))
    }

    /// With any back end. Every file is checked before `loader` is called.
    pub fn load_on(
        folder: &Path,
        options: &LoadOptions,
        mut machine: Machine,
        loader: Loader,
    ) -> Result<Self> {
        let started = Instant::now();
        options.npu().check()?;
        machine.soc = options.soc.clone().or(machine.soc);
        let pack = Pack::open(folder, &options.more_folders, options.verify)?;
        let loader = Arc::new(Mutex::new(loader));
        let open = |pack: &Pack| {
            let loader = loader.clone();
            let shared: Loader = Box::new(move |binaries, chains| {
                loader.lock().unwrap_or_else(PoisonError::into_inner)(binaries, chains)
            });
            SharedEngine::open(pack, &machine, options.kv_updater, shared)
        };
        let engine = open(&pack)?;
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
        if prefilled.as_ref().is_some_and(|saved| saved.state.tokens.len() > engine.capacity()) {
            return Err(pack.contradiction("its system prompt doesn't fit its context"));
        }
        engine.lock().load()?;
        draft.iter().try_for_each(|(draft, _)| draft.lock().load())?;
        Ok(Self(Arc::new(Loaded {
            soc: pack.chip_for(&machine)?.to_owned(),
            engine,
            draft,
            continuations,
            emulated: machine.emulated,
            load_seconds: started.elapsed().as_secs_f64(),
            grammars: OnceLock::new(),
            pack,
            tokenizer,
            tools_agree,
            prefilled,
        })))
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.0.tokenizer
    }

    /// Hands over the logits after each of `ids`, from an empty cache.
    pub fn logits(
        &self,
        ids: &[u32],
        adapter: Option<&str>,
        on_row: &mut dyn FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        let (count, capacity) = (ids.len(), self.0.engine.capacity());
        self.0.check_ids(ids)?;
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
        ModelInfo {
            name: manifest.name.clone(),
            soc: model.soc.clone(),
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

fn can_draft(draft: &SharedEngine, model: &SharedEngine) -> bool {
    let shapes = |engine: &SharedEngine| {
        BTreeSet::from_iter(engine.plan.steps.iter().map(|step| (step.width, step.context)))
    };
    draft.plan.states.is_empty() && shapes(draft) == shapes(model)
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
