//! Reacts to every way in which a piece of work can end badly.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use te_overlap_device::{Error, Result};

/// `work().map_err(react)`, but `react` hears of a panic too, which then goes on to the caller.
pub(crate) fn on_error<T>(
    work: impl FnOnce() -> Result<T>,
    react: impl FnOnce(Error) -> Error,
) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(outcome) => outcome.map_err(react),
        Err(panic) => {
            react(Error::System("the call has panicked".into()));
            resume_unwind(panic)
        }
    }
}
