//! A session of ONNX Runtime, which runs one chain of graphs.

use std::collections::BTreeMap;
use std::ffi::CStr;

use ort_sys::{OrtApi, OrtMemoryInfo, OrtSession};

use super::library::Library;
use super::wrapper::{Value, Wrapper};
use crate::Result;
use crate::engines::backend::Region;
use crate::engines::wiring::Chain;
use crate::files::description::Binary;
use crate::ort::api::{Argument, Owned, c_string, ort, run};

/// Each with the number of its chain, in the order of loading.
pub struct Sessions(pub Vec<(usize, Session)>);

impl Drop for Sessions {
    /// A binary's later sessions use what its first one owns.
    fn drop(&mut self) {
        while self.0.pop().is_some() {}
    }
}

pub struct Session {
    api: &'static OrtApi,
    session: Owned<OrtSession>,
    /// The inputs, then the outputs.
    values: Vec<Value>,
    input_count: usize,
}

impl Session {
    /// Without `pooled`, the binaries are loaded for this chain alone, and their other graphs are dropped.
    pub fn open(
        library: &Library,
        binaries: &[Binary],
        chain: &Chain,
        pooled: bool,
        provider: &BTreeMap<String, String>,
        verbose: bool,
    ) -> Result<Self> {
        let model = Wrapper::read(binaries, chain)?;
        // The plugin finds binaries by their path from a model file, which needn't exist.
        let model_path = c_string(model.folder.join("model.onnx"))?;
        let settings: [(&CStr, &CStr); 3] = [
            (c"ep.context_file_path", &model_path),
            (c"session.disable_cpu_ep_fallback", c"1"),
            (c"ep.share_ep_contexts", if pooled { c"1" } else { c"0" }),
        ];
        let (session, input_count) =
            (library.session(&model.bytes, &settings, provider, verbose)?, model.inputs.len());
        let values = model.inputs.into_iter().chain(model.outputs).collect();
        Ok(Self { api: library.runtime.api, session, values, input_count })
    }

    /// Only a session that has loaded a binary holds a vote. The others ignore this, and a failure costs only speed.
    pub fn vote(&self, mode: &CStr) {
        let key = c"ep.dynamic.qnn_htp_performance_mode";
        // SAFETY: the call follows onnxruntime_c_api.h.
        let _ =
            unsafe { ort!(self.api, SetEpDynamicOptions(self.session.0, &key.as_ptr(), &mode.as_ptr(), 1)) };
    }

    /// `memory` says what kind each region is to be taken for.
    ///
    /// # Safety
    /// As for `Backend::run`.
    pub unsafe fn run(
        &self,
        regions: &[Region],
        memory: impl Fn(&Region) -> *mut OrtMemoryInfo,
    ) -> Result<()> {
        let arguments = self.values.iter().map(|Value { name, region, port }| Argument {
            name,
            dtype: port.encoding.dtype,
            shape: port.shape.iter().map(|&size| size.into()).collect(),
            region: regions[*region],
            memory: memory(&regions[*region]),
        });
        unsafe { run(self.api, &self.session, arguments, self.input_count) }
    }
}
