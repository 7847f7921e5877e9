//! Loads a model's binaries, and says why if it can't.

use std::collections::BTreeMap;
use std::env::consts::DLL_SUFFIX;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use super::advice::explained;
use super::library::{Library, put_skels_first};
use super::machine::{EMULATED, own_library_folder};
use super::memory::{self, Allocator};
use super::options::Options;
use super::running::Npu;
use super::session::{Session, Sessions};
use crate::engines::backend::{Facts, Loader};
use crate::engines::wiring::Chain;
use crate::files::description::{Binary, Graph, Port, Role};
use crate::ort::REMEDY;
use crate::ort::log::{Listener, MEMORY_MARK, VERSION_MARK};
use crate::os::{is_loaded, plugin_folder};
use crate::{Result, ensure, error};

const REUSE_OPTION: &str = "htp_reused_io_limit_mb";

/// The plugin pools a binary's graphs by name, for the whole process, until each is opened. So one model loads
/// at a time, and opens all the graphs of a binary before those of the next.
static LOADING: Mutex<Option<&'static Library>> = Mutex::new(None);
/// The copy of QNN's back end that was last tried.
static BACKEND: Mutex<Option<PathBuf>> = Mutex::new(None);
/// Or why there is none.
static ALLOCATOR: OnceLock<std::result::Result<Arc<Allocator>, String>> = OnceLock::new();

/// The first load that finds ONNX Runtime and the plugin decides which copies the whole process uses.
pub fn loader(options: Options) -> Loader {
    let refusal = Arc::new(OnceLock::new());
    Box::new(move |binaries, chains, on_loaded| {
        let would_crash = EMULATED && binaries.iter().any(|binary| binary.shared_weights);
        ensure!(!would_crash, Pack, "The emulator can't load binaries that share weights between graphs.");
        let absolute = |folder: PathBuf| plugin_folder(&std::path::absolute(&folder).unwrap_or(folder));
        let folder = absolute(options.library_folder.clone().unwrap_or_else(own_library_folder))?;
        let mut loaded = LOADING.lock().unwrap_or_else(PoisonError::into_inner);
        put_skels_first(&options.skel_folder.clone().map_or(Ok(folder.clone()), absolute)?);
        let library = match *loaded {
            Some(library) => library,
            None => *loaded.insert(Box::leak(Box::new(Library::load(&folder)?))),
        };
        let load = Load::new(library, &folder, &options);
        check_backend(load.provider["backend_path"].as_ref())?;
        Ok(Box::new(load.finish(binaries, chains, on_loaded, refusal.clone())?))
    })
}

/// QNN's back end stays in the process even if its set-up fails, and a second copy would end the process.
fn check_backend(path: &Path) -> Result<()> {
    let mut tried = BACKEND.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(earlier) = tried.as_deref().filter(|earlier| is_loaded(earlier) && !is_loaded(path)) {
        let remedy = "Name the first one's folder, or start the program again.";
        return Err(error!(
            Engine,
            "{} is loaded, so {} can't be. {remedy}",
            earlier.display(),
            path.display()
        ));
    }
    let system = path.with_file_name(libloading::library_filename("QnnSystem"));
    ensure!(system.is_file() || !path.is_file(), Engine, "{} is missing. {}", system.display(), REMEDY);
    *tried = Some(path.into());
    Ok(())
}

struct Load<'a> {
    library: &'static Library,
    options: &'a Options,
    listener: Listener<'static>,
    allocator: std::result::Result<Arc<Allocator>, String>,
    provider: BTreeMap<String, String>,
    /// Whether to tell QNN that the graphs of a binary use the same memory.
    hints_reuse: bool,
    facts: Facts,
}

