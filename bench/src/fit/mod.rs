//! Fits the cost model's constants to timings of shapes that no row of the benchmark has.
//!
//! GEMMs give the GPU's rates and the costs of its tiles. With those fixed, whole calls under many
//! schedules give the costs of copies and signals. Each stage starts from the middle of each
//! constant's range, and minimises the logarithms of predicted over measured time.

mod minimise;
pub mod shapes;

use serde::{Deserialize, Serialize};
use te_overlap_plan::{Fit, Hardware, Operation, Plan, Problem, Schedule, Timeline};

use crate::case::{Dtype, Op};
use crate::stats::mean_error;
use minimise::{Unknown, minimise};

/// What `--fit` measures.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "suite", rename = "fit")]
pub struct Timings {
    pub card: String,
    pub sms: usize,
    pub link_gbps: f64,
    pub gemms: Vec<GemmTiming>,
    pub calls: Vec<CallTiming>,
    pub errors: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GemmTiming {
    pub rows: usize,
    pub m: usize,
    pub k: usize,
    pub dtype: Dtype,
    pub us: f64,
}

/// A bf16 call of the ring suite.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CallTiming {
    pub op: Op,
    pub rank: usize,
    pub ranks: usize,
    pub rows: usize,
    pub m: usize,
    pub k: usize,
    pub schedule: Schedule,
    pub us: f64,
}

/// The means of |predicted / measured - 1|.
#[derive(Debug)]
pub struct Errors {
    pub gemms: f64,
    pub calls: f64,
}

#[rustfmt::skip]
const OF_GEMMS: [Unknown; 7] = [
    Unknown { field: |fit| &mut fit.sm_gflops, range: 300.0..=40_000.0 },
    Unknown { field: |fit| &mut fit.memory_gbps, range: 200.0..=20_000.0 },
    Unknown { field: |fit| &mut fit.overheads.tile_bytes, range: 10.0..=3000.0 },
    Unknown { field: |fit| &mut fit.overheads.tile_edge, range: 1.0..=100.0 },
    Unknown { field: |fit| &mut fit.overheads.idle_loss, range: 0.25..=1.0 },
    Unknown { field: |fit| &mut fit.overheads.unpaired, range: 1.0..=1.2 },
    Unknown { field: |fit| &mut fit.overheads.kernel_us, range: 0.5..=15.0 },
];

#[rustfmt::skip]
const OF_CALLS: [Unknown; 6] = [
    Unknown { field: |fit| &mut fit.overheads.copy_us, range: 0.5..=15.0 },
    Unknown { field: |fit| &mut fit.overheads.batched_us, range: 0.1..=10.0 },
    Unknown { field: |fit| &mut fit.overheads.hop_us, range: 0.1..=10.0 },
    Unknown { field: |fit| &mut fit.overheads.signal_step_us, range: 0.1..=10.0 },
    Unknown { field: |fit| &mut fit.overheads.signal_peer_us, range: 0.1..=10.0 },
    Unknown { field: |fit| &mut fit.overheads.lower_us, range: 0.1..=10.0 },
];

impl Timings {
    /// Refuses timings that are too few to fit, or that no GPU could have given.
    pub fn check(&self) -> Result<(), String> {
        let sized = |sizes: [usize; 3], us: f64| {
            us > 0.0 && sizes.iter().all(|size| (1..=1 << 20).contains(size))
        };
        let gemm_fits = |gemm: &GemmTiming| sized([gemm.rows, gemm.m, gemm.k], gemm.us);
        let call_fits = |call: &CallTiming| {
            sized([call.rows, call.m, call.k], call.us)
                && (2..=128).contains(&call.ranks)
                && call.rank < call.ranks
                && call.schedule.suits(&call.problem())
        };
        if self.gemms.len() < OF_GEMMS.len() || self.calls.len() < OF_CALLS.len() {
            Err("there are fewer timings than constants to fit".to_owned())
        } else if self.sms == 0 || self.link_gbps <= 0.0 {
            Err("the GPU has no SMs, or the link no speed".to_owned())
        } else if !self.gemms.iter().all(gemm_fits) || !self.calls.iter().all(call_fits) {
            Err("a timing to fit has an impossible shape, schedule or time".to_owned())
        } else {
            Ok(())
        }
    }

    /// The constants that explain these timings best, to three digits. They must pass `check`.
    pub fn fit(&self) -> Fit {
        // Every field is among the unknowns, so nothing of the built-in fit is left.
        let fit = minimise(Fit::H100, &OF_GEMMS, |fit| loss(&self.gemm_ratios(fit)));
        minimise(fit, &OF_CALLS, |fit| loss(&self.call_ratios(fit)))
    }

    pub fn errors_of(&self, fit: &Fit) -> Errors {
        Errors {
            gemms: mean_error(self.gemm_ratios(fit)).unwrap_or(0.0),
            calls: mean_error(self.call_ratios(fit)).unwrap_or(0.0),
        }
    }

    fn hardware(&self, fit: &Fit) -> Hardware {
        let mut hardware = fit.apply(Hardware::H100).with_link_gbps(self.link_gbps);
        hardware.sms = self.sms;
        hardware
    }

    fn gemm_ratios(&self, fit: &Fit) -> Vec<f64> {
        let hardware = self.hardware(fit);
        let ratio = |gemm: &GemmTiming| {
            hardware.gemm_us(gemm.rows, gemm.m, gemm.k, gemm.dtype.bytes()) / gemm.us
        };
        self.gemms.iter().map(ratio).collect()
    }

    fn call_ratios(&self, fit: &Fit) -> Vec<f64> {
        let hardware = self.hardware(fit);
        let ratio = |call: &CallTiming| {
            let plan = Plan::new(&call.problem(), call.schedule.clone(), &hardware);
            Timeline::of(&plan, &hardware).total_us / call.us
        };
        self.calls.iter().map(ratio).collect()
    }
}

/// Least squares for errors within the noise, and least magnitudes beyond it. For one shape in ten
/// cuBLASLt picks a kernel that is a fifth slower, and squares would bend the model towards those.
fn loss(ratios: &[f64]) -> f64 {
    const NOISE: f64 = 0.01;
    let of_one = |ratio: &f64| ratio.ln().hypot(NOISE) - NOISE;
    ratios.iter().map(of_one).sum()
}

impl CallTiming {
    fn problem(&self) -> Problem {
        let operation = match self.op {
            Op::Gather => Operation::GatherGemm,
            Op::Scatter => Operation::GemmScatter,
            Op::Reduce => Operation::GemmAllReduce,
        };
        Problem::bf16(operation, self.rank, self.ranks, self.rows, self.m, self.k)
    }
}

#[cfg(test)]
mod tests;
