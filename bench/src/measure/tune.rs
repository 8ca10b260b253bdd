//! Looks for the options with which stock TE runs a row fastest.
//!
//! Each candidate is an object of its own, and gets a few samples. The fastest of many noisy figures
//! is too good to be true, so whoever reports one measures the finalists afresh.

use super::contender::{Contender, Subject};
use crate::case::{Case, Mode};
use crate::record::Trial;
use crate::stats::median;
use crate::te_options::TeOptions;

pub const SAMPLES: u32 = 3;
const FINALISTS: usize = 2;

/// Times each of `candidates` briefly, up to the first that fails. The first must be the only object
/// that is open, so that each trial's index is that of its object.
pub fn screen(
    stock: &mut Contender,
    case: &Case,
    candidates: &[TeOptions],
    mode: Mode,
    rest_us: f64,
) -> Vec<Trial> {
    // All are constructed first, so that the GPU is as warm for one as for another.
    for options in &candidates[1..] {
        stock.open(case, *options);
    }
    let trial = |(index, &options)| {
        let candidate = Some(index);
        let reply = stock.time(Subject::Call { mode, candidate }, SAMPLES, rest_us)?;
        Some(Trial {
            options,
            measured_us: median(&reply.gpu_us)?,
            samples: reply.gpu_us.len(),
        })
    };
    (0..).zip(candidates).map_while(trial).collect()
}

/// The indices of the cheapest trials, apart from the default.
pub fn finalists(trials: &[Trial], cost: impl Fn(&Trial) -> f64) -> Vec<u32> {
    let mut others: Vec<(u32, &Trial)> = (0..).zip(trials).skip(1).collect();
    others.sort_by(|(_, a), (_, b)| cost(a).total_cmp(&cost(b)).then(a.by_time(b)));
    let cheapest = others.into_iter().take(FINALISTS);
    cheapest.map(|(index, _)| index).collect()
}
