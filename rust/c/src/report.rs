//! The report's functions for `python/te_overlap/_monitoring.py`. No header declares them.
//!
//! # Safety
//! Each `c_char` pointer must be a C string.
#![allow(clippy::missing_safety_doc, reason = "the module states it once")]

use std::borrow::Cow;
use std::ffi::{CStr, c_char};

use te_overlap::Stream;
use te_overlap::process::report::{self, Report};
use te_overlap::process::{self, FallBack, Layer, guarded};

unsafe fn text<'a>(string: *const c_char) -> Cow<'a, str> {
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(string) }.to_string_lossy()
}

/// See [`process::expect_calls`].
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_private_expect_calls() {
    process::expect_calls();
}

/// See [`Layer::named`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvte_overlap_private_layer_named(name: *const c_char) -> &'static Layer {
    // SAFETY: the caller's promise is passed on.
    Layer::named(&unsafe { text(name) })
}

/// See [`Layer::of_weight`].
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_private_layer_of_weight(k: usize, n: usize) -> &'static Layer {
    Layer::of_weight(k, n)
}

/// See [`Layer::fall_back`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvte_overlap_private_fall_back(
    layer: &Layer,
    reason: *const c_char,
) -> &'static FallBack {
    // SAFETY: the caller's promise is passed on.
    layer.fall_back(&unsafe { text(reason) })
}

/// See [`FallBack::count`]. `stream` must be a CUDA stream, or 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvte_overlap_private_count_fall_back(fall_back: &FallBack, stream: usize) {
    // SAFETY: the caller vouches for the stream.
    fall_back.count(unsafe { Stream::from_raw(stream) });
}

/// See [`FallBack::note_uncounted`].
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_private_note_fall_back(fall_back: &FallBack) {
    fall_back.note_uncounted();
}

/// Hands the report to `take`, or else why there is none, and returns which. `others` is as in
/// [`Report::joined_with`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvte_overlap_private_report(
    as_json: bool,
    others: *const c_char,
    take: extern "C" fn(*const u8, usize),
) -> bool {
    let outcome = guarded(|| {
        // SAFETY: the caller's promise is passed on.
        let report = Report::now().joined_with(&unsafe { text(others) })?;
        Ok(match as_json {
            true => report.to_json(),
            false => report.to_text(),
        })
    });
    let has_report = outcome.is_ok();
    let words = outcome.unwrap_or_else(|error| error.to_string());
    take(words.as_ptr(), words.len());
    has_report
}

/// See [`report::end_job`], and [`Report::joined_with`] for `others`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvte_overlap_private_end_job(others: *const c_char) {
    // SAFETY: the caller's promise is passed on.
    report::end_job(|| Report::now().joined_with(&unsafe { text(others) }));
}

/// See [`report::skip_ending`].
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_private_skip_ending() {
    report::skip_ending();
}
