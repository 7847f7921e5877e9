//! The C API. include/qnn_llama.h documents each function, and what its caller must ensure.
#![allow(clippy::missing_safety_doc)]

use std::cell::RefCell;
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::ptr;
use std::sync::{Mutex, TryLockError};

use serde::de::DeserializeOwned;
use serde_json::json;

use crate::images::Picture;
use crate::session::parse_options;
use crate::{Canceller, Model, Piece, Prompt, Result, Session, ensure, error};

/// A session that several threads can reach.
pub struct SharedSession {
    session: Mutex<Session>,
    pub canceller: Canceller,
}

impl SharedSession {
    pub fn new(session: Session) -> Self {
        Self { canceller: session.canceller(), session: Mutex::new(session) }
    }

    /// Refuses a second call at once, which from inside a callback could only wait for ever.
    pub fn with<T>(&self, call: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        match self.session.try_lock() {
            Ok(mut session) => call(&mut session),
            Err(TryLockError::Poisoned(panicked)) => {
                let mut session = panicked.into_inner();
                session.distrust_cache();
                self.session.clear_poison();
                call(&mut session)
            }
            Err(TryLockError::WouldBlock) => {
                Err(error!(Busy, "The session is in the middle of another call. Wait for it, or cancel it."))
            }
        }
    }
}

/// Turns a panic into an error.
pub fn caught<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|panic| {
        let cause =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(error!(Internal, "qnn-llama has a fault: {}. Please report it.", cause.unwrap_or("a panic")))
    })
}

#[repr(C)]
pub struct CPiece {
    text: *const c_char,
    text_size: usize,
    reasoning: *const c_char,
    reasoning_size: usize,
    logprobs: *const c_char,
}

type Callback = Option<unsafe extern "C" fn(*mut c_void, *const CPiece) -> c_int>;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{FFFD}")).expect("no zero byte")
}

fn status(call: impl FnOnce() -> Result<()>) -> c_int {
    let Err(error) = caught(call) else { return 0 };
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(&error.message))); // the thread may be ending
    error.kind as c_int
}

/// Stores what `call` makes in `out`, or null if it fails.
unsafe fn create<T>(out: *mut *mut T, call: impl FnOnce() -> Result<T>) -> c_int {
    status(|| {
        let out =
            unsafe { out.as_mut() }.ok_or_else(|| error!(Usage, "The pointer for the handle is NULL."))?;
        *out = ptr::null_mut();
        *out = Box::into_raw(Box::new(call()?));
        Ok(())
    })
}

unsafe fn destroy<T>(handle: *mut T) {
    if !handle.is_null() {
        status(|| {
            drop(unsafe { Box::from_raw(handle) });
            Ok(())
        });
    }
}

/// Stores the text that `call` gives in `out`, if that is wanted.
unsafe fn give(out: *mut *mut c_char, call: impl FnOnce() -> Result<String>) -> c_int {
    let mut given = None;
    let status = status(|| call().map(|text| given = Some(text)));
    if let Some(out) = unsafe { out.as_mut() } {
        *out = given.map_or(ptr::null_mut(), |text| c_string(&text).into_raw());
    }
    status
}

unsafe fn handle<'a, T>(pointer: *const T) -> Result<&'a T> {
    unsafe { pointer.as_ref() }
        .ok_or_else(|| error!(Usage, "The handle is NULL. Check the call that made it."))
}

unsafe fn bytes<'a>(pointer: *const c_char) -> Result<&'a CStr> {
    ensure!(!pointer.is_null(), Usage, "A string is NULL. Only options may be.");
    Ok(unsafe { CStr::from_ptr(pointer) })
}

unsafe fn text<'a>(pointer: *const c_char) -> Result<&'a str> {
    unsafe { bytes(pointer) }?
        .to_str()
        .map_err(|cause| error!(Usage, "The text isn't valid ({cause}). Give it as UTF-8."))
}

unsafe fn path<'a>(pointer: *const c_char) -> Result<&'a Path> {
    Ok(Path::new(OsStr::from_bytes(unsafe { bytes(pointer) }?.to_bytes())))
}

unsafe fn token_ids<'a>(ids: *const u32, count: usize) -> &'a [u32] {
    if ids.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(ids, count) } }
}

unsafe fn parsed<T: DeserializeOwned>(options: *const c_char) -> Result<T> {
    parse_options(if options.is_null() { "{}" } else { unsafe { text(options) }? })
}