impl<'a> Load<'a> {
    fn new(library: &'static Library, folder: &Path, options: &'a Options) -> Self {
        let (listener, given) = (library.runtime.listen(), &options.provider_options);
        let backend = folder.join(libloading::library_filename("QnnHtp")).to_string_lossy().into_owned();
        let allocator = match given.get(memory::OPTION).map(String::as_str) {
            None | Some("1") => {
                let lacking = |_| {
                    format!("libcdsprpc{DLL_SUFFIX} is absent, or lacks a function that the plugin needs")
                };
                ALLOCATOR
                    .get_or_init(|| Allocator::new(library, backend.clone()).map(Arc::new).map_err(lacking))
                    .clone()
            }
            Some(_) => Err("a provider option turns it off".into()),
        };
        let provider = [
            ("backend_path", &*backend),
            ("htp_performance_mode", &options.power),
            ("rpc_control_latency", "100"), // microseconds: the CPU must not sleep deeply between two calls
        ];
        let mut provider = BTreeMap::from(provider.map(|(key, value)| (key.into(), value.into())));
        provider.extend(given.clone());
        provider.insert(memory::OPTION.into(), u8::from(allocator.is_ok()).to_string());
        // The emulator refuses the hint, so it is spared unless it has a FastRPC library to pass for a device.
        let hints_reuse = (!EMULATED || allocator.is_ok()) && !given.contains_key(REUSE_OPTION);
        let facts = Facts { runtime_version: library.runtime.version.clone(), ..Facts::default() };
        Self { library, options, listener, allocator, provider, hints_reuse, facts }
    }

    fn finish(
        mut self,
        binaries: &[Binary],
        chains: &[Chain],
        on_loaded: &dyn Fn(&Binary),
        refusal: Arc<OnceLock<String>>,
    ) -> Result<Npu> {
        let mut sessions = Sessions(Vec::new());
        for (index, binary) in binaries.iter().enumerate() {
            // Even after a failure every graph is asked for, so that none stays in the pool.
            let own = chains.iter().enumerate().filter(|(_, chain)| chain[0].binary == index);
            let calls = chains.iter().flatten().filter(|call| call.binary == index);
            let (pooled, mut failure) = (calls.count() == binary.graphs.len(), None);
            for (number, chain) in own {
                match self.open(binaries, chain, pooled) {
                    Ok(session) => sessions.0.push((number, session)),
                    Err(cause) => failure = failure.or(Some((cause, self.listener.errors()))),
                }
            }
            if let Some((cause, lines)) = failure {
                let what = format!("QNN couldn't load {}", binary.file.display());
                let given = !self.options.provider_options.is_empty();
                let remedy = format!("{}{}", if given { "Check the provider options. " } else { "" }, REMEDY);
                return Err(explained(&what, &cause, lines, binary.hexagon, &remedy));
            }
            on_loaded(binary);
        }
        let Self { library, allocator, facts, options, .. } = self;
        let (sessions, hexagon) = (Arc::new(sessions), binaries[0].hexagon);
        let power = Npu::power(library, &options.power, sessions.clone())?;
        Ok(Npu {
            library,
            power,
            sessions,
            plain_memory: library.runtime.plain_memory()?,
            allocator,
            refusal,
            hexagon,
            facts,
        })
    }

    /// Without the hint, QNN counts a cache once for every graph that reads it. Some chips refuse the hint.
    fn open(&mut self, binaries: &[Binary], chain: &Chain, pooled: bool) -> Result<Session> {
        let mut provider = self.provider.clone();
        if self.hints_reuse {
            let most = chain.iter().map(|call| bytes_in_use(&binaries[call.binary])).max().unwrap_or(0);
            provider.insert(REUSE_OPTION.into(), most.div_ceil(1 << 20).to_string());
        }
        self.listener.errors();
        let opened = Session::open(self.library, binaries, chain, pooled, &provider, self.options.verbose);
        let marked = self.listener.marked();
        if opened.is_err() && std::mem::take(&mut self.hints_reuse) {
            return self.open(binaries, chain, pooled);
        }
        let after = |mark| marked.iter().filter_map(move |line| Some(line.split_once(mark)?.1));
        after(VERSION_MARK).for_each(|version| self.facts.qnn_version = Some(version.into()));
        let counts = after(MEMORY_MARK).filter_map(|rest| rest.split_once("MB")?.0.parse::<f64>().ok());
        counts
            .for_each(|mib| *self.facts.counted_bytes.get_or_insert(0) += (mib * f64::from(1 << 20)) as u64);
        opened
    }
}

/// Of a binary's inputs and outputs in one conversation: its largest caches, and every graph's other ports.
fn bytes_in_use(binary: &Binary) -> usize {
    let is_held = |port: &&Port| matches!(port.role, Role::Cache | Role::State | Role::Adapter);
    let held = |graph: &Graph| graph.inputs.iter().filter(is_held).map(Port::bytes).sum::<usize>();
    let all = |graph: &Graph| graph.inputs.iter().chain(&graph.outputs).map(Port::bytes).sum::<usize>();
    let others: usize = binary.graphs.iter().map(|graph| all(graph) - held(graph)).sum();
    others + binary.graphs.iter().map(held).max().unwrap_or(0)
}
