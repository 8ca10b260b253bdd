//! All groups of the process, for what concerns more than one of them.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};

use te_overlap_device::{Result, lock};

use crate::group::Group;

static GROUPS: Mutex<Vec<Weak<Group>>> = Mutex::new(Vec::new());
/// The process that made them. A forked child has neither their threads nor their GPU.
static MAKER: AtomicU32 = AtomicU32::new(0);

pub(crate) fn register(group: Group) -> Arc<Group> {
    let (group, mut groups) = (Arc::new(group), lock(&GROUPS));
    match MAKER.swap(std::process::id(), SeqCst) {
        // SAFETY: the handler is a plain function. CUDA has registered its own by now, and
        // handlers run in reverse order.
        0 => _ = unsafe { libc::atexit(drain_at_exit) },
        parent if parent != std::process::id() => groups.clear(),
        _ => groups.retain(|group| group.strong_count() > 0),
    }
    groups.push(Arc::downgrade(&group));
    group
}

fn live_groups() -> Vec<Arc<Group>> {
    if MAKER.load(SeqCst) != std::process::id() {
        return Vec::new();
    }
    let groups = lock(&GROUPS);
    groups.iter().filter_map(Weak::upgrade).collect()
}

/// Peers need this rank's queued work. An object that is never destroyed, or only after CUDA has
/// shut down, would not wait for it.
extern "C" fn drain_at_exit() {
    for group in live_groups() {
        if !group.watchdog.monitors().is_empty() {
            let _ = group.device().finish_all();
            group.watchdog.look_a_last_time();
        }
    }
}

impl Group {
    /// Waits for the device before an object is destroyed. The watchdogs of all groups on the device
    /// bound that wait, and those that expect a restart cut it short.
    pub fn drain(&self) -> Result<()> {
        let mut groups = live_groups();
        groups.retain(|group| group.device().info().id == self.device().info().id);
        let _waiting = Vec::from_iter(groups.iter().map(|it| it.watchdog.destructors.clone()));
        let outcome = self.device().finish_all();
        self.watchdog.look_a_last_time();
        outcome
    }
}
