//! The one native method of the Kotlin library in runner/android/. It takes a request and gives an answer, each
//! as JSON in a byte array: JNI's own strings are a modified UTF-8, which spells emoji and NUL differently.

use std::ffi::CStr;
use std::ptr;

use jni_sys::{JNIEnv, JNINativeInterface__1_2, jbyteArray, jobject, jsize, jvalue};
use serde_json::{Value, json};

use super::frames::error_json;
use super::requests::{Event, RUNTIME, Request};
use crate::{Result, ensure};

/// The JVM, as the calling thread may use it until the native method returns.
struct Java(*mut JNIEnv);

impl Java {
    fn functions(&self) -> &JNINativeInterface__1_2 {
        // SAFETY: the pointer is the JVM's, and every JVM has the functions of JNI 1.2.
        unsafe { &(**self.0).v1_2 }
    }

    /// While an exception is pending, JNI allows almost no other call.
    fn check(&self) -> Result<()> {
        let thrown = unsafe { (self.functions().ExceptionCheck)(self.0) };
        ensure!(!thrown, Internal, "The JVM threw an exception.");
        Ok(())
    }

    unsafe fn read(&self, array: jbyteArray) -> Vec<u8> {
        unsafe {
            let length = (self.functions().GetArrayLength)(self.0, array);
            let mut bytes = vec![0u8; length as usize];
            (self.functions().GetByteArrayRegion)(self.0, array, 0, length, bytes.as_mut_ptr().cast());
            bytes
        }
    }

    fn write(&self, bytes: &[u8]) -> Result<jbyteArray> {
        self.check()?;
        let length = bytes.len().min(jsize::MAX as usize) as jsize; // no JVM makes so long an array: it throws
        // SAFETY: the array is used only if it was made, and `bytes` has `length` bytes.
        unsafe {
            let array = (self.functions().NewByteArray)(self.0, length);
            self.check()?;
            (self.functions().SetByteArrayRegion)(self.0, array, 0, length, bytes.as_ptr().cast());
            Ok(array)
        }
    }

    /// Returns the listener's response. It frees its references at once, or a long reply would fill their table.
    unsafe fn tell(&self, listener: jobject, method: &CStr, news: &[u8]) -> Result<Vec<u8>> {
        let (jni, bytes) = (self.functions(), self.write(news)?);
        unsafe {
            let class = (jni.GetObjectClass)(self.0, listener);
            let method = (jni.GetMethodID)(self.0, class, method.as_ptr(), c"([B)[B".as_ptr());
            self.check()?;
            let array = (jni.CallObjectMethodA)(self.0, listener, method, &jvalue { l: bytes });
            self.check()?;
            let response = if array.is_null() { Vec::new() } else { self.read(array) };
            [class, bytes, array].into_iter().for_each(|reference| (jni.DeleteLocalRef)(self.0, reference));
            Ok(response)
        }
    }
}

/// Null only if a Java exception is pending, which the JVM then throws.
///
/// # Safety
/// Only the JVM calls it, for `qnn.llama.Native.exchange`.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn Java_qnn_llama_Native_exchange(
    environment: *mut JNIEnv,
    _native: jobject,
    request: jbyteArray,
    listener: jobject,
) -> jbyteArray {
    let java = Java(environment);
    let hear = |news: Value| unsafe { java.tell(listener, c"hear", news.to_string().as_bytes()) };
    let listener = |event: Event| match event {
        Event::Piece(piece) => hear(json!(piece)),
        Event::Progress(progress) => hear(json!(progress)),
        Event::Row { row, .. } => hear(json!({"row": row})),
        Event::Input => hear(json!({"input": null})),
        Event::Output(bytes) => unsafe { java.tell(listener, c"take", bytes) },
    };
    let answer = Request::parse(&unsafe { java.read(request) }).and_then(|it| RUNTIME.answer(it, &listener));
    java.write(answer.unwrap_or_else(|error| error_json(&error)).to_string().as_bytes())
        .unwrap_or(ptr::null_mut())
}
