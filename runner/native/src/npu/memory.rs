//! The plugin's allocator of memory that the NPU maps. Freeing also withdraws the NPU's handles to it.

use std::ptr::{self, NonNull};

use ort_sys::{
    OrtAllocator, OrtAllocatorType, OrtApi, OrtDeviceMemoryType, OrtMemoryInfo, OrtMemoryInfoDeviceType,
    OrtSession,
};

use super::library::Library;
use crate::Result;
use crate::engines::backend::SharedMemory;
use crate::ort::api::{Owned, ort};

pub const OPTION: &str = "enable_htp_shared_memory_allocator";
/// An ONNX model with no nodes, for which the plugin starts no back end. qnn_llama/targets/app/plugin.py has it too.
const EMPTY_MODEL: &[u8] =
    b"\x08\n:\x19\x12\x01gZ\t\n\x01x\x12\x04\n\x02\x08\x02b\t\n\x01x\x12\x04\n\x02\x08\x02B\x04\n\x00\x10\x15";

pub struct Allocator {
    api: &'static OrtApi,
    allocator: Owned<OrtAllocator>,
    pub memory: Owned<OrtMemoryInfo>,
    /// An allocator ends with its session. Caches outlive a model's sessions when the NPU restarts.
    _session: Owned<OrtSession>,
}

impl Allocator {
    /// It fails where libcdsprpc.so is absent or lacks a function, as on some Snapdragon 8 Gen 2 phones.
    pub fn new(library: &Library, backend_path: String) -> Result<Self> {
        let provider = [("backend_path".into(), backend_path), (OPTION.into(), "1".into())];
        let (api, session) =
            (library.runtime.api, library.session(EMPTY_MODEL, &[], &provider.into(), false)?);
        // As the plugin describes it in qnn_provider_factory.cc.
        const QUALCOMM: u32 = 0x5143;
        let (name, device) = (c"QnnHtpShared".as_ptr(), OrtMemoryInfoDeviceType::OrtMemoryInfoDeviceType_CPU);
        let (kind, owner) =
            (OrtDeviceMemoryType::OrtDeviceMemoryType_HOST_ACCESSIBLE, OrtAllocatorType::OrtDeviceAllocator);
        // SAFETY: the calls follow onnxruntime_c_api.h.
        unsafe {
            let memory = Owned::new(api.ReleaseMemoryInfo, |out| {
                ort!(api, CreateMemoryInfo_V2(name, device, QUALCOMM, 0, kind, 0, owner, out))
            })?;
            let allocator =
                Owned::new(api.ReleaseAllocator, |out| ort!(api, CreateAllocator(session.0, memory.0, out)))?;
            Ok(Self { api, allocator, memory, _session: session })
        }
    }
}

impl SharedMemory for Allocator {
    fn allocate(&self, size: usize) -> Option<NonNull<u8>> {
        let mut address = ptr::null_mut();
        // SAFETY: the call follows onnxruntime_c_api.h.
        unsafe { ort!(self.api, AllocatorAlloc(self.allocator.0, size, &mut address)) }.ok()?;
        NonNull::new(address.cast())
    }

    unsafe fn free(&self, address: NonNull<u8>) {
        let _ = unsafe { ort!(self.api, AllocatorFree(self.allocator.0, address.as_ptr().cast())) };
    }
}
