//! What a rank holds, which must not grow.

use std::fs;

use te_overlap::{DeviceKind, Error, Result};
use te_overlap_device::Driver;

use crate::output::row;

/// What allocators and the driver may add to their pools.
const SLACK_KIB: usize = 4096;

/// Each gauge's name, and the growth beyond which it leaks. Only CUDA has the last.
const GAUGES: [(&str, usize); 4] = [
    ("resident KiB", SLACK_KIB),
    ("descriptors", 0),
    ("threads", 0),
    ("GPU KiB, all processes", SLACK_KIB),
];

/// A rank's readings of the gauges, after the warm-up and at the end.
pub type Usage = [Vec<usize>; 2];

pub fn measure(kind: DeviceKind) -> Result<Vec<usize>> {
    let unreadable = |error| Error::System(format!("reading /proc/self: {error}"));
    let entries = |path| fs::read_dir(path).map(Iterator::count).map_err(unreadable);
    let status = fs::read_to_string("/proc/self/status").map_err(unreadable)?;
    let resident = status.lines().find_map(|it| it.strip_prefix("VmRSS:"));
    let resident = resident.and_then(|it| it.split_whitespace().next()?.parse().ok());
    let resident = resident.ok_or(Error::System("/proc/self/status has no VmRSS".into()))?;
    let (descriptors, threads) = (entries("/proc/self/fd")?, entries("/proc/self/task")?);
    let mut readings = vec![resident, descriptors, threads];
    if kind == DeviceKind::Cuda {
        readings.push(Driver::load()?.used_bytes()? >> 10);
    }
    Ok(readings)
}

/// Adds a line for each gauge, from the rank on which it grew most, and returns whether all are flat.
pub fn judge(ranks: &[Usage], lines: &mut Vec<[String; 2]>) -> bool {
    if ranks.is_empty() {
        let why = "not checked: the run ended within its warm-up";
        lines.push(row!["leaks", why]);
    }
    let mut all_flat = true;
    for (index, (name, slack)) in GAUGES.into_iter().enumerate() {
        let readings = |[first, last]: &Usage| Some((*first.get(index)?, *last.get(index)?));
        let growth = |&(first, last): &(usize, usize)| last.saturating_sub(first);
        if let Some((first, last)) = ranks.iter().filter_map(readings).max_by_key(growth) {
            let is_flat = last <= first + slack;
            let verdict = if is_flat { "flat" } else { "GREW" };
            lines.push(row![name, format!("{first} -> {last}, {verdict}")]);
            all_flat &= is_flat;
        }
    }
    all_flat
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_past_the_slack_on_one_rank_fails() {
        let rank = |last| [vec![10], vec![last]];
        let (mut lines, limit) = (Vec::new(), 10 + SLACK_KIB);
        assert!(judge(&[rank(9), rank(limit)], &mut lines));
        assert!(!judge(&[rank(10), rank(limit + 1), rank(10)], &mut lines));
        assert_eq!(lines[1], ["resident KiB", "10 -> 4107, GREW"]);
    }
}
