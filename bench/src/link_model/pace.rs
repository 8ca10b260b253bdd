//! How long each copy of a call takes on the modelled link.

use std::collections::VecDeque;
use std::ffi::c_int;

use te_overlap_plan::{Action, Plan, Region};

/// The link in bytes of copies to the host: `Pace` of `bench/cpp/peer_link.h`, which fills it in.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Pace {
    pub link_gbps: f64,
    per_byte: f64,
    per_copy: f64,
    per_batched_copy: f64,
    skew: f64,
    shared: bool,
    pub queue_traffic: Option<unsafe extern "C" fn(bytes: usize, stream: usize) -> c_int>,
    pub queue_skew: Option<unsafe extern "C" fn(stream: usize) -> c_int>,
    /// Device memory for a copy that outgrows its own source, and its size.
    pub spare_source: usize,
    pub spare_bytes: usize,
}

/// A shorter copy, such as that of a scale, takes only the time to start it.
pub const MIN_PACED_BYTES: usize = 256;

/// Where a copy stands among those that are queued together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    First,
    Batched,
}

/// Paces the call that is being queued.
#[derive(Default)]
pub struct Pacer {
    pub pace: Pace,
    /// For each of the call's remaining copies, how many places away its peer is.
    hops: VecDeque<usize>,
    /// Whether the call has yet to wait for its late peers.
    opening: bool,
    /// Whether the peers' last copies come from GEMMs, which are late too.
    ends_late: bool,
}

impl Pacer {
    /// Starts a call.
    pub fn follow(&mut self, plan: &Plan) {
        self.hops.clear();
        self.opening = true;
        self.ends_late = plan.problem.operation.sends_products();
        // The plain link treats all copies alike, and must add nothing to a call's CPU time.
        if !self.pace.shared && self.pace.skew == 0.0 {
            return;
        }
        let mut note = |from: &Region, to: &Region| {
            let apart = from.rank.abs_diff(to.rank);
            if apart > 0 && !from.rows.is_empty() {
                self.hops.push_back(apart.min(plan.problem.ranks - apart));
            }
        };
        for step in &plan.steps {
            match &step.action {
                Action::Copy { from, to } => note(from, to),
                Action::Batch { copies } => copies.iter().for_each(|c| note(&c.from, &c.to)),
                _ => {}
            }
        }
    }

    /// True once in each call, for the signal that opens it.
    pub fn opens(&mut self) -> bool {
        std::mem::take(&mut self.opening)
    }

    /// The size of the copy to the host that stands for the call's next copy of `bytes`.
    #[allow(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "a size"
    )]
    pub fn next_copy(&mut self, bytes: usize, place: Place) -> usize {
        let (pace, hops) = (self.pace, self.hops.pop_front());
        if bytes < MIN_PACED_BYTES {
            return bytes;
        }
        let load = bytes * hops.filter(|_| pace.shared).unwrap_or(1);
        let fixed = match place {
            Place::First => pace.per_copy,
            Place::Batched => pace.per_batched_copy,
        };
        let is_late = self.ends_late && hops.is_some() && self.hops.is_empty();
        let skew = if is_late { pace.skew } else { 0.0 };
        (load as f64 * pace.per_byte + fixed + skew).ceil().max(1.0) as usize
    }
}

#[cfg(test)]
mod tests {
    use te_overlap_plan::{Hardware, Operation, Problem};

    use super::*;

    /// The three copies of a call at P = 4, each of 1000 bytes.
    fn copies(pace: Pace, operation: Operation) -> [usize; 3] {
        let problem = Problem::bf16(operation, 1, 4, 4, 64, 64);
        let mut pacer = Pacer {
            pace,
            ..Pacer::default()
        };
        pacer.follow(&Plan::best(&problem, &Hardware::H100));
        assert!(pacer.opens() && !pacer.opens());
        let sizes =
            [Place::First, Place::Batched, Place::First].map(|place| pacer.next_copy(1000, place));
        assert_eq!(pacer.next_copy(4, Place::First), 4);
        sizes
    }

    #[test]
    fn a_copy_pays_for_its_bytes_its_place_its_distance_and_late_peers() {
        let plain = Pace {
            per_byte: 0.125,
            ..Pace::default()
        };
        let shared = Pace {
            shared: true,
            ..plain
        };
        let harsh = Pace {
            per_copy: 1.0,
            per_batched_copy: 2.0,
            skew: 500.0,
            ..plain
        };
        assert_eq!(copies(plain, Operation::GemmScatter), [125; 3]);
        assert_eq!(copies(shared, Operation::GatherGemm), [125, 250, 125]);
        assert_eq!(copies(harsh, Operation::GatherGemm), [126, 127, 126]);
        assert_eq!(copies(harsh, Operation::GemmScatter), [126, 127, 626]);
    }
}
