//! The groups that the process's objects share.

use std::sync::{Arc, Mutex, Weak};

use te_overlap_device::{Result, lock};

use super::devices::CurrentDevice;
use crate::{Group, Settings};

static GROUPS: Mutex<Vec<(Identity, Weak<Group>)>> = Mutex::new(Vec::new());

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
    entries.retain(|(_, group)| group.strong_count() > 0);
    let alike = entries.iter().filter(|(known, _)| *known == identity);
    let mut live = alike.filter_map(|(_, group)| group.upgrade());
    if let Some(group) = live.find(|group| group.check().is_ok() && !group.is_retired()) {
        return Ok(group);
    }
    let place = (job_rank % ranks, ranks);
    let group = Group::build(device, settings, place, true, bench_hooks)?;
    entries.push((identity, Arc::downgrade(&group)));
    Ok(group)
}
