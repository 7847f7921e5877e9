//! The back end that runs context binaries on the NPU, or on x86 on Qualcomm's emulator, through ONNX Runtime.

mod library;
mod wrapper;

use std::ffi::CStr;
use std::path::PathBuf;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, PoisonError};

use library::{EMULATED, Library, c_string, ort};
use ort_sys::{
    ONNXTensorElementDataType as Element, OrtAllocator, OrtAllocatorType, OrtApi, OrtDeviceMemoryType,
    OrtMemType, OrtMemoryInfo, OrtMemoryInfoDeviceType, OrtSession, OrtValue,
};
use wrapper::{Value, Wrapper};

use crate::engines::backend::{Backend, Failure, Loader, Region, SharedMemory};
use crate::engines::wiring::Chain;
use crate::files::description::Binary;
use crate::files::encoding::DataType;
use crate::files::pack::Machine;
use crate::{Result, ensure, error};

/// The plugin pools a binary's graphs by name, for the whole process, until each is opened. So one model loads
/// at a time, and opens all the graphs of a binary before those of the next.
static LOADING: Mutex<Option<&'static Library>> = Mutex::new(None);

/// The first load of a process decides which libraries all its models use.
pub fn loader(library_folder: Option<PathBuf>) -> Loader {
    Box::new(move |binaries, chains| {
        let would_crash = EMULATED && binaries.iter().any(|binary| binary.shared_weights);
        ensure!(!would_crash, Pack, "The emulator can't load binaries that share weights between graphs.");
        let mut loaded = LOADING.lock().unwrap_or_else(PoisonError::into_inner);
        let library = match *loaded {
            Some(library) => library,
            None => *loaded.insert(Box::leak(Box::new(Library::load(library_folder.as_deref())?))),
        };
        Ok(Box::new(Npu::load(library, binaries, chains)?))
    })
}

pub fn this_machine() -> Machine {
    Machine { emulated: EMULATED, soc: Some(part_number()).filter(|name| !name.is_empty()) }
}

#[cfg(target_os = "android")]
fn part_number() -> String {
    let mut value = [0u8; libc::PROP_VALUE_MAX as usize];
    // SAFETY: the buffer has the size that Android asks for.
    let length = unsafe { libc::__system_property_get(c"ro.soc.model".as_ptr(), value.as_mut_ptr().cast()) };
    String::from_utf8_lossy(&value[..length.max(0) as usize]).into_owned()
}

/// Kernels give a part number such as QCS6490 here, or a code name, which says nothing about the NPU.
#[cfg(not(target_os = "android"))]
fn part_number() -> String {
    let name = std::fs::read_to_string("/sys/devices/soc0/machine").unwrap_or_default();
    if name.matches(char::is_numeric).count() >= 4 { name.trim().to_owned() } else { String::new() }
}

/// Something of ONNX Runtime's, released when it is dropped.
struct Owned<T>(*mut T, unsafe extern "system" fn(*mut T));

// SAFETY: ONNX Runtime's objects aren't bound to a thread, and its allocators lock for themselves.
unsafe impl<T> Send for Owned<T> {}
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    fn new(
        release: unsafe extern "system" fn(*mut T),
        create: impl FnOnce(*mut *mut T) -> Result<()>,
    ) -> Result<Self> {
        let mut pointer = ptr::null_mut();
        create(&mut pointer).map(|()| Self(pointer, release))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is the pointer's only owner.
        unsafe { (self.1)(self.0) }
    }
}

struct Session {
    chain: usize,
    session: Owned<OrtSession>,
    /// The inputs, then the outputs.
    values: Vec<Value>,
    input_count: usize,
}

struct Npu {
    api: &'static OrtApi,
    /// In the order of loading.
    sessions: Vec<Session>,
    plain_memory: Owned<OrtMemoryInfo>,
    shared: Option<Arc<Allocator>>,
}

impl Npu {
    fn load(library: &'static Library, binaries: &[Binary], chains: &[Chain]) -> Result<Self> {
        let (api, owner) = (library.api, OrtAllocatorType::OrtDeviceAllocator);
        // SAFETY: the call follows onnxruntime_c_api.h.
        let plain_memory = Owned::new(api.ReleaseMemoryInfo, |out| unsafe {
            ort!(api, CreateCpuMemoryInfo(owner, OrtMemType::OrtMemTypeDefault, out))
        })?;
        let mut npu = Self { api, sessions: Vec::new(), plain_memory, shared: None };
        for (index, binary) in binaries.iter().enumerate() {
            // Even after a failure every graph is asked for, so that none stays in the pool.
            let own = chains.iter().enumerate().filter(|(_, chain)| chain[0].binary == index);
            let calls = chains.iter().flatten().filter(|call| call.binary == index);
            let (pooled, mut failure) = (calls.count() == binary.graphs.len(), None);
            for (number, chain) in own {
                match Session::open(library, binaries, chain, number, pooled) {
                    Ok(session) => npu.sessions.push(session),
                    Err(cause) => failure = failure.or(Some(cause)),
                }
            }
            if let Some(cause) = failure {
                let remedy = "`qnn-llama doctor NUMBER` explains QNN's error numbers. An Android app must also \
                              declare libcdsprpc.so as a native library.";
                return Err(error!(Engine, "QNN couldn't load {}: {cause}. {remedy}", binary.file.display()));
            }
        }
        if !EMULATED {
            npu.shared = Allocator::new(api, &npu.sessions[0].session).ok().map(Arc::new);
        }
        Ok(npu)
    }

