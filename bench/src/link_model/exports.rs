//! What the worker calls, in `bench/cpp`. Each name must also be in `CMakeLists.txt`.

use std::ffi::{CString, c_char, c_long};

use te_overlap_plan::Schedule;

use super::device::pacer;
use super::hooks::{Candidates, LINK_MODEL};
use super::pace::Pace;

/// Models a link for all later calls. Objects plan for the speed that it had at their construction.
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_mirror_link(pace: &Pace) {
    pacer().pace = *pace;
    te_overlap::process::install_bench_hooks(&LINK_MODEL);
}

/// Makes later calls take candidate `index`, or with -1 the planner's choice.
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_mirror_force(index: c_long) {
    LINK_MODEL.state().forced = usize::try_from(index).unwrap_or(0);
}

/// How many candidates the latest call had.
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_mirror_candidates() -> usize {
    LINK_MODEL
        .state()
        .latest()
        .map_or(0, |latest| latest.plans.len())
}

/// The latest call's schedule, for people.
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_mirror_schedule() -> *const c_char {
    describe_schedule(|schedule| Some(schedule.to_string()))
}

/// The latest call's schedule, as JSON.
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_mirror_cuts() -> *const c_char {
    describe_schedule(|schedule| serde_json::to_string(schedule).ok())
}

/// The text lasts until this is called again.
fn describe_schedule(describe: fn(&Schedule) -> Option<String>) -> *const c_char {
    let mut state = LINK_MODEL.state();
    let latest = state.latest();
    let text = latest.and_then(|latest| describe(&latest.plan().schedule));
    state.schedule_text = text.and_then(|text| CString::new(text).ok());
    state.schedule_text.as_deref().unwrap_or_default().as_ptr()
}

/// What the cost model expects the latest call to take.
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_mirror_predicted_us() -> f64 {
    LINK_MODEL
        .state()
        .latest()
        .map_or(0.0, Candidates::predicted_us)
}

/// The address and the size of the buffer in the latest call through the C entry.
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_mirror_buffer(bytes: &mut usize) -> usize {
    let buffer = LINK_MODEL.state().latest_buffer.clone();
    *bytes = buffer.len();
    buffer.start
}
