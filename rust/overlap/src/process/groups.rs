//! The groups that the process's objects share.

use std::sync::{Arc, Mutex, Weak};

use te_overlap_device::{Result, lock};

use super::devices::CurrentDevice;
use crate::{Group, Settings};

static GROUPS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

struct Entry {
    identity: Identity,
    group: Weak<Group>,
}

/// Objects that agree in all this share a group.
#[derive(PartialEq)]
struct Identity {
    context: usize,
    /// It tells ranks apart that are threads.
    job_rank: usize,
    ranks: usize,
    settings: Settings,
}

/// The group of `ranks` consecutive ranks that `job_rank` belongs to. After a failure it is a new one.
pub fn group(
    current: CurrentDevice,
    mut settings: Settings,
    job_rank: usize,
    ranks: usize,
) -> Result<Arc<Group>> {
    let bench_hooks = super::bench_hooks();
    let device = match bench_hooks {
        Some(hooks) => hooks.surround(current.device, &mut settings)?,
        None => current.device,
    };
    let identity = Identity {
        context: current.context,
        job_rank,
        ranks,
        settings: settings.clone(),
    };
    let mut entries = lock(&GROUPS);
    entries.retain(|entry| entry.group.strong_count() > 0);
    let alike = entries.iter().filter(|entry| entry.identity == identity);
    let mut live = alike.filter_map(|entry| entry.group.upgrade());
    if let Some(group) = live.find(|group| group.check().is_ok() && !group.is_retired()) {
        return Ok(group);
    }
    let group = Group::build(
        device,
        settings,
        (job_rank % ranks, ranks),
        true,
        bench_hooks,
    )?;
    entries.push(Entry {
        identity,
        group: Arc::downgrade(&group),
    });
    Ok(group)
}
