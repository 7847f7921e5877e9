//! The C API. include/qnn_llama.h documents each function, and what its caller must ensure.
#![allow(clippy::missing_safety_doc)]

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::{ptr, slice};

use serde_json::{Value, json};

use super::frames::error_json;
use super::handles::Handle;
use super::requests::{Event, OptionsJson, RUNTIME, Request, caught};
use crate::files::tensors::floats;
use crate::session::Progress;
use crate::{Canceller, Prompt, Result, ensure, error, os};

#[derive(Clone, Copy)]
pub struct CModel {
    handle: Handle,
    vocabulary: u64,
}

pub struct CSession {
    handle: Handle,
    model: CModel,
    canceller: Canceller,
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
type OnProgress = Option<unsafe extern "C" fn(*mut c_void, *const c_char, u64, u64) -> c_int>;
type Writer = Option<unsafe extern "C" fn(*mut c_void, *const u8, usize) -> c_int>;
type Reader = Option<unsafe extern "C" fn(*mut c_void, *mut u8, usize) -> isize>;

thread_local! {
    /// Its message, and its JSON.
    static LAST_ERROR: RefCell<(CString, CString)> = RefCell::default();
}

/// For a request that has no events.
fn ask(request: Request) -> Result<Value> {
    RUNTIME.answer(request, &|_| Ok(Vec::new()))
}

fn number(field: &Value) -> u64 {
    field.as_u64().expect("a number in the answer")
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{FFFD}")).expect("no zero byte")
}

fn status(call: impl FnOnce() -> Result<()>) -> c_int {
    let Err(error) = caught(call) else { return 0 };
    let described = (c_string(&error.message), c_string(&error_json(&error)["error"].to_string()));
    let _ = LAST_ERROR.try_with(|last| last.replace(described)); // the thread may be ending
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

unsafe fn destroy<T>(pointer: *mut T, request: fn(&T) -> Request) {
    if !pointer.is_null() {
        status(|| ask(request(&*unsafe { Box::from_raw(pointer) })).map(drop));
    }
}

/// Stores what `call` gives in `out`, if that is wanted: a string as it is, and anything else as JSON.
unsafe fn give(out: *mut *mut c_char, call: impl FnOnce() -> Result<Value>) -> c_int {
    let mut given = None;
    let status = status(|| call().map(|value| given = Some(value)));
    if let Some(out) = unsafe { out.as_mut() } {
        let text = given.map(|value| value.as_str().map_or_else(|| value.to_string(), String::from));
        *out = text.map_or(ptr::null_mut(), |text| c_string(&text).into_raw());
    }
    status
}

unsafe fn opened<'a, T>(pointer: *const T) -> Result<&'a T> {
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

unsafe fn path(pointer: *const c_char) -> Result<PathBuf> {
    os::path_of(unsafe { bytes(pointer) }?.to_bytes())
        .ok_or_else(|| error!(Usage, "The path isn't valid text. Give it as UTF-8."))
}

unsafe fn token_ids(ids: *const u32, count: usize) -> Vec<u32> {
    if ids.is_null() { Vec::new() } else { unsafe { slice::from_raw_parts(ids, count) }.into() }
}

unsafe fn options_json(options: *const c_char) -> Result<OptionsJson> {
    Ok(OptionsJson(if options.is_null() { "{}" } else { unsafe { text(options) }? }.into()))
}

unsafe fn generate(
    session: *const CSession,
    prompt: impl FnOnce() -> Result<Prompt>,
    options: *const c_char,
    callback: Callback,
    user: *mut c_void,
    reply: *mut *mut c_char,
) -> c_int {
    let listener = |event: Event| {
        let (Event::Piece(piece), Some(callback)) = (event, callback) else { return Ok(Vec::new()) };
        let (text, reasoning) = (format!("{}\0", piece.text), format!("{}\0", piece.reasoning));
        let logprobs = (!piece.logprobs.is_empty()).then(|| c_string(&json!(piece.logprobs).to_string()));
        let piece = CPiece {
            text: text.as_ptr().cast(),
            text_size: piece.text.len(),
            reasoning: reasoning.as_ptr().cast(),
            reasoning_size: piece.reasoning.len(),
            logprobs: logprobs.as_deref().map_or(ptr::null(), CStr::as_ptr),
        };
        ensure!(unsafe { callback(user, &piece) } == 0, Usage, "The callback cancelled the reply.");
        Ok(Vec::new())
    };
    unsafe {
        give(reply, || {
            let (session, prompt, options) = (opened(session)?.handle, prompt()?, options_json(options)?);
            RUNTIME.answer(Request::Generate { session, prompt, options }, &listener)
        })
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn qnn_llama_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().0.as_ptr()).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn qnn_llama_last_error_json() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().1.as_ptr()).unwrap_or(c"".as_ptr())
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
pub unsafe extern "C" fn qnn_llama_check_device(
    socs: *const c_char,
    options: *const c_char,
    soc: *mut *mut c_char,
) -> c_int {
    unsafe {
        give(soc, || {
            let socs = text(socs)?.split(',').map(|name| name.trim().into()).collect();
            Ok(ask(Request::CheckDevice { socs, options: options_json(options)? })?["soc"].take())
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_find_pack(
    pack: *const c_char,
    options: *const c_char,
    found: *mut *mut c_char,
) -> c_int {
    unsafe {
        give(found, || ask(Request::FindPack { folders: vec![path(pack)?], options: options_json(options)? }))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_self_test(
    pack: *const c_char,
    options: *const c_char,
    page: *mut *mut c_char,
) -> c_int {
    let mut passed = false;
    let given = unsafe {
        give(page, || {
            let answer =
                ask(Request::SelfTest { folders: vec![path(pack)?], options: options_json(options)? })?;
            passed = answer["passed"] == true;
            Ok(answer["page"].clone())
        })
    };
    if passed || given != 0 {
        given
    } else {
        status(|| Err(error!(Engine, "The self-test failed. Its page says why.")))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_model_load(
    pack: *const c_char,
    options: *const c_char,
    model: *mut *mut CModel,
) -> c_int {
    unsafe { qnn_llama_model_load_with_progress(pack, options, None, ptr::null_mut(), model) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_model_load_with_progress(
    pack: *const c_char,
    options: *const c_char,
    callback: OnProgress,
    user: *mut c_void,
    model: *mut *mut CModel,
) -> c_int {
    let listener = |event: Event| {
        if let (Event::Progress(Progress { stage, done, total }), Some(callback)) = (event, callback) {
            let goes_on = unsafe { callback(user, c_string(stage).as_ptr(), done, total) } == 0;
            ensure!(goes_on, Usage, "The callback cancelled the load.");
        }
        Ok(Vec::new())
    };
    unsafe {
        create(model, || {
            let request =
                Request::Load { folders: vec![path(pack)?], options: options_json(options)?, progress: true };
            let loaded = RUNTIME.answer(request, &listener)?;
            let (handle, vocabulary) = (number(&loaded["handle"]), number(&loaded["info"]["vocabulary"]));
            Ok(CModel { handle, vocabulary })
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_model_info(model: *const CModel, info: *mut *mut c_char) -> c_int {
    unsafe { give(info, || ask(Request::Info(opened(model)?.handle))) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_tokenize(
    model: *const CModel,
    plain: *const c_char,
    ids: *mut *mut c_char,
) -> c_int {
    let request =
        || unsafe { Ok(Request::Tokenize { model: opened(model)?.handle, text: text(plain)?.into() }) };
    unsafe { give(ids, || Ok(ask(request()?)?["tokens"].take())) }
}

/// `values` has room for `room` floats.
unsafe fn encode(
    model: *const CModel,
    query: Option<&str>,
    (texts, count): (*const *const c_char, usize),
    options: *const c_char,
    (values, room): (*mut f32, usize),
) -> Result<Value> {
    ensure!(count == 0 || !(texts.is_null() || values.is_null()), Usage, "An array is NULL.");
    let model = unsafe { opened(model) }?.handle;
    let texts =
        (0..count).map(|at| Ok(unsafe { text(*texts.add(at)) }?.to_owned())).collect::<Result<_>>()?;
    if let (None, Some(dimensions)) = (query, ask(Request::Info(model))?["dimensions"].as_u64()) {
        let needed = count.saturating_mul(dimensions as usize);
        ensure!(room == needed, Usage, "The array has {room} floats, and these embeddings have {needed}.");
    }
    let request = Request::Encode {
        model,
        texts,
        query: query.map(Into::into),
        options: unsafe { options_json(options) }?,
    };
    let output = RefCell::new(Vec::new());
    let answer = RUNTIME.answer(request, &|event| {
        if let Event::Output(bytes) = event {
            output.borrow_mut().extend(floats(bytes));
        }
        Ok(Vec::new())
    })?;
    (0..room).zip(output.take()).for_each(|(at, value)| unsafe { values.add(at).write(value) });
    Ok(answer)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_embed(
    model: *const CModel,
    texts: *const *const c_char,
    count: usize,
    options: *const c_char,
    vectors: *mut f32,
    value_count: usize,
    counts: *mut *mut c_char,
) -> c_int {
    unsafe { give(counts, || encode(model, None, (texts, count), options, (vectors, value_count))) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_rerank(
    model: *const CModel,
    query: *const c_char,
    documents: *const *const c_char,
    count: usize,
    options: *const c_char,
    scores: *mut f32,
    counts: *mut *mut c_char,
) -> c_int {
    unsafe {
        give(counts, || encode(model, Some(text(query)?), (documents, count), options, (scores, count)))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_trim(model: *const CModel, weights: c_int) -> c_int {
    status(|| unsafe { ask(Request::Trim { model: opened(model)?.handle, weights: weights != 0 }).map(drop) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_model_close(model: *mut CModel) {
    unsafe { destroy(model, |model| Request::Release(model.handle)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_session_open(
    model: *const CModel,
    options: *const c_char,
    session: *mut *mut CSession,
) -> c_int {
    unsafe {
        create(session, || {
            let (model, options) = (*opened(model)?, options_json(options)?);
            let handle = number(&ask(Request::OpenSession { model: model.handle, options })?["handle"]);
            Ok(CSession { handle, model, canceller: RUNTIME.canceller(handle)? })
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_session_state(session: *const CSession, state: *mut *mut c_char) -> c_int {
    unsafe { give(state, || ask(Request::State(opened(session)?.handle))) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_session_close(session: *mut CSession) {
    unsafe { destroy(session, |session| Request::Close(session.handle)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_add_image(
    session: *const CSession,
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
            let request = Request::AddImage { session: opened(session)?.handle, width, height, channels };
            let listener = |event: Event| match event {
                Event::Row { row, size } => Ok(slice::from_raw_parts(pixels.add(row * stride), size).into()),
                _ => Ok(Vec::new()),
            };
            Ok(RUNTIME.answer(request, &listener)?["id"].take())
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_chat(
    session: *const CSession,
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
    session: *const CSession,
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
    session: *const CSession,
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
    session: *const CSession,
    ids: *const u32,
    count: usize,
    options: *const c_char,
    callback: Callback,
    user: *mut c_void,
    reply: *mut *mut c_char,
) -> c_int {
    unsafe { generate(session, || Ok(Prompt::Ids(token_ids(ids, count))), options, callback, user, reply) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_count_tokens(
    session: *const CSession,
    messages: *const c_char,
    options: *const c_char,
    count: *mut usize,
) -> c_int {
    status(|| unsafe {
        let (session, prompt) = (opened(session)?.handle, Prompt::parse_messages(text(messages)?)?);
        let count = count.as_mut().ok_or_else(|| error!(Usage, "The pointer for the count is NULL."))?;
        let answer = ask(Request::CountTokens { session, prompt, options: options_json(options)? })?;
        *count = number(&answer["count"]) as usize;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_feed(
    session: *const CSession,
    ids: *const u32,
    count: usize,
    logits: *mut f32,
    logit_count: usize,
) -> c_int {
    status(|| unsafe {
        let CSession { handle, model: CModel { vocabulary, .. }, .. } = *opened(session)?;
        let has_room = !logits.is_null() && logit_count as u64 == vocabulary;
        ensure!(has_room, Usage, "Give room for exactly {vocabulary} logits.");
        let listener = |event: Event| {
            if let Event::Output(bytes) = event {
                slice::from_raw_parts_mut(logits.cast(), 4 * logit_count).copy_from_slice(bytes);
            }
            Ok(Vec::new())
        };
        RUNTIME.answer(Request::Feed { session: handle, ids: token_ids(ids, count) }, &listener).map(drop)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_begin(session: *const CSession) {
    if let Some(session) = unsafe { session.as_ref() } {
        session.canceller.announce();
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_cancel(session: *const CSession) {
    if let Some(session) = unsafe { session.as_ref() } {
        session.canceller.cancel();
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_undo(session: *const CSession, message: *mut *mut c_char) -> c_int {
    unsafe { give(message, || Ok(ask(Request::Undo(opened(session)?.handle))?["message"].take())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_reset(session: *const CSession) -> c_int {
    status(|| unsafe { ask(Request::Reset(opened(session)?.handle)).map(drop) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_save(session: *const CSession, file: *const c_char) -> c_int {
    status(|| unsafe { ask(Request::Save { session: opened(session)?.handle, path: path(file)? }).map(drop) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_restore(session: *const CSession, file: *const c_char) -> c_int {
    status(|| unsafe {
        ask(Request::Restore { session: opened(session)?.handle, path: path(file)? }).map(drop)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_save_to(
    session: *const CSession,
    write: Writer,
    user: *mut c_void,
) -> c_int {
    let listener = |event: Event| {
        let (Event::Output(bytes), Some(write)) = (event, write) else {
            return Err(error!(Usage, "The writer is NULL."));
        };
        ensure!(unsafe { write(user, bytes.as_ptr(), bytes.len()) } == 0, Usage, "The writer failed.");
        Ok(Vec::new())
    };
    status(|| RUNTIME.answer(Request::Download(unsafe { opened(session) }?.handle), &listener).map(drop))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn qnn_llama_restore_from(
    session: *const CSession,
    read: Reader,
    user: *mut c_void,
) -> c_int {
    let listener = |_: Event| {
        let (read, mut part) = (read.ok_or_else(|| error!(Usage, "The reader is NULL."))?, vec![0; 1 << 16]);
        let size = usize::try_from(unsafe { read(user, part.as_mut_ptr(), part.len()) });
        part.truncate(size.map_err(|_| error!(Usage, "The reader failed."))?);
        Ok(part)
    };
    status(|| {
        let request =
            Request::Upload { session: unsafe { opened(session) }?.handle, name: "The stream".into() };
        RUNTIME.answer(request, &listener).map(drop)
    })
}

#[cfg(test)]
mod tests {
    use super::{c_int, qnn_llama_last_error, status, text};

    #[test]
    fn a_panic_becomes_a_status_with_its_message() {
        assert_eq!(status(|| panic!("out of {}", "order")), crate::ErrorKind::Internal as c_int);
        assert!(unsafe { text(qnn_llama_last_error()) }.unwrap().contains("out of order"));
    }
}
