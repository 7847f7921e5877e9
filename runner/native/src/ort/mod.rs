//! ONNX Runtime, loaded once for the process, with telemetry off. Both the NPU and the CPU are reached through it.

pub mod api;
pub mod log;

use std::ffi::{CStr, OsStr};
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::{env, mem, ptr};

use api::{Owned, ort, text};
use log::Listener;
use ort_sys::OrtLoggingLevel::{ORT_LOGGING_LEVEL_ERROR as ERROR, ORT_LOGGING_LEVEL_VERBOSE as VERBOSE};
use ort_sys::{OrtAllocatorType, OrtApi, OrtApiBase, OrtEnv, OrtMemType, OrtMemoryInfo, OrtSessionOptions};

use crate::{Error, Result, ensure, error, os};

pub const REMEDY: &str =
    "Use the libraries that `qnn-llama build-runtime` puts beside the runtime, or name their folder.";

static RUNTIME: Mutex<Option<&'static OnnxRuntime>> = Mutex::new(None);

pub struct OnnxRuntime {
    pub api: &'static OrtApi,
    pub version: String,
    pub environment: Owned<OrtEnv>,
}

// SAFETY: the API is a table of functions.
unsafe impl Send for OnnxRuntime {}
unsafe impl Sync for OnnxRuntime {}

impl OnnxRuntime {
    /// The process keeps the first copy with which `prepare` succeeds. Until then, another folder can be tried.
    pub fn load<T>(folder: &Path, prepare: impl FnOnce(&Self) -> Result<T>) -> Result<(&'static Self, T)> {
        let mut kept = RUNTIME.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(runtime) = *kept {
            return Ok((runtime, prepare(runtime)?));
        }
        let path = folder.join(libloading::library_filename("onnxruntime"));
        ensure!(path.is_file(), Engine, "{} is missing. {REMEDY}", path.display());
        set_variable("ORT_DISABLE_TELEMETRY", "1".as_ref());
        // SAFETY: the calls follow onnxruntime_c_api.h.
        let runtime = unsafe { Self::start(&path) }.map_err(|cause| not_loaded(folder, cause))?;
        let prepared = prepare(&runtime)?;
        Ok((*kept.insert(Box::leak(Box::new(runtime))), prepared))
    }

    /// The library is never unloaded, as it leaves threads and exit handlers behind.
    unsafe fn start(path: &Path) -> Result<Self> {
        let failed = |cause: libloading::Error| {
            let reason = std::error::Error::source(&cause).unwrap_or(&cause);
            error!(Engine, "{reason}")
        };
        unsafe {
            let library = mem::ManuallyDrop::new(libloading::Library::new(path).map_err(failed)?);
            type GetApiBase = unsafe extern "system" fn() -> *const OrtApiBase;
            let base = &*library.get::<GetApiBase>(b"OrtGetApiBase").map_err(failed)?();
            let (api, version) = ((base.GetApi)(ort_sys::ORT_API_VERSION), text((base.GetVersionString)()));
            let too_old =
                || error!(Engine, "ONNX Runtime {version} is older than 1.{}", ort_sys::ORT_API_VERSION);
            let (api, name) = (api.as_ref().ok_or_else(too_old)?, c"qnn-llama".as_ptr());
            // Its first lines tell the logger that the environment is ours.
            let environment = Owned::new(api.ReleaseEnv, |out| {
                ort!(api, CreateEnvWithCustomLogger(log::hear, ptr::null_mut(), VERBOSE, name, out))
            })?;
            let runtime = Self { api, version, environment };
            drop(runtime.listen());
            ort!(api, DisableTelemetryEvents(runtime.environment.0))?;
            Ok(runtime)
        }
    }

    pub fn listen(&self) -> Listener<'_> {
        // SAFETY: the listener borrows the environment's owner.
        unsafe { Listener::new(self.api, self.environment.0) }
    }

    pub fn session_options(
        &self,
        threads: usize,
        settings: &[(&CStr, &CStr)],
        verbose: bool,
    ) -> Result<Owned<OrtSessionOptions>> {
        let (api, level) = (self.api, if verbose { VERBOSE } else { ERROR });
        // SAFETY: the calls follow onnxruntime_c_api.h.
        unsafe {
            let options = Owned::new(api.ReleaseSessionOptions, |out| ort!(api, CreateSessionOptions(out)))?;
            ort!(api, SetIntraOpNumThreads(options.0, threads as _))?;
            ort!(api, SetSessionLogSeverityLevel(options.0, level as _))?;
            ort!(api, SetUserLoggingFunction(options.0, log::hear, ptr::dangling_mut()))?;
            for (key, value) in settings {
                ort!(api, AddSessionConfigEntry(options.0, key.as_ptr(), value.as_ptr()))?;
            }
            Ok(options)
        }
    }

    pub fn plain_memory(&self) -> Result<Owned<OrtMemoryInfo>> {
        let (api, owner) = (self.api, OrtAllocatorType::OrtDeviceAllocator);
        // SAFETY: the call follows onnxruntime_c_api.h.
        Owned::new(api.ReleaseMemoryInfo, |out| unsafe {
            ort!(api, CreateCpuMemoryInfo(owner, OrtMemType::OrtMemTypeDefault, out))
        })
    }
}

pub fn not_loaded(folder: &Path, cause: Error) -> Error {
    error!(Engine, "The libraries in {} didn't load: {cause}. {REMEDY}", folder.display())
}

pub fn set_variable(name: &str, value: &OsStr) {
    if env::var_os(name).is_none_or(|earlier| earlier != value) {
        // SAFETY: the libraries offer no other way. The Kotlin library has set the same values through Android, and
        // the C header tells callers to keep other threads from the environment during a load.
        unsafe { os::set_variable(name, value) }
    }
}
