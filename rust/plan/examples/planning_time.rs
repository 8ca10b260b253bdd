//! How much CPU time a call spends on its plan when its length is new.
//!
//! ```text
//! cargo run --release -p te-overlap-plan --example planning_time
//! ```
//!
//! It plans and checks, as a release build does, every length from 1024 to 32768 tokens in steps of
//! 136 for Llama 70B's MLP and attention on 8 ranks. Each length counts with the least of a few tries, which leaves
//! out the machine's other work.

use std::time::{Duration, Instant};

use te_overlap_fused::{Form, SM90};
use te_overlap_plan::{Fusable, Hardware, Operation, Plan, Problem, Violation, check_bounds};

const RANKS: usize = 8;
const HIDDEN: usize = 8192;
/// A rank's shares of the MLP's width, and of the attention's.
const SHARES: [usize; 2] = [28672 / RANKS, 10240 / RANKS];
const TRIES: usize = 3;

fn time(problem: &Problem) -> Result<Duration, Violation> {
    let mut least = Duration::MAX;
    for _ in 0..TRIES {
        let start = Instant::now();
        check_bounds(&Plan::best(problem, &Hardware::H100))?;
        least = least.min(start.elapsed());
    }
    Ok(least)
}

fn main() -> Result<(), Violation> {
    for operation in Operation::ALL {
        let mut times = Vec::new();
        for share in SHARES {
            let (m, k) = match operation.sends_products() {
                true => (HIDDEN, share),
                false => (share, HIDDEN),
            };
            for (index, rows) in (1024..=32768).step_by(136).enumerate() {
                let mut problem = Problem::bf16(operation, index % RANKS, RANKS, rows, m, k);
                let (kernel, result_bytes, forced) = ((SM90.kernel)(Form::KMajor), 2, false);
                problem.fusable = Some(Fusable {
                    kernel,
                    result_bytes,
                    spared_bytes: 0,
                    forced,
                });
                times.push(time(&problem)?);
            }
        }
        times.sort();
        let (median, worst) = (times[times.len() / 2], times[times.len() - 1]);
        println!("{operation:<20} median {median:>8.0?}, worst {worst:>8.0?}");
    }
    Ok(())
}
