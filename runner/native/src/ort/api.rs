//! Calls into ONNX Runtime's C API.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::path::Path;
use std::ptr;

use ort_sys::{
    ONNXTensorElementDataType as Element, OrtApi, OrtMemoryInfo, OrtSession, OrtStatusPtr, os_char,
};

use crate::engines::backend::Region;
use crate::files::encoding::DataType;
use crate::{Result, error};

/// Calls a function of the API, and turns its status into a Result.
macro_rules! ort {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        $crate::ort::api::checked($api, ($api.$function)($($argument),*))
    };
}
pub(crate) use ort;

/// # Safety
/// `status` came from `api`.
pub unsafe fn checked(api: &OrtApi, status: OrtStatusPtr) -> Result<()> {
    if status.0.is_null() {
        return Ok(());
    }
    unsafe {
        let message = text((api.GetErrorMessage)(status.0));
        (api.ReleaseStatus)(status.0);
        Err(error!(Engine, "{}", message.trim_end_matches(['.', ' ', '\n'])))
    }
}

/// # Safety
/// It ends with a zero byte.
pub unsafe fn text(pointer: *const c_char) -> String {
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

pub fn c_string(text: impl AsRef<OsStr>) -> Result<CString> {
    CString::new(text.as_ref().as_encoded_bytes()).map_err(|_| error!(Usage, "a name holds a zero byte"))
}

/// As the API takes a path: 16-bit on Windows.
pub fn os_path(path: &Path) -> Vec<os_char> {
    #[cfg(windows)]
    let units = std::os::windows::ffi::OsStrExt::encode_wide(path.as_os_str());
    #[cfg(not(windows))]
    let units = path.as_os_str().as_encoded_bytes().iter().map(|&byte| byte as os_char);
    units.chain([0]).collect()
}

/// An input or output of a session, in the caller's memory.
pub struct Argument<'a> {
    pub name: &'a CStr,
    pub dtype: DataType,
    pub shape: Vec<i64>,
    pub region: Region,
    /// What kind the region is to be taken for.
    pub memory: *mut OrtMemoryInfo,
}

/// The first `input_count` arguments are inputs.
///
/// # Safety
/// Every region is live.
pub unsafe fn run<'a>(
    api: &OrtApi,
    session: &Owned<OrtSession>,
    arguments: impl Iterator<Item = Argument<'a>>,
    input_count: usize,
) -> Result<()> {
    let (mut names, mut tensors) = (Vec::new(), Vec::new());
    for Argument { name, dtype, shape, region: Region { address, size, .. }, memory } in arguments {
        let element = match dtype {
            DataType::Uint8 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,
            DataType::Uint16 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16,
            DataType::Float16 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16,
            DataType::Float32 => Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
        };
        let (address, sizes, rank) = (address.cast(), shape.as_ptr(), shape.len());
        names.push(name.as_ptr());
        tensors.push(Owned::new(api.ReleaseValue, |out| unsafe {
            ort!(api, CreateTensorWithDataAsOrtValue(memory, address, size, sizes, rank, element, out))
        })?);
    }
    let mut pointers: Vec<_> = tensors.iter().map(|tensor| tensor.0).collect();
    let (input_names, output_names) = names.split_at(input_count);
    let (inputs, outputs) = pointers.split_at_mut(input_count);
    unsafe {
        let status = (api.Run)(
            session.0,
            ptr::null(),
            input_names.as_ptr(),
            inputs.as_ptr().cast(),
            inputs.len(),
            output_names.as_ptr(),
            outputs.len(),
            outputs.as_mut_ptr(),
        );
        checked(api, status)
    }
}

/// Something of ONNX Runtime's, released when it is dropped.
pub struct Owned<T>(pub *mut T, unsafe extern "system" fn(*mut T));

// SAFETY: ONNX Runtime's objects aren't bound to a thread, and its allocators lock for themselves.
unsafe impl<T> Send for Owned<T> {}
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    pub fn new(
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
