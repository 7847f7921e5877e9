//! The back end that runs a pack's ONNX models on ONNX Runtime's CPU provider. Mirrors runner/engines/cpu.py.

use std::ffi::{CStr, CString};
use std::path::PathBuf;
use std::sync::Arc;

use ort_sys::{OrtMemoryInfo, OrtSession};

use crate::engines::backend::{Backend, Facts, Failure, Loader, Region, SharedMemory};
use crate::files::description::{Binary, Graph, Port, Role};
use crate::ort::OnnxRuntime;
use crate::ort::api::{Argument, Owned, c_string, ort, os_path, run};
use crate::{Result, ensure, error};

const MAX_THREADS: usize = 256;
const SETTINGS: [(&CStr, &CStr); 3] = [
    (c"session.force_spinning_stop", c"1"), // or a stage's idle threads would spin while the next one runs
    (c"session.disable_quant_qdq", c"1"),   // which would take the cache's rounding out
    (c"session.dynamic_block_base", c"4"),  // a faster core takes more of the work
];

/// By default about the fast cores: half of a phone's eight are slow, and half of a laptop's are hyperthreads.
pub fn thread_count(given: Option<usize>) -> Result<usize> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let count = given.unwrap_or((cores / 2).clamp(4, 8).min(cores));
    let remedy = format!("Use 1 to {MAX_THREADS}, or leave it out.");
    ensure!((1..=MAX_THREADS).contains(&count), Usage, "threads can't be {count}. {remedy}");
    Ok(count)
}

pub fn loader(library_folder: PathBuf, threads: usize) -> Loader {
    Box::new(move |binaries, chains, on_loaded| {
        let (runtime, ()) = OnnxRuntime::load(&library_folder, |_| Ok(()))?;
        let (_listener, mut stages) = (runtime.listen(), Vec::new()); // or a failure would be printed too
        for chain in chains {
            let [call] = &chain[..] else { return Err(error!(Pack, "A model for the CPU has one graph.")) };
            let (binary, graph) = (&binaries[call.binary], call.graph(binaries));
            let session = open(runtime, binary, graph, threads).map_err(|cause| {
                error!(
                    Engine,
                    "ONNX Runtime couldn't load {}: {cause}. Free some memory.",
                    binary.file.display()
                )
            })?;
            let ports = graph.inputs.iter().chain(&graph.outputs);
            let ports = ports.map(|port| Ok((c_string(&port.name)?, port.clone()))).collect::<Result<_>>()?;
            stages.push(Stage { session, ports, input_count: graph.inputs.len() });
            on_loaded(binary);
        }
        Ok(Box::new(Cpu { runtime, stages, memory: runtime.plain_memory()? }))
    })
}

fn open(runtime: &OnnxRuntime, binary: &Binary, graph: &Graph, threads: usize) -> Result<Owned<OrtSession>> {
    let model = binary.wrapper([&graph.name].into_iter()).ok_or_else(|| error!(Pack, "it has no model"))?;
    let (api, environment) = (runtime.api, runtime.environment.0);
    let (options, folder) = (runtime.session_options(threads, &SETTINGS, false)?, binary.file.parent());
    // SAFETY: the calls follow onnxruntime_c_api.h, and every pointer outlives its call.
    Owned::new(api.ReleaseSession, |out| unsafe {
        ort!(api, DisableMemPattern(options.0))?; // it would plan anew for every length of the cache
        if model.parent() == folder {
            // Only with a path may the two be links into another folder, as a model hub's cache has them.
            return ort!(api, CreateSession(environment, os_path(model).as_ptr(), options.0, out));
        }
        let key = c"session.model_external_initializers_file_folder_path";
        ort!(
            api,
            AddSessionConfigEntry(options.0, key.as_ptr(), c_string(folder.expect("a file"))?.as_ptr())
        )?;
        let bytes = std::fs::read(model).map_err(|cause| error!(Pack, "{cause}"))?;
        ort!(api, CreateSessionFromArray(environment, bytes.as_ptr().cast(), bytes.len(), options.0, out))
    })
}

struct Stage {
    session: Owned<OrtSession>,
    /// The inputs, then the outputs.
    ports: Vec<(CString, Port)>,
    input_count: usize,
}

struct Cpu {
    runtime: &'static OnnxRuntime,
    stages: Vec<Stage>,
    memory: Owned<OrtMemoryInfo>,
}

impl Backend for Cpu {
    unsafe fn run(&mut self, chain: usize, regions: &[Region]) -> std::result::Result<(), Failure> {
        let Stage { session, ports, input_count } = &self.stages[chain];
        let rows = shape_of(&ports[0].1, &regions[0], 1).get(1).copied().unwrap_or(1); // of the hidden state
        let arguments = ports.iter().zip(regions).map(|((name, port), region)| Argument {
            name,
            dtype: port.encoding.dtype,
            shape: shape_of(port, region, rows),
            region: *region,
            memory: self.memory.0,
        });
        let _listener = self.runtime.listen();
        unsafe { run(self.runtime.api, session, arguments, *input_count) }.map_err(|cause| {
            Failure::Other(error!(Engine, "The CPU couldn't run a graph: {cause}. Free some memory."))
        })
    }

    fn shared_memory(&self) -> Option<Arc<dyn SharedMemory>> {
        None
    }

    fn facts(&self) -> Facts {
        Facts { runtime_version: self.runtime.version.clone(), ..Facts::default() }
    }
}

/// A port has its largest shape, and a region only the bytes that this call uses.
fn shape_of(port: &Port, region: &Region, rows: i64) -> Vec<i64> {
    let count = (region.size / port.encoding.code_size()) as i64;
    match port.shape[..] {
        _ if port.role == Role::Mask => vec![1, 1, rows, count / rows.max(1)],
        [1, _, columns] => vec![1, count / i64::from(columns), columns.into()],
        _ => port.shape.iter().map(|&size| size.into()).collect(),
    }
}
