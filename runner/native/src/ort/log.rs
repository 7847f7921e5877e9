//! Hears why a call failed, which its status doesn't say.
//!
//! The plugin passes QNN's lines on at VERBOSE whatever they are, and lets QNN speak at the session's level. So with
//! the environment at VERBOSE and sessions at ERROR, just QNN's errors come through.

use std::ffi::{c_char, c_void};
use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use ort_sys::OrtLoggingLevel::{
    self, ORT_LOGGING_LEVEL_ERROR as ERROR, ORT_LOGGING_LEVEL_VERBOSE as VERBOSE,
};
use ort_sys::{OrtApi, OrtEnv};

use super::api::{ort, text};

/// Lines of a verbose log, after which come QNN's version, and its count of a binary's memory in MiB.
pub const VERSION_MARK: &str = "Backend build version: ";
pub const MEMORY_MARK: &str = "estimated PD size requirement is ~";
const MAX_ERRORS: usize = 8;
const MAX_LINE: usize = 400;

/// Gets every line, from sessions that are verbose for it.
pub static FILE: LazyLock<Option<File>> =
    LazyLock::new(|| File::options().create(true).append(true).open(std::env::var_os("QNN_LLAMA_LOG")?).ok());
/// False if the app made the process's one environment first. Then that has the app's logger and level.
static OWN_ENVIRONMENT: AtomicBool = AtomicBool::new(false);
/// Of all threads, as QNN logs from its own too.
static HEARD: Mutex<Heard> = Mutex::new(Heard { listeners: 0, errors: Vec::new(), marked: Vec::new() });

struct Heard {
    listeners: usize,
    errors: Vec<String>,
    marked: Vec<String>,
}

fn heard() -> MutexGuard<'static, Heard> {
    HEARD.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The environment's logger has a null `session`.
pub unsafe extern "system" fn hear(
    session: *mut c_void,
    level: OrtLoggingLevel,
    _category: *const c_char,
    _id: *const c_char,
    _place: *const c_char,
    message: *const c_char,
) {
    OWN_ENVIRONMENT.fetch_or(session.is_null(), Relaxed);
    // SAFETY: ONNX Runtime gives a string.
    let message = unsafe { text(message) };
    let line = message.trim();
    if let Some(mut file) = FILE.as_ref() {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let _ = file.write_all(format!("{now:.3} {line}\n").as_bytes());
    }
    let (heard, is_error) = (&mut *heard(), level as u32 >= ERROR as u32 || line.contains("<E>"));
    let line = String::from_iter(line.chars().take(MAX_LINE));
    if heard.listeners == 0 {
        if level as u32 >= ERROR as u32 {
            let _ = writeln!(std::io::stderr(), "{line}"); // of the app's own use of ONNX Runtime
        }
    } else if is_error && heard.errors.len() < MAX_ERRORS && !heard.errors.contains(&line) {
        heard.errors.push(line);
    } else if line.contains(VERSION_MARK) || line.contains(MEMORY_MARK) {
        heard.marked.push(line);
    }
}

/// The environment is verbose only while one of these lives, as the app's own sessions would take its level.
pub struct Listener<'a>(&'a OrtApi, *mut OrtEnv);

impl<'a> Listener<'a> {
    /// # Safety
    /// `environment` outlives it.
    pub unsafe fn new(api: &'a OrtApi, environment: *mut OrtEnv) -> Self {
        let (listener, heard) = (Self(api, environment), &mut *heard());
        heard.listeners += 1;
        listener.set_level(VERBOSE);
        listener
    }

    /// Since they were last taken.
    pub fn errors(&self) -> Vec<String> {
        std::mem::take(&mut heard().errors)
    }

    /// The lines with one of the marks, since they were last taken.
    pub fn marked(&self) -> Vec<String> {
        std::mem::take(&mut heard().marked)
    }

    fn set_level(&self, level: OrtLoggingLevel) {
        if OWN_ENVIRONMENT.load(Relaxed) {
            // SAFETY: the call follows onnxruntime_c_api.h, and logs nothing.
            let _ = unsafe { ort!(self.0, UpdateEnvWithCustomLogLevel(self.1, level)) };
        }
    }
}

impl Drop for Listener<'_> {
    fn drop(&mut self) {
        let heard = &mut *heard();
        heard.listeners -= 1;
        if heard.listeners == 0 {
            (heard.errors, heard.marked) = Default::default();
            self.set_level(ERROR);
        }
    }
}
