//! ONNX Runtime's QNN plugin, registered once for the process.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr};
use std::path::Path;
use std::{env, ptr};

use libloading::library_filename;
use ort_sys::{OrtApi, OrtEnv, OrtEpDevice, OrtHardwareDeviceType, OrtSession};

use super::machine::EMULATED;
use crate::ort::api::{Owned, c_string, checked, ort, os_path};
use crate::ort::{OnnxRuntime, REMEDY, log, not_loaded, set_variable};
use crate::{Result, ensure, error};

const PROVIDER: &CStr = c"QNNExecutionProvider";
/// Where vendors keep the DSP's system libraries, which QNN's own need. The DSP's loader splits at semicolons.
const VENDOR_DSP_FOLDERS: &str = match cfg!(windows) {
    true => "",
    false => "/vendor/lib/rfsa/adsp;/vendor/dsp/cdsp;/system/lib/rfsa/adsp;/usr/lib/rfsa/adsp;/dsp",
};
const NO_NPU: &str = "This device has no Snapdragon NPU that QNN can reach. On a Snapdragon, check that the NPU's \
                      driver is installed, and that this program may use it. Or load a pack for cpu, with that as soc.";

pub struct Library {
    pub runtime: &'static OnnxRuntime,
    device: *const OrtEpDevice,
}

// SAFETY: ONNX Runtime's devices may be used from any thread.
unsafe impl Send for Library {}
unsafe impl Sync for Library {}

impl Library {
    /// After a failure, another folder can be tried.
    pub fn load(folder: &Path) -> Result<Self> {
        let plugin = folder.join(library_filename("onnxruntime_providers_qnn"));
        let (runtime, device) = OnnxRuntime::load(folder, |runtime| {
            ensure!(plugin.is_file(), Engine, "{} is missing. {REMEDY}", plugin.display());
            // SAFETY: the calls follow onnxruntime_c_api.h.
            let device = unsafe { register(runtime, &plugin) }.map_err(|cause| not_loaded(folder, cause))?;
            device.ok_or_else(|| error!(Unsupported, "{NO_NPU}"))
        })?;
        Ok(Self { runtime, device })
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
        let (api, environment, device) = (self.runtime.api, self.runtime.environment.0, self.device);
        // With more threads, each session would start a pool that has nothing to do.
        let options = self.runtime.session_options(1, settings, verbose || log::FILE.is_some())?;
        // SAFETY: the calls follow onnxruntime_c_api.h, and every pointer outlives its call.
        unsafe {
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

/// None if there is no NPU.
unsafe fn register(runtime: &OnnxRuntime, plugin: &Path) -> Result<Option<*const OrtEpDevice>> {
    // The plugin notes the log's level as it is registered, and would never pass on a line below it.
    let (api, environment, _listener) = (runtime.api, runtime.environment.0, runtime.listen());
    unsafe {
        // The app may have registered the plugin itself.
        if find_device(api, environment)?.is_none() {
            ort!(
                api,
                RegisterExecutionProviderLibrary(environment, PROVIDER.as_ptr(), os_path(plugin).as_ptr())
            )?;
        }
        let device = find_device(api, environment)?;
        if device.is_none() {
            ort!(api, UnregisterExecutionProviderLibrary(environment, PROVIDER.as_ptr()))?;
        }
        Ok(device)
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
