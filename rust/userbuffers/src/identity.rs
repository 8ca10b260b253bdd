//! How reports name a rank, so that it can be found in a large job.

use std::fmt;

use serde::{Deserialize, Serialize};
use te_overlap_device::{Device, GpuIdentity};

/// Where launchers put a process's rank in the job: torchrun, Open MPI, MPICH and Slurm.
const RANK_VARIABLES: [&str; 4] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"];

/// A rank, its host and its GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub(crate) rank: usize,
    ranks: usize,
    /// Such as `RANK=13`, where `rank` may count in a smaller group than the job.
    launchers_rank: Option<String>,
    host: String,
    pub(crate) gpu: Option<GpuIdentity>,
}

/// Empty if it cannot be read.
pub fn host_name() -> String {
    let name = nix::unistd::gethostname().unwrap_or_default();
    name.to_string_lossy().into()
}

/// The variable in which a launcher has put this process's rank in the job, and that rank.
pub fn launchers_rank() -> Option<(&'static str, usize)> {
    let read = |name| Some((name, std::env::var(name).ok()?.parse().ok()?));
    RANK_VARIABLES.into_iter().find_map(read)
}

impl Identity {
    /// This process, as `rank` of a job of `ranks`.
    pub fn in_job(rank: usize, ranks: usize) -> Self {
        Self {
            rank,
            ranks,
            host: host_name(),
            ..Self::default()
        }
    }

    /// This process, as `rank` of `ranks` that may be any part of the job.
    pub fn in_group(rank: usize, ranks: usize) -> Self {
        Self {
            launchers_rank: launchers_rank().map(|(name, number)| format!("{name}={number}")),
            ..Self::in_job(rank, ranks)
        }
    }

    /// The same rank on a device.
    pub fn on(self, device: &dyn Device) -> Self {
        let gpu = device.info().gpu.clone();
        Self { gpu, ..self }
    }

    /// Its number in the job or the group.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Such as `host n7, GPU 3 at 0000:5d:00.0`.
    pub fn place(&self) -> String {
        let gpu = |gpu: &GpuIdentity| format!("GPU {} at {}", gpu.ordinal, gpu.bus_id);
        let (host, gpu) = (format!("host {}", self.host), self.gpu.as_ref().map(gpu));
        let parts = [self.launchers_rank.clone(), Some(host), gpu];
        Vec::from_iter(parts.into_iter().flatten()).join(", ")
    }

    /// A sentence about the rank, such as `rank 3 has exited (host n7, ...)`.
    pub(crate) fn who(&self, predicate: &str) -> String {
        format!("rank {} {predicate} ({})", self.rank, self.place())
    }

    /// The same sentence about each of the first few of `ranks`.
    pub(crate) fn each_who<'a>(
        ranks: impl ExactSizeIterator<Item = &'a Self>,
        predicate: &str,
    ) -> String {
        const MAX_NAMED: usize = 4;
        let unnamed = ranks.len().saturating_sub(MAX_NAMED);
        let named = ranks.take(MAX_NAMED).map(|rank| rank.who(predicate));
        let rest = (unnamed > 0).then(|| format!("so with {unnamed} more"));
        named.chain(rest).collect::<Vec<_>>().join(", and ")
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "rank {} of {} ({})", self.rank, self.ranks, self.place())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_is_named_with_its_host_and_gpu_and_a_crowd_is_cut_short() {
        let rank = |rank| Identity {
            host: "n7".into(),
            gpu: Some(GpuIdentity {
                capability: 0,
                ordinal: 3,
                bus_id: "0000:5d:00.0".into(),
                uuid: [0; 16],
            }),
            ..Identity::in_job(rank, 64)
        };
        let place = "(host n7, GPU 3 at 0000:5d:00.0)";
        assert_eq!(rank(59).to_string(), format!("rank 59 of 64 {place}"));
        let crowd: Vec<_> = (8..15).map(rank).collect();
        let report = Identity::each_who(crowd.iter(), "is late");
        assert!(report.ends_with(&format!("rank 11 is late {place}, and so with 3 more")));
    }
}
