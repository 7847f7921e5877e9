//! A session of ONNX Runtime, which runs one chain of graphs.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::ptr;

use ort_sys::{ONNXTensorElementDataType as Element, OrtApi, OrtMemoryInfo, OrtSession, OrtValue};

use super::api::{Owned, c_string, checked, ort};
use super::library::Library;
use super::wrapper::{Value, Wrapper};
use crate::Result;
use crate::engines::backend::Region;
use crate::engines::wiring::Chain;
use crate::files::description::Binary;
use crate::files::encoding::DataType;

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
        Ok(Self { api: library.api, session, values, input_count })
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
        let tensors = self.values.iter().map(|value| {
            let region = &regions[value.region];
            unsafe { self.tensor(value, region, memory(region)) }
        });
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        let names: Vec<_> = self.values.iter().map(|value| value.name.as_ptr()).collect();
        let mut pointers: Vec<_> = tensors.iter().map(|tensor| tensor.0).collect();
        let (input_names, output_names) = names.split_at(self.input_count);
        let (inputs, outputs) = pointers.split_at_mut(self.input_count);
        unsafe {
            let status = (self.api.Run)(
                self.session.0,
                ptr::null(),
                input_names.as_ptr(),
                inputs.as_ptr().cast(),
                inputs.len(),
                output_names.as_ptr(),
                outputs.len(),
                outputs.as_mut_ptr(),
            );
            checked(self.api, status)
        }
    }

    unsafe fn tensor(
        &self,
        value: &Value,
        region: &Region,
        memory: *mut OrtMemoryInfo,
    ) -> Result<Owned<OrtValue>> {
        let element = match value.port.encoding.dtype {
            DataType::Uint8 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,
            DataType::Uint16 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16,
            DataType::Float16 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16,
        };
        let sizes: Vec<i64> = value.port.shape.iter().map(|&size| size.into()).collect();
        let (api, address, shape, rank) = (self.api, region.address.cast(), sizes.as_ptr(), sizes.len());
        Owned::new(api.ReleaseValue, |out| unsafe {
            ort!(api, CreateTensorWithDataAsOrtValue(memory, address, region.size, shape, rank, element, out))
        })
    }
}
