//! Keeps panics from the caller's frames, and destructors from forked children.

use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};

use te_overlap_device::{Error, Result};

/// Runs an entry point, so that a panic reaches the caller as an error.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let text = formatted.or(panic.downcast_ref().copied()).unwrap_or("");
        Err(Error::System(format!(
            "a bug in te-overlap, please report it: {text}"
        )))
    })
}

/// A value that only the process that made it drops. A forked child has neither the threads nor the
/// GPU, and must not tell the peers that its parent has left.
pub struct ProcessOwned<T> {
    /// Taken only when dropped.
    value: Option<T>,
    maker: u32,
}

impl<T> ProcessOwned<T> {
    /// Gives `value` to the current process.
    pub fn new(value: T) -> Self {
        Self {
            value: Some(value),
            maker: std::process::id(),
        }
    }
}

impl<T> Deref for ProcessOwned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("it has not been dropped")
    }
}

impl<T> Drop for ProcessOwned<T> {
    fn drop(&mut self) {
        let value = self.value.take();
        if self.maker != std::process::id() {
            return std::mem::forget(value);
        }
        let _ = catch_unwind(AssertUnwindSafe(|| drop(value)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_with_its_text() {
        let text = |work: fn() -> Result<()>| guarded(work).unwrap_err().to_string();
        assert!(text(|| panic!("fixed")).ends_with("please report it: fixed"));
        assert!(text(|| std::panic::panic_any(7.to_string())).ends_with("please report it: 7"));
    }
}
