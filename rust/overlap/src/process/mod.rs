//! What an entry from another language needs besides the API, and no part of the API itself.
//!
//! TE's interfaces have no place to keep what their objects share, so it is kept here, once for the
//! process: devices, groups, and the ledger from which the report is made.

mod account;
mod calls;
mod devices;
mod groups;
mod guards;
mod ledger;
mod logging;
pub mod report;

use std::sync::OnceLock;

use te_overlap_device::Result;

use crate::Settings;
use crate::bench_hooks::BenchHooks;
pub(crate) use account::Entry;
pub use account::{Account, count_on_cublasmp};
pub use devices::CurrentDevice;
pub use groups::group;
pub use guards::{ProcessOwned, guarded};
pub use ledger::{FallBack, Layer, calls, expect_calls};
pub use logging::start_log;

static BENCH_HOOKS: OnceLock<&'static dyn BenchHooks> = OnceLock::new();

/// The library's version. It ends in a NUL, for C.
pub fn version() -> &'static str {
    concat!(env!("CARGO_PKG_VERSION"), "\0")
}

/// Reads the environment, and starts the log and the report that it asks for.
pub fn settings() -> Result<Settings> {
    let settings = Settings::from_env()?;
    start_log(settings.log);
    report::follow_variable()?;
    Ok(settings)
}

/// Has a benchmark stand in for the peers of all later objects. The first hooks stay.
pub fn install_bench_hooks(hooks: &'static dyn BenchHooks) {
    BENCH_HOOKS.get_or_init(|| hooks);
}

/// The hooks that a new object is to have.
pub fn bench_hooks() -> Option<&'static dyn BenchHooks> {
    BENCH_HOOKS.get().copied()
}
