//! Windows. unix.rs says what each function is for.

use std::ffi::{CStr, OsStr, OsString};
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::windows::ffi::{OsStrExt, OsStringExt};
use std::os::windows::fs::FileExt;
use std::os::windows::io::AsHandle;
use std::path::{Path, PathBuf};
use std::{env, ptr};

use chrono::format::StrftimeItems;
use chrono::{DateTime, Local};
use windows_sys::Win32::Storage::FileSystem::GetShortPathNameW;
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT, GetModuleFileNameW,
    GetModuleHandleExW,
};
use windows_sys::Win32::System::Registry::{HKEY_LOCAL_MACHINE, RRF_RT_REG_SZ, RegGetValueW};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, TerminateProcess};
use windows_sys::w;

use crate::{Result, ensure};

const LONGEST_PATH: usize = 1 << 15;

fn wide(text: &OsStr) -> Vec<u16> {
    text.encode_wide().chain([0]).collect()
}

pub fn path_of(bytes: &[u8]) -> Option<PathBuf> {
    str::from_utf8(bytes).ok().map(PathBuf::from)
}

/// The plugin takes UTF-8 for the system's code page, so other letters than ASCII need short names.
pub fn plugin_folder(folder: &Path) -> Result<PathBuf> {
    if folder.as_os_str().is_ascii() {
        return Ok(folder.into());
    }
    let (long, mut short) = (wide(folder.as_os_str()), vec![0; LONGEST_PATH]);
    // SAFETY: the buffer has the size that is told.
    let length = unsafe { GetShortPathNameW(long.as_ptr(), short.as_mut_ptr(), short.len() as u32) };
    let short = OsString::from_wide(&short[..length as usize]);
    let remedy = "Check that it exists, or move them to a path of ASCII letters alone.";
    ensure!(length > 0 && short.is_ascii(), Usage, "QNN can't open files in {}. {remedy}", folder.display());
    Ok(short.into())
}

pub fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        match file.seek_read(&mut bytes[done..], offset + done as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => done += count,
        }
    }
    Ok(())
}

/// Windows locks no folders.
pub fn lock_folder(_: &Path) -> Option<File> {
    None
}

pub fn own_file() -> Option<PathBuf> {
    let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
    let (mut module, mut name) = (ptr::null_mut(), vec![0; LONGEST_PATH]);
    // SAFETY: the address lies in a loaded module, and the buffer has the size that is told.
    let length = unsafe {
        (GetModuleHandleExW(flags, own_file as *const _, &mut module) != 0)
            .then(|| GetModuleFileNameW(module, name.as_mut_ptr(), name.len() as u32))?
    };
    Some(OsString::from_wide(&name[..length as usize]).into())
}

/// Such as "Snapdragon(R) X Elite - X1E78100 - Qualcomm(R) Oryon(TM) CPU".
pub fn processor_name() -> String {
    let (key, value) = (w!(r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"), w!("ProcessorNameString"));
    let mut name = [0u16; 256];
    let (buffer, mut size) = (name.as_mut_ptr().cast(), size_of_val(&name) as u32);
    // SAFETY: the buffer has the size that is told.
    unsafe {
        RegGetValueW(HKEY_LOCAL_MACHINE, key, value, RRF_RT_REG_SZ, ptr::null_mut(), buffer, &mut size)
    };
    String::from_utf16_lossy(&name).replace('\0', "")
}

/// # Safety
/// As for `env::set_var`.
pub unsafe fn set_variable(name: &str, value: &OsStr) {
    unsafe {
        env::set_var(name, value);
        // getenv reads the C runtime's own copy, which was made as the process started.
        libc::wputenv_s(wide(name.as_ref()).as_ptr(), wide(value).as_ptr());
    }
}

pub fn take_stdout() -> io::Result<Box<dyn Write + Send>> {
    if io::stdout().is_terminal() {
        return Ok(Box::new(io::stdout())); // a console would read a file's bytes in its own code page
    }
    let results = io::stdout().as_handle().try_clone_to_owned()?;
    // SAFETY: dup2 only changes what descriptor 1 and the standard handle refer to.
    if unsafe { libc::dup2(2, 1) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(Box::new(File::from(results)))
}

/// _exit would still run each DLL's handlers.
pub fn exit_at_once(status: u8) {
    // SAFETY: they take no memory.
    unsafe { TerminateProcess(GetCurrentProcess(), status.into()) };
}

pub fn wall_clock() -> i64 {
    Local::now().naive_local().and_utc().timestamp()
}

/// The C runtime's ends the process on a format such as %-d.
pub fn strftime(date: i64, format: &CStr) -> String {
    let (date, format) = (DateTime::from_timestamp(date, 0).unwrap_or_default(), format.to_string_lossy());
    let mut text = String::new();
    let _ = date.format_with_items(StrftimeItems::new_lenient(&format)).write_to(&mut text);
    text
}

pub fn is_loaded(library: &Path) -> bool {
    libloading::os::windows::Library::open_already_loaded(library).is_ok()
}