unsafe fn generate(
    session: *const SharedSession,
    prompt: impl FnOnce() -> Result<Prompt>,
    options: *const c_char,
    callback: Callback,
    user: *mut c_void,
    reply: *mut *mut c_char,
) -> c_int {
    unsafe {
        give(reply, || {
            let (shared, prompt, options) = (handle(session)?, prompt()?, parsed(options)?);
            let mut on_piece = |piece: &Piece| {
                let (text, reasoning) = (format!("{}\0", piece.text), format!("{}\0", piece.reasoning));
                let logprobs =
                    (!piece.logprobs.is_empty()).then(|| c_string(&json!(piece.logprobs).to_string()));
                let piece = CPiece {
                    text: text.as_ptr().cast(),
                    text_size: piece.text.len(),
                    reasoning: reasoning.as_ptr().cast(),
                    reasoning_size: piece.reasoning.len(),
                    logprobs: logprobs.as_deref().map_or(ptr::null(), CStr::as_ptr),
                };
                if callback.is_some_and(|callback| callback(user, &piece) != 0) {
                    shared.canceller.cancel();
                }
            };
            Ok(json!(shared.with(|session| session.generate(prompt, &options, &mut on_piece))?).to_string())
        })
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn qnn_llama_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn qnn_llama_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_free(text: *mut c_char) {
    if !text.is_null() {
        drop(unsafe { CString::from_raw(text) });
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_model_load(
    pack: *const c_char,
    options: *const c_char,
    model: *mut *mut Model,
) -> c_int {
    unsafe { create(model, || Model::load(path(pack)?, &parsed(options)?)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_model_info(model: *const Model, info: *mut *mut c_char) -> c_int {
    unsafe { give(info, || Ok(json!(handle(model)?.info()).to_string())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_tokenize(
    model: *const Model,
    plain: *const c_char,
    ids: *mut *mut c_char,
) -> c_int {
    unsafe { give(ids, || Ok(json!(handle(model)?.tokenizer().encode(text(plain)?, false)?).to_string())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_model_close(model: *mut Model) {
    unsafe { destroy(model) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_session_open(
    model: *const Model,
    options: *const c_char,
    session: *mut *mut SharedSession,
) -> c_int {
    unsafe { create(session, || handle(model)?.session(parsed(options)?).map(SharedSession::new)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_session_state(
    session: *const SharedSession,
    state: *mut *mut c_char,
) -> c_int {
    unsafe { give(state, || handle(session)?.with(|session| Ok(session.state().to_string()))) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_session_close(session: *mut SharedSession) {
    unsafe { destroy(session) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_add_image(
    session: *const SharedSession,
    pixels: *const u8,
    width: usize,
    height: usize,
    channels: usize,
    stride: usize,
    id: *mut *mut c_char,
) -> c_int {
    unsafe {
        give(id, || {
            let row_size = width.saturating_mul(channels);
            ensure!(!pixels.is_null(), Usage, "The pixels are NULL. Check the call that decoded them.");
            ensure!(stride >= row_size, Usage, "The stride is shorter than a row. Give it in bytes.");
            let row = |y| Ok(std::slice::from_raw_parts(pixels.add(y * stride), row_size));
            handle(session)?.with(|session| session.add_image(Picture::new((width, height), channels, row)?))
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_chat(
    session: *const SharedSession,
    message: *const c_char,
    options: *const c_char,
    callback: Callback,
    user: *mut c_void,
    reply: *mut *mut c_char,
) -> c_int {
    unsafe {
        generate(session, || Ok(Prompt::Message(text(message)?.into())), options, callback, user, reply)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_chat_messages(
    session: *const SharedSession,
    messages: *const c_char,
    options: *const c_char,
    callback: Callback,
    user: *mut c_void,
    reply: *mut *mut c_char,
) -> c_int {
    unsafe { generate(session, || Prompt::parse_messages(text(messages)?), options, callback, user, reply) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_complete(
    session: *const SharedSession,
    start: *const c_char,
    options: *const c_char,
    callback: Callback,
    user: *mut c_void,
    reply: *mut *mut c_char,
) -> c_int {
    unsafe { generate(session, || Ok(Prompt::Text(text(start)?.into())), options, callback, user, reply) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_complete_ids(
    session: *const SharedSession,
    ids: *const u32,
    count: usize,
    options: *const c_char,
    callback: Callback,
    user: *mut c_void,
    reply: *mut *mut c_char,
) -> c_int {
    unsafe {
        generate(session, || Ok(Prompt::Ids(token_ids(ids, count).into())), options, callback, user, reply)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_feed(
    session: *const SharedSession,
    ids: *const u32,
    count: usize,
    logits: *mut f32,
    logit_count: usize,
) -> c_int {
    status(|| unsafe {
        handle(session)?.with(|session| {
            let size = session.model().info().vocabulary as usize;
            ensure!(!logits.is_null() && logit_count == size, Usage, "Give room for exactly {size} logits.");
            logits.copy_from_nonoverlapping(session.feed(token_ids(ids, count))?.as_ptr(), size);
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_cancel(session: *const SharedSession) {
    if let Some(shared) = unsafe { session.as_ref() } {
        shared.canceller.cancel();
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_undo(session: *const SharedSession, message: *mut *mut c_char) -> c_int {
    unsafe { give(message, || handle(session)?.with(Session::undo)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_reset(session: *const SharedSession) -> c_int {
    status(|| {
        unsafe { handle(session) }?.with(|session| {
            session.reset();
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_save(session: *const SharedSession, file: *const c_char) -> c_int {
    status(|| unsafe { handle(session)?.with(|session| session.save(path(file)?)) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_restore(session: *const SharedSession, file: *const c_char) -> c_int {
    status(|| unsafe { handle(session)?.with(|session| session.restore(path(file)?)) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_with_its_message() {
        assert_eq!(status(|| panic!("out of {}", "order")), crate::ErrorKind::Internal as c_int);
        assert!(unsafe { text(qnn_llama_last_error()) }.unwrap().contains("out of order"));
    }
}
