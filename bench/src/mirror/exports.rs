//! What the workers call, from `bench/cpp`. Each name must also be in the top `CMakeLists.txt`.

use std::ffi::{CString, c_char};

use serde_json::json;
use te_overlap_plan::{Schedule, Timeline};

use super::hooks::MIRROR;
use super::link::{Link, pacer};

/// Models a link for all later calls. Objects plan for the speed that it had at their construction.
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_mirror_link(link: &Link) {
    pacer().link = Some(*link);
    te_overlap::process::install_bench_hooks(&MIRROR);
}

/// Makes later calls take the planner's candidate `index`. 0 is its own choice.
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_mirror_force(index: usize) {
    MIRROR.state().forced = index;
}

/// The latest call's plan as JSON, which `workers::Plan` reads. It lasts until this is called again.
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_mirror_plan() -> *const c_char {
    let mut state = MIRROR.state();
    let description = state.latest_plan.as_ref().map(|(plan, hardware)| {
        json!({
            "schedule": plan.schedule.to_string(),
            "cuts": plan.schedule,
            "predicted_us": Timeline::of(plan, hardware).total_us,
            "candidates": Schedule::candidates(&plan.problem, hardware).len(),
        })
    });
    state.description = CString::new(json!(description).to_string()).ok();
    state.description.as_deref().unwrap_or(c"null").as_ptr()
}

/// The address and the size of the buffer in the latest call of `comm_gemm.h` or `matmul.h`.
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_mirror_buffer(bytes: &mut usize) -> usize {
    let buffer = MIRROR.state().latest_buffer.clone();
    *bytes = buffer.len();
    buffer.start
}
