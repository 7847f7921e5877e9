//! Calls into ONNX Runtime's C API.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::path::Path;
use std::ptr;

use ort_sys::{OrtApi, OrtStatusPtr, os_char};

use crate::{Result, error};

/// Calls a function of the API, and turns its status into a Result.
macro_rules! ort {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        $crate::npu::api::checked($api, ($api.$function)($($argument),*))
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
