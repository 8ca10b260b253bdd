//! What a rank holds, which must not grow.

use std::fs;

use serde::{Deserialize, Serialize};
use te_overlap::{DeviceKind, Error, Result};
use te_overlap_device::Driver;

use crate::output::row;

/// What allocators and the driver may add to their pools.
const SLACK_KIB: usize = 4096;

#[derive(Serialize, Deserialize)]
pub struct Gauge {
    name: String,
    /// The value after the warm-up.
    first: usize,
    pub last: usize,
    /// Growth by more than this is a leak.
    slack: usize,
}

pub fn measure(kind: DeviceKind) -> Result<Vec<Gauge>> {
    let unreadable = |error| Error::System(format!("reading /proc/self: {error}"));
    let entries = |path| fs::read_dir(path).map(Iterator::count).map_err(unreadable);
    let status = fs::read_to_string("/proc/self/status").map_err(unreadable)?;
    let resident = status.lines().find_map(|it| it.strip_prefix("VmRSS:"));
    let resident = resident.and_then(|it| it.split_whitespace().next()?.parse().ok());
    let resident = resident.ok_or(Error::System("/proc/self/status has no VmRSS".into()))?;
    let gauge = |name: &str, value, slack| Gauge {
        name: name.into(),
        first: value,
        last: value,
        slack,
    };
    let mut gauges = vec![
        gauge("resident KiB", resident, SLACK_KIB),
        gauge("descriptors", entries("/proc/self/fd")?, 0),
        gauge("threads", entries("/proc/self/task")?, 0),
    ];
    if kind == DeviceKind::Cuda {
        let used_kib = Driver::load()?.used_bytes()? >> 10;
        gauges.push(gauge("GPU KiB, all processes", used_kib, SLACK_KIB));
    }
    Ok(gauges)
}

/// Adds a line for each gauge, from the rank on which it grew most, and returns whether all are flat.
pub fn judge(ranks: &[Vec<Gauge>], lines: &mut Vec<[String; 2]>) -> bool {
    let Some(count) = ranks.first().map(Vec::len) else {
        lines.push(row![
            "leaks",
            "not checked: the run ended within its warm-up"
        ]);
        return true;
    };
    let growth = |gauge: &&Gauge| gauge.last.saturating_sub(gauge.first);
    let worst = |index: usize| ranks.iter().map(|gauges| &gauges[index]).max_by_key(growth);
    let mut all_flat = true;
    for gauge @ Gauge {
        name,
        first,
        last,
        slack,
    } in (0..count).filter_map(worst)
    {
        let is_flat = growth(&gauge) <= *slack;
        let verdict = if is_flat { "flat" } else { "GREW" };
        lines.push(row![name, format!("{first} -> {last}, {verdict}")]);
        all_flat &= is_flat;
    }
    all_flat
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_past_the_slack_on_one_rank_fails() {
        let rank = |last| {
            vec![Gauge {
                name: "threads".into(),
                first: 10,
                last,
                slack: 1,
            }]
        };
        let mut lines = Vec::new();
        assert!(judge(&[rank(9), rank(11)], &mut lines));
        assert!(!judge(&[rank(10), rank(12), rank(10)], &mut lines));
        assert_eq!(lines[1], ["threads", "10 -> 12, GREW"]);
    }
}
