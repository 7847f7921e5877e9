//! What this code runs on, and where it lies.

use std::env;
use std::path::{Path, PathBuf};

use crate::files::chips::Machine;
use crate::os;

/// No Snapdragon is an x86, and one that runs an x64 program for Windows gives it the x64 libraries' emulator.
pub const EMULATED: bool = cfg!(target_arch = "x86_64");

pub fn this_machine() -> Machine {
    Machine {
        emulated: EMULATED,
        soc: Some(part_number()).filter(|name| !name.is_empty()),
        forbids_cpu: false,
    }
}

#[cfg(target_os = "android")]
fn property(name: &std::ffi::CStr) -> String {
    let mut value = [0u8; libc::PROP_VALUE_MAX as usize];
    // SAFETY: the buffer has the size that Android asks for.
    let length = unsafe { libc::__system_property_get(name.as_ptr(), value.as_mut_ptr().cast()) };
    String::from_utf8_lossy(&value[..length.max(0) as usize]).into_owned()
}

#[cfg(target_os = "android")]
fn part_number() -> String {
    property(c"ro.soc.model")
}

/// A code name says nothing about the NPU, so only a word such as QCS6490 or X1E80100 counts. An x86's
/// number is no part's.
#[cfg(not(target_os = "android"))]
fn part_number() -> String {
    let is_part = |word: &&str| !EMULATED && word.matches(char::is_numeric).count() >= 4;
    os::processor_name().split_whitespace().find(is_part).unwrap_or_default().into()
}

/// For a bug report.
pub fn system_name() -> String {
    #[cfg(target_os = "android")]
    let system = {
        let [release, maker, model] =
            [c"ro.build.version.release", c"ro.product.manufacturer", c"ro.product.model"].map(property);
        format!("Android {release} on {maker} {model}")
    };
    #[cfg(not(target_os = "android"))]
    let system = env::consts::OS;
    format!("{system}, {}", env::consts::ARCH)
}

/// The folder of the library or program that this code is in, or for a program in bin/, the lib/ beside it.
pub fn own_library_folder() -> PathBuf {
    let library = os::own_file().filter(|path| path.extension() == Some(env::consts::DLL_EXTENSION.as_ref()));
    let file = library.or_else(|| env::current_exe().ok()).unwrap_or_default();
    let folder = file.parent().unwrap_or(Path::new(""));
    if folder.ends_with("bin") { folder.with_file_name("lib") } else { folder.to_owned() }
}
