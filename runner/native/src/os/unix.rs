//! Linux and Android.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::{env, mem, ptr};

use crate::Result;

pub fn path_of(bytes: &[u8]) -> Option<PathBuf> {
    Some(OsStr::from_bytes(bytes).into())
}

/// A name for the folder that the QNN plugin can open.
pub fn plugin_folder(folder: &Path) -> Result<PathBuf> {
    Ok(folder.into())
}

/// Threads may read one file at once.
pub fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    file.read_exact_at(bytes, offset)
}

/// Until the result is dropped. None if another holds the lock.
pub fn lock_folder(path: &Path) -> Option<File> {
    // SAFETY: the descriptor is open. File::try_lock would always fail on Android.
    let lock = |file: &File| unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) == 0 };
    File::open(path).ok().filter(lock)
}

/// The library or program that this code is in.
pub fn own_file() -> Option<PathBuf> {
    // SAFETY: dladdr fills `info`, with a name that lives as long as this code is loaded.
    unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        let found = libc::dladdr(own_file as *const _, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| path_of(CStr::from_ptr(info.dli_fname).to_bytes()))?
    }
}

pub fn is_loaded(library: &Path) -> bool {
    // SAFETY: with this flag nothing is loaded, so no code runs.
    unsafe { libloading::os::unix::Library::open(Some(library), libc::RTLD_NOLOAD | libc::RTLD_LAZY) }.is_ok()
}

/// Kernels give a part number such as QCS6490, or a code name.
pub fn processor_name() -> String {
    std::fs::read_to_string("/sys/devices/soc0/machine").unwrap_or_default()
}

/// # Safety
/// As for `env::set_var`.
pub unsafe fn set_variable(name: &str, value: &OsStr) {
    unsafe { env::set_var(name, value) }
}

/// Standard output for results alone. Qualcomm's libraries print to it, so from here on they get stderr.
pub fn take_stdout() -> io::Result<Box<dyn Write + Send>> {
    let results = io::stdout().as_fd().try_clone_to_owned()?;
    // SAFETY: dup2 only changes what descriptor 1 refers to.
    if unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(Box::new(File::from(results)))
}

/// It runs no exit handlers, which would tear QNN down under a thread that is using it.
pub fn exit_at_once(status: u8) {
    // SAFETY: it takes no memory.
    unsafe { libc::_exit(status.into()) }
}

/// Seconds from 1970 to what the clock on the wall shows. It has no zone, so travel changes no stored date.
pub fn wall_clock() -> i64 {
    // SAFETY: each call gets memory of the type that it takes.
    unsafe {
        let (now, mut local) = (libc::time(ptr::null_mut()), mem::zeroed());
        libc::localtime_r(&now, &mut local);
        now + local.tm_gmtoff
    }
}

/// Of a `wall_clock`.
pub fn strftime(date: i64, format: &CStr) -> String {
    let mut text = [0u8; 1024];
    // SAFETY: each call gets memory of the size that it is told.
    let length = unsafe {
        let mut now = mem::zeroed();
        libc::gmtime_r(&date, &mut now);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &now)
    };
    String::from_utf8_lossy(&text[..length]).into_owned()
}
