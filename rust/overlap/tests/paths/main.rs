//! Machines that lack something or get something wrong, as host devices with a quirk. Threads stand
//! for ranks.

mod captured_sums;
mod first_contact;
mod in_flight;
mod late_reports;
mod pending;
mod processes;
mod quirky;
mod signals;
#[path = "../common/stand_in.rs"]
mod stand_in;
mod streams;
#[path = "../../examples/mlp/threads.rs"]
mod threads;

use std::process::{Command, Output};
use std::sync::Arc;
use std::time::Duration;

use te_overlap::{Bootstrap, Collective, DType, Device, Group, Options, Result, Settings, Stream};

const RANKS: usize = 3;
const COLS: usize = 512;

const CHILD_CASE: &str = "TE_OVERLAP_TEST_CHILD";

/// Runs one test in a process of its own, where [`child_case`] gives `case`.
fn run_as_child(test: &str, case: &str) -> Output {
    let mut child = Command::new(std::env::current_exe().unwrap());
    child
        .args(["--exact", test, "--nocapture"])
        .env(CHILD_CASE, case)
        .env_remove("TE_OVERLAP_LOG");
    child
        .current_dir(env!("CARGO_TARGET_TMPDIR"))
        .output()
        .unwrap()
}

fn child_case() -> Option<String> {
    std::env::var(CHILD_CASE).ok()
}

fn group_on(
    device: Arc<dyn Device>,
    bootstrap: &dyn Bootstrap,
    adjust: impl FnOnce(&mut Settings),
) -> Arc<Group> {
    let mut settings = Settings::default();
    settings.timeout = Some(Duration::from_secs(30));
    adjust(&mut settings);
    Group::new(device, settings, bootstrap.rank(), bootstrap.ranks()).unwrap()
}

/// An object with a row for each rank.
fn construct(group: &Arc<Group>, bootstrap: &mut dyn Bootstrap) -> Result<Collective> {
    Collective::new(
        group,
        bootstrap,
        &Options::new(group.ranks(), COLS, DType::F32),
    )
}

#[track_caller]
fn expect_exact_gathers(object: &Collective) {
    let (group, device) = (object.group(), &**object.group().device());
    for call in 0..4 {
        let row = |rank: usize| [(10 * call + rank) as f32; COLS];
        object
            .slot(group.rank())
            .unwrap()
            .write(device, &row(group.rank()))
            .unwrap();
        object.all_gather(&[], Stream::NULL).unwrap();
        let expected: Vec<_> = (0..group.ranks()).flat_map(row).collect();
        assert!(
            object.buffer().read(device).unwrap() == expected,
            "call {call}"
        );
    }
}
