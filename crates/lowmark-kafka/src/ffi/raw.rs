//! Conversions between Rust values and C strings, arrays and timeouts.

use std::ffi::{CStr, CString, c_char, c_int};
use std::time::Duration;

use lowmark_core::{Cause, ClientError as Error};

/// Copies a C string.
///
/// # Safety
///
/// `pointer` points to a NUL-terminated string.
pub(super) unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

/// Copies a C string, which is empty if the pointer is null.
///
/// # Safety
///
/// `pointer` is null, or points to a NUL-terminated string.
pub(super) unsafe fn text_or_empty(pointer: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if pointer.is_null() { String::new() } else { unsafe { text(pointer) } }
}

/// Borrows an array, which is absent if the pointer is null.
///
/// # Safety
///
/// `pointer` is null, or points to `length` elements that stay unchanged for `'a`.
#[inline]
pub(super) unsafe fn array<'a, T>(pointer: *const T, length: usize) -> Option<&'a [T]> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { std::slice::from_raw_parts(pointer, length) })
}

/// `what` names the value in the error, which must not repeat a secret.
pub(super) fn c_string(value: &str, what: &str) -> Result<CString, Error> {
    CString::new(value).map_err(|_| Error::new(Cause::Config, format!("{what} contains a NUL")))
}

pub(super) fn c_strings(values: &[&str], what: &str) -> Result<Vec<CString>, Error> {
    values.iter().map(|value| c_string(value, what)).collect()
}

pub(super) fn millis(duration: Duration) -> c_int {
    duration.as_millis().try_into().unwrap_or(c_int::MAX)
}

/// Where librdkafka writes an error's text.
pub(super) struct ErrorText([u8; Self::LENGTH]);

impl ErrorText {
    pub(super) const LENGTH: usize = 512;

    pub(super) fn new() -> Self {
        Self([0; Self::LENGTH])
    }

    pub(super) fn as_mut_ptr(&mut self) -> *mut c_char {
        self.0.as_mut_ptr().cast()
    }

    pub(super) fn into_error(self, cause: Cause) -> Error {
        let text = CStr::from_bytes_until_nul(&self.0).unwrap_or_default().to_string_lossy();
        Error::new(cause, text.trim_end())
    }
}
