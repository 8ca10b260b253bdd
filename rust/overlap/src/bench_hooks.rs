//! Where a benchmark attaches. It is no part of the API, and may change in any release.

use std::ops::Range;
use std::sync::Arc;

use te_overlap_device::Address;
use te_overlap_plan::{Hardware, Plan};
use te_overlap_userbuffers::{Group, Window};

use crate::{Device, Result, Settings};

/// Stands in for an object's peers, and may choose its plans.
///
/// # Safety
/// The executor queues what these return without checking it. A plan must come from the planners,
/// for the problem of the call, and a window must have the size that it was asked for.
///
/// ```
/// # use std::sync::Arc;
/// # use te_overlap::{Device, Result, Settings, bench_hooks::BenchHooks};
/// # use te_overlap_plan::{Hardware, Plan};
/// # use te_overlap_userbuffers::{Group, Window};
/// struct Hooks;
/// unsafe impl BenchHooks for Hooks {
/// #   fn surround(&self, it: Arc<dyn Device>, _: &mut Settings) -> Result<Arc<dyn Device>> { Ok(it) }
/// #   fn window(&self, _: &Arc<Group>, _: usize) -> Result<Window> { unreachable!() }
/// #   fn plan(&self, it: Arc<Plan>, _: &Hardware) -> Arc<Plan> { it }
/// }
/// ```
///
/// Safe code cannot make that promise:
///
/// ```compile_fail,E0200
/// # use std::sync::Arc;
/// # use te_overlap::{Device, Result, Settings, bench_hooks::BenchHooks};
/// # use te_overlap_plan::{Hardware, Plan};
/// # use te_overlap_userbuffers::{Group, Window};
/// struct Hooks;
/// impl BenchHooks for Hooks {
/// #   fn surround(&self, it: Arc<dyn Device>, _: &mut Settings) -> Result<Arc<dyn Device>> { Ok(it) }
/// #   fn window(&self, _: &Arc<Group>, _: usize) -> Result<Window> { unreachable!() }
/// #   fn plan(&self, it: Arc<Plan>, _: &Hardware) -> Arc<Plan> { it }
/// }
/// ```
pub unsafe trait BenchHooks: Sync {
    /// The device that a group is to use, given the real one. It may change the group's settings.
    fn surround(&self, device: Arc<dyn Device>, settings: &mut Settings)
    -> Result<Arc<dyn Device>>;
    /// Takes the place of set-up.
    fn window(&self, group: &Arc<Group>, bytes: usize) -> Result<Window>;
    /// Tells where this rank's buffer is in a call of `comm_gemm`'s engine, which shows it to no caller.
    fn note_buffer(&self, _addresses: Range<Address>) {}
    /// Sees each call's plan, and returns it or another for the same problem.
    fn plan(&self, planned: Arc<Plan>, hardware: &Hardware) -> Arc<Plan>;
}
