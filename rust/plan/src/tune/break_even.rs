//! From how many rows on overlap is faster than a collective and its GEMM one after the other.

use crate::cost::{Hardware, Timeline};
use crate::plan::Plan;
use crate::problem::Problem;

/// No call is expected to have more rows.
const MAX_ROWS: usize = 1 << 24;
/// What overlap must be predicted to save. Near the break-even a call can take about this much longer than
/// the model says, and it costs more CPU time too.
const MIN_GAIN_US: f64 = 20.0;

impl Problem {
    /// The fewest rows, to within a quarter, with which it is expected to gain by overlap. The
    /// collective that it competes with is a single copy between two kernels, with no signal and no
    /// sum. Its own `rows` and `rank` play no part, so ranks that agree on the rest get one answer.
    pub fn break_even_rows(&self, hardware: &Hardware) -> usize {
        let start_us = hardware.overheads.copy_us + 2.0 * hardware.overheads.hop_us;
        let gains = |&rows: &usize| {
            let problem = Self {
                rank: 0,
                rows,
                ..*self
            };
            let times = Timeline::of(&Plan::best(&problem, hardware), hardware);
            times.total_us + MIN_GAIN_US < times.gemm_us + times.link_us + start_us
        };
        // Slots of 4, 5, 6 and 7 times a power of two, from four rows up.
        let slots = (0..).flat_map(|power| (4..8).map(move |factor: usize| factor << power));
        let tried = slots.map(|slot| slot * self.ranks);
        (tried.take_while(|&rows| rows < MAX_ROWS).find(gains)).unwrap_or(MAX_ROWS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::Operation::{self, GatherGemm, GemmAllReduce, GemmScatter};

    fn rows(operation: Operation, rank: usize, mk: [usize; 2], link_gbps: f64) -> usize {
        let problem = Problem::bf16(operation, rank, 8, 8 + rank, mk[0], mk[1]);
        problem.break_even_rows(&Hardware::H100.with_link_gbps(link_gbps))
    }

    #[test]
    fn all_ranks_agree_and_a_wider_weight_gains_sooner() {
        for (operation, wide, narrow) in [
            (GatherGemm, [7168, 8192], [1024, 8192]),
            (GemmScatter, [8192, 3584], [8192, 1024]),
            (GemmAllReduce, [8192, 3584], [8192, 1024]),
        ] {
            let least = rows(operation, 0, wide, 370.0);
            assert!((257..8192).contains(&least), "{operation}: {least}");
            assert_eq!(rows(operation, 5, wide, 370.0), least);
            assert!(rows(operation, 0, narrow, 370.0) > least);
        }
    }
}