    unsafe fn tensor(&self, value: &Value, region: Region) -> Result<Owned<OrtValue>> {
        let (api, shared) = (self.api, self.shared.as_ref().filter(|_| region.shared));
        let memory = shared.map_or(&self.plain_memory, |shared| &shared.memory);
        let element = match value.port.encoding.dtype {
            DataType::Uint8 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,
            DataType::Uint16 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16,
            DataType::Float16 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16,
        };
        let sizes: Vec<i64> = value.port.shape.iter().map(|&size| size.into()).collect();
        let (address, shape, rank) = (region.address.cast(), sizes.as_ptr(), sizes.len());
        Owned::new(api.ReleaseValue, |out| unsafe {
            ort!(
                api,
                CreateTensorWithDataAsOrtValue(memory.0, address, region.size, shape, rank, element, out)
            )
        })
    }

    unsafe fn execute(&self, chain: usize, regions: &[Region]) -> Result<()> {
        let session = self.sessions.iter().find(|session| session.chain == chain).expect("a loaded chain");
        let tensors = session.values.iter().map(|value| unsafe { self.tensor(value, regions[value.region]) });
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        let names: Vec<_> = session.values.iter().map(|value| value.name.as_ptr()).collect();
        let mut pointers: Vec<_> = tensors.iter().map(|tensor| tensor.0).collect();
        let (input_names, output_names) = names.split_at(session.input_count);
        let (inputs, outputs) = pointers.split_at_mut(session.input_count);
        unsafe {
            let status = (self.api.Run)(
                session.session.0,
                ptr::null(),
                input_names.as_ptr(),
                inputs.as_ptr().cast(),
                inputs.len(),
                output_names.as_ptr(),
                outputs.len(),
                outputs.as_mut_ptr(),
            );
            library::checked(self.api, status)
        }
    }
}

impl Backend for Npu {
    unsafe fn run(&mut self, chain: usize, regions: &[Region]) -> std::result::Result<(), Failure> {
        let Err(cause) = (unsafe { self.execute(chain, regions) }) else { return Ok(()) };
        // The plugin reports a subsystem restart (SSR) in these words, with no status of its own.
        Err(match cause.message.contains("SSR detected") {
            true => Failure::Restarted(error!(Engine, "The NPU keeps restarting: {cause}. Try again later.")),
            false => Failure::Other(error!(Engine, "The NPU couldn't run a graph: {cause}. Try again.")),
        })
    }

    fn shared_memory(&self) -> Option<Arc<dyn SharedMemory>> {
        self.shared.clone().map(|shared| shared as _)
    }
}

impl Drop for Npu {
    /// A binary's later sessions use what its first one owns.
    fn drop(&mut self) {
        while self.sessions.pop().is_some() {}
    }
}

impl Session {
    /// Without `pooled`, the binaries are loaded for this chain alone, and their other graphs are dropped.
    fn open(
        library: &Library,
        binaries: &[Binary],
        chain: &Chain,
        number: usize,
        pooled: bool,
    ) -> Result<Self> {
        let model = Wrapper::read(binaries, chain)?;
        // The plugin finds binaries by their path from a model file, which needn't exist.
        let model_path = c_string(model.folder.join("model.onnx"))?;
        let settings: [(&CStr, &CStr); 3] = [
            (c"ep.context_file_path", &model_path),
            (c"session.disable_cpu_ep_fallback", c"1"),
            (c"ep.share_ep_contexts", if pooled { c"1" } else { c"0" }),
        ];
        let provider: [(&CStr, &CStr); 3] = [
            (c"backend_path", &library.backend_path),
            (c"htp_performance_mode", c"burst"),
            (c"enable_htp_shared_memory_allocator", if EMULATED { c"0" } else { c"1" }),
        ];
        let (keys, values) = (provider.map(|pair| pair.0.as_ptr()), provider.map(|pair| pair.1.as_ptr()));
        let &Library { api, environment, device, .. } = library;
        // SAFETY: the calls follow onnxruntime_c_api.h, and every pointer outlives its call.
        let session = unsafe {
            let options = Owned::new(api.ReleaseSessionOptions, |out| ort!(api, CreateSessionOptions(out)))?;
            ort!(api, SetIntraOpNumThreads(options.0, 1))?; // or each session starts a thread for every core
            for (key, value) in settings {
                ort!(api, AddSessionConfigEntry(options.0, key.as_ptr(), value.as_ptr()))?;
            }
            let (count, keys, values) = (keys.len(), keys.as_ptr(), values.as_ptr());
            let add_provider = api.SessionOptionsAppendExecutionProvider_V2;
            library::checked(api, add_provider(options.0, environment, &device, 1, keys, values, count))?;
            let (bytes, size) = (model.bytes.as_ptr().cast(), model.bytes.len());
            Owned::new(api.ReleaseSession, |out| {
                ort!(api, CreateSessionFromArray(environment, bytes, size, options.0, out))
            })?
        };
        let input_count = model.inputs.len();
        let values = model.inputs.into_iter().chain(model.outputs).collect();
        Ok(Self { chain: number, session, values, input_count })
    }
}

/// The plugin's allocator of memory that the NPU maps. Freeing also withdraws the NPU's handles to it.
struct Allocator {
    api: &'static OrtApi,
    allocator: Owned<OrtAllocator>,
    memory: Owned<OrtMemoryInfo>,
}

impl Allocator {
    fn new(api: &'static OrtApi, session: &Owned<OrtSession>) -> Result<Self> {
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
            Ok(Self { api, allocator, memory })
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
