//! ONNX Runtime and its QNN plugin, loaded once for the process, with telemetry off.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr};
use std::path::Path;
use std::{env, mem, ptr};

use libloading::library_filename;
use ort_sys::OrtLoggingLevel::{ORT_LOGGING_LEVEL_ERROR as ERROR, ORT_LOGGING_LEVEL_VERBOSE as VERBOSE};
use ort_sys::{OrtApi, OrtApiBase, OrtEnv, OrtEpDevice, OrtHardwareDeviceType, OrtSession};

use super::api::{Owned, c_string, checked, ort, os_path, text};
use super::log::{self, Listener};
use super::machine::EMULATED;
use crate::{Result, ensure, error, os};

const PROVIDER: &CStr = c"QNNExecutionProvider";
/// Where vendors keep the DSP's system libraries, which QNN's own need. The DSP's loader splits at semicolons.
const VENDOR_DSP_FOLDERS: &str = match cfg!(windows) {
    true => "",
    false => "/vendor/lib/rfsa/adsp;/vendor/dsp/cdsp;/system/lib/rfsa/adsp;/usr/lib/rfsa/adsp;/dsp",
};
pub const REMEDY: &str =
    "Use the libraries that `qnn-llama build-runtime` puts beside the runtime, or name their folder.";
const NO_NPU: &str = "This device has no Snapdragon NPU that QNN can reach, and there is no CPU fallback. On a \
                      Snapdragon, check that the NPU's driver is installed, and that this program may use it.";

pub struct Library {
    pub api: &'static OrtApi,
    pub version: String,
    environment: *mut OrtEnv,
    device: *const OrtEpDevice,
}

// SAFETY: ONNX Runtime's environment and devices may be used from any thread.
unsafe impl Send for Library {}
unsafe impl Sync for Library {}

impl Library {
    /// The libraries are never unloaded, as they leave threads and exit handlers behind. After a failure, another
    /// folder can be tried.
    pub fn load(folder: &Path) -> Result<Self> {
        let [runtime, plugin] =
            ["onnxruntime", "onnxruntime_providers_qnn"].map(|name| folder.join(library_filename(name)));
        for path in [&runtime, &plugin] {
            ensure!(path.is_file(), Engine, "{} is missing. {REMEDY}", path.display());
        }
        set_variable("ORT_DISABLE_TELEMETRY", "1".as_ref());
        // SAFETY: the calls follow onnxruntime_c_api.h.
        let started = unsafe { Self::start(&runtime, &plugin) }.map_err(|cause| {
            error!(Engine, "The libraries in {} didn't load: {cause}. {REMEDY}", folder.display())
        });
        started?.ok_or_else(|| error!(Engine, "{NO_NPU}"))
    }

    /// None if there is no NPU.
    unsafe fn start(runtime: &Path, plugin: &Path) -> Result<Option<Self>> {
        let failed = |cause: libloading::Error| {
            let reason = std::error::Error::source(&cause).unwrap_or(&cause);
            error!(Engine, "{reason}")
        };
        unsafe {
            let library = mem::ManuallyDrop::new(libloading::Library::new(runtime).map_err(failed)?);
            type GetApiBase = unsafe extern "system" fn() -> *const OrtApiBase;
            let base = &*library.get::<GetApiBase>(b"OrtGetApiBase").map_err(failed)?();
            let (api, version) = ((base.GetApi)(ort_sys::ORT_API_VERSION), text((base.GetVersionString)()));
            let too_old =
                || error!(Engine, "ONNX Runtime {version} is older than 1.{}", ort_sys::ORT_API_VERSION);
            let api = api.as_ref().ok_or_else(too_old)?;
            // The plugin notes the level as it is registered, and would never pass on a line below it.
            let environment = Owned::new(api.ReleaseEnv, |out| {
                ort!(
                    api,
                    CreateEnvWithCustomLogger(
                        log::hear,
                        ptr::null_mut(),
                        VERBOSE,
                        c"qnn-llama".as_ptr(),
                        out
                    )
                )
            })?;
            let listener = Listener::new(api, environment.0);
            ort!(api, DisableTelemetryEvents(environment.0))?;
            // The app may have registered the plugin itself.
            if find_device(api, environment.0)?.is_none() {
                ort!(
                    api,
                    RegisterExecutionProviderLibrary(
                        environment.0,
                        PROVIDER.as_ptr(),
                        os_path(plugin).as_ptr()
                    )
                )?;
            }
            let Some(device) = find_device(api, environment.0)? else {
                return ort!(api, UnregisterExecutionProviderLibrary(environment.0, PROVIDER.as_ptr()))
                    .map(|()| None);
            };
            drop(listener);
            Ok(Some(Self { api, version, environment: mem::ManuallyDrop::new(environment).0, device }))
        }
    }

