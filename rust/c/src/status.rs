//! Errors as status codes, with their text on the side.

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use te_overlap::process::guarded;
use te_overlap::{Error, Result};

/// `NVTEOverlapStatus`.
#[repr(C)]
pub enum Status {
    Success = 0,
    Invalid = 1,
    Unavailable = 2,
    OutOfMemory = 3,
    SystemError = 4,
    SetUpFailed = 5,
    GroupFailed = 6,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of the C function `name`.
pub fn entry(name: &str, body: impl FnOnce() -> Result<()>) -> Status {
    let Err(error) = guarded(body) else {
        return Status::Success;
    };
    let text = format!("te-overlap: {name}: {error}").replace('\0', " ");
    // A thread that is ending has nowhere to keep it.
    let _ = LAST_ERROR.try_with(|last| last.replace(CString::new(text).unwrap_or_default()));
    match error {
        Error::Invalid(_) => Status::Invalid,
        Error::Unavailable(_) => Status::Unavailable,
        Error::OutOfMemory(_) => Status::OutOfMemory,
        Error::Setup(_) => Status::SetUpFailed,
        Error::Failed(_) => Status::GroupFailed,
        _ => Status::SystemError,
    }
}

/// Why the thread's latest failed call failed.
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_last_error() -> *const c_char {
    let text = LAST_ERROR.try_with(|last| last.borrow().as_ptr());
    text.unwrap_or(c"".as_ptr())
}
