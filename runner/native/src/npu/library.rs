//! ONNX Runtime and its QNN plugin, loaded once for the process, with telemetry off.

use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, ptr};

use ort_sys::{
    OrtApi, OrtApiBase, OrtEnv, OrtEpDevice, OrtHardwareDeviceType, OrtLoggingLevel, OrtStatusPtr,
};

use crate::{Result, ensure, error};

/// No Snapdragon is an x86.
pub const EMULATED: bool = cfg!(target_arch = "x86_64");
const RUNTIME: &str = "libonnxruntime.so";
const PLUGIN: &str = "libonnxruntime_providers_qnn.so";
const BACKEND: &str = "libQnnHtp.so";
const PROVIDER: &CStr = c"QNNExecutionProvider";
/// Where vendors keep the DSP's system libraries, which QNN's own need. The DSP's loader splits at semicolons.
const VENDOR_DSP_FOLDERS: &str =
    ";/vendor/lib/rfsa/adsp;/vendor/dsp/cdsp;/system/lib/rfsa/adsp;/usr/lib/rfsa/adsp;/dsp";
const REMEDY: &str =
    "Use the libraries that `qnn-llama build-runtime` puts beside the runtime, or name their folder.";

pub struct Library {
    pub api: &'static OrtApi,
    pub environment: *mut OrtEnv,
    pub device: *const OrtEpDevice,
    pub backend_path: CString,
}

// SAFETY: ONNX Runtime's environment and devices may be used from any thread.
unsafe impl Send for Library {}
unsafe impl Sync for Library {}

/// Calls a function of the API, and turns its status into a Result.
macro_rules! ort {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        $crate::npu::library::checked($api, ($api.$function)($($argument),*))
    };
}
pub(super) use ort;

/// # Safety
/// `status` came from `api`.
pub unsafe fn checked(api: &OrtApi, status: OrtStatusPtr) -> Result<()> {
    if status.0.is_null() {
        return Ok(());
    }
    unsafe {
        let message = CStr::from_ptr((api.GetErrorMessage)(status.0)).to_string_lossy().into_owned();
        (api.ReleaseStatus)(status.0);
        Err(error!(Engine, "{}", message.trim_end_matches(['.', ' ', '\n'])))
    }
}

pub fn c_string(text: impl AsRef<OsStr>) -> Result<CString> {
    CString::new(text.as_ref().as_bytes()).map_err(|_| error!(Pack, "a name holds a zero byte"))
}

impl Library {
    /// The libraries are never unloaded, as they leave threads and exit handlers behind.
    pub fn load(folder: Option<&Path>) -> Result<Self> {
        let folder = folder.map_or_else(own_library_folder, Path::to_owned);
        let folder = std::path::absolute(&folder).unwrap_or(folder);
        for path in [RUNTIME, PLUGIN, BACKEND].map(|name| folder.join(name)) {
            ensure!(path.is_file(), Engine, "{} is missing. {REMEDY}", path.display());
        }
        // SAFETY: both libraries read these only as they load, and offer no other way to set them. The C header
        // tells callers not to read the environment from other threads during the first load.
        unsafe {
            env::set_var("ORT_DISABLE_TELEMETRY", "1");
            if cfg!(target_arch = "aarch64") && env::var_os("ADSP_LIBRARY_PATH").is_none() {
                let folders = [folder.as_os_str(), VENDOR_DSP_FOLDERS.as_ref()].join(OsStr::new(""));
                env::set_var("ADSP_LIBRARY_PATH", folders);
            }
        }
        // SAFETY: the calls follow onnxruntime_c_api.h.
        unsafe { Self::start(&folder) }.map_err(|cause| {
            error!(Engine, "The libraries in {} didn't load: {cause}. {REMEDY}", folder.display())
        })
    }

    unsafe fn start(folder: &Path) -> Result<Self> {
        let failed = |cause: libloading::Error| {
            let reason = std::error::Error::source(&cause).unwrap_or(&cause);
            error!(Engine, "{reason}")
        };
        unsafe {
            let library =
                std::mem::ManuallyDrop::new(libloading::Library::new(folder.join(RUNTIME)).map_err(failed)?);
            type GetApiBase = unsafe extern "system" fn() -> *const OrtApiBase;
            let base = library.get::<GetApiBase>(b"OrtGetApiBase").map_err(failed)?;
            let api = ((*base()).GetApi)(ort_sys::ORT_API_VERSION).as_ref();
            let api = api
                .ok_or_else(|| error!(Engine, "ONNX Runtime is older than 1.{}", ort_sys::ORT_API_VERSION))?;
            let mut environment = ptr::null_mut();
            let level = OrtLoggingLevel::ORT_LOGGING_LEVEL_ERROR;
            ort!(api, CreateEnv(level, c"qnn-llama".as_ptr(), &mut environment))?;
            ort!(api, DisableTelemetryEvents(environment))?;
            let plugin = c_string(folder.join(PLUGIN))?;
            ort!(api, RegisterExecutionProviderLibrary(environment, PROVIDER.as_ptr(), plugin.as_ptr()))?;

            let (mut devices, mut count) = (ptr::null(), 0);
            ort!(api, GetEpDevices(environment, &mut devices, &mut count))?;
            // The plugin offers the emulator as a CPU device.
            let wanted = match EMULATED {
                true => OrtHardwareDeviceType::OrtHardwareDeviceType_CPU,
                false => OrtHardwareDeviceType::OrtHardwareDeviceType_NPU,
            };
            let device = (0..count).map(|index| *devices.add(index)).find(|&device| {
                CStr::from_ptr((api.EpDevice_EpName)(device)) == PROVIDER
                    && (api.HardwareDevice_Type)((api.EpDevice_Device)(device)) == wanted
            });
            let device = device.ok_or_else(|| error!(Engine, "QNN finds no Snapdragon NPU here"))?;
            Ok(Self { api, environment, device, backend_path: c_string(folder.join(BACKEND))? })
        }
    }
}

/// The folder of the library or program that this code is in, or for a program in bin/, the lib/ beside it.
fn own_library_folder() -> PathBuf {
    // SAFETY: dladdr fills `info`, with a name that lives as long as this code is loaded.
    let library = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(own_library_folder as *const _, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| PathBuf::from(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes())))
    };
    let library = library.filter(|path| path.extension() == Some("so".as_ref()));
    let file = library.or_else(|| env::current_exe().ok()).unwrap_or_default();
    let folder = file.parent().unwrap_or(Path::new(""));
    if folder.ends_with("bin") { folder.with_file_name("lib") } else { folder.to_owned() }
}
