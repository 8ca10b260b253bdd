//! Connects te-overlap to the member functions in `cpp/shim`. It is the only crate that knows cxx,
//! and the only one with globals: TE's classes have no place to keep what their objects share.

mod bootstrap;
mod comm_gemm;
mod construct;
mod ffi;
mod gemm;
mod matrix;
mod object;
mod process;

pub use process::install_harness;

use std::panic::{AssertUnwindSafe, catch_unwind};

use te_overlap::{Error, Result};

/// Runs an entry point, so that a panic reaches C++ as an error.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text
            .or(panic.downcast_ref::<&str>().copied())
            .unwrap_or_default();
        Err(Error::System(format!(
            "a bug in te-overlap, please report it: {text}"
        )))
    })
}

/// A C++ callback returns the text of its error, or nothing.
fn callback_result(error: String) -> Result<()> {
    if error.is_empty() {
        Ok(())
    } else {
        Err(Error::System(error))
    }
}