    pub fn listen(&self) -> Listener<'static> {
        // SAFETY: the environment is never released.
        unsafe { Listener::new(self.api, self.environment) }
    }

    /// `settings` are the session's own, and `provider` the plugin's.
    pub fn session(
        &self,
        model: &[u8],
        settings: &[(&CStr, &CStr)],
        provider: &BTreeMap<String, String>,
        verbose: bool,
    ) -> Result<Owned<OrtSession>> {
        let pairs = provider.iter().map(|(key, value)| Ok((c_string(key)?, c_string(value)?)));
        let pairs = pairs.collect::<Result<Vec<_>>>()?;
        let (keys, values): (Vec<_>, Vec<_>) =
            pairs.iter().map(|pair| (pair.0.as_ptr(), pair.1.as_ptr())).unzip();
        let &Self { api, environment, device, .. } = self;
        let level = if verbose || log::FILE.is_some() { VERBOSE } else { ERROR };
        // SAFETY: the calls follow onnxruntime_c_api.h, and every pointer outlives its call.
        unsafe {
            let options = Owned::new(api.ReleaseSessionOptions, |out| ort!(api, CreateSessionOptions(out)))?;
            ort!(api, SetIntraOpNumThreads(options.0, 1))?; // or each session starts a thread for every core
            ort!(api, SetSessionLogSeverityLevel(options.0, level as _))?;
            ort!(api, SetUserLoggingFunction(options.0, log::hear, ptr::dangling_mut()))?;
            for (key, value) in settings {
                ort!(api, AddSessionConfigEntry(options.0, key.as_ptr(), value.as_ptr()))?;
            }
            let (count, keys, values) = (keys.len(), keys.as_ptr(), values.as_ptr());
            let add_provider = api.SessionOptionsAppendExecutionProvider_V2;
            checked(api, add_provider(options.0, environment, &device, 1, keys, values, count))?;
            Owned::new(api.ReleaseSession, |out| {
                ort!(
                    api,
                    CreateSessionFromArray(environment, model.as_ptr().cast(), model.len(), options.0, out)
                )
            })
        }
    }
}

unsafe fn find_device(api: &OrtApi, environment: *mut OrtEnv) -> Result<Option<*const OrtEpDevice>> {
    // The plugin offers the emulator as a CPU device.
    let wanted = match EMULATED {
        true => OrtHardwareDeviceType::OrtHardwareDeviceType_CPU,
        false => OrtHardwareDeviceType::OrtHardwareDeviceType_NPU,
    };
    let (mut devices, mut count) = (ptr::null(), 0);
    unsafe {
        ort!(api, GetEpDevices(environment, &mut devices, &mut count))?;
        Ok((0..count).map(|index| *devices.add(index)).find(|&device| {
            CStr::from_ptr((api.EpDevice_EpName)(device)) == PROVIDER
                && (api.HardwareDevice_Type)((api.EpDevice_Device)(device)) == wanted
        }))
    }
}

/// Makes the DSP's loader look in `folder` before any other. It reads DSP_LIBRARY_PATH instead, if that is set.
pub fn put_skels_first(folder: &Path) {
    let preset = ["ADSP_LIBRARY_PATH", "DSP_LIBRARY_PATH"].map(|name| (name, env::var_os(name)));
    for (name, earlier) in preset {
        let Some(earlier) = earlier.or((name == "ADSP_LIBRARY_PATH").then(|| VENDOR_DSP_FOLDERS.into()))
        else {
            continue;
        };
        let first = earlier.as_encoded_bytes().split(|&byte| byte == b';').next();
        if first != Some(folder.as_os_str().as_encoded_bytes()) {
            set_variable(name, &[folder.as_os_str(), &earlier].join(OsStr::new(";")));
        }
    }
}

fn set_variable(name: &str, value: &OsStr) {
    if env::var_os(name).is_none_or(|earlier| earlier != value) {
        // SAFETY: the libraries offer no other way. The Kotlin library has set the same values through Android, and
        // the C header tells callers to keep other threads from the environment during a load.
        unsafe { os::set_variable(name, value) }
    }
}
