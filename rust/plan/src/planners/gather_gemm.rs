//! All-gather, then GEMM.
//!
//! ```text
//! copy     | slot r+1 | slot r+2 | slot r+3 | ...
//! main   | GEMM r       | GEMM r+1   | GEMM r+2, r+3         | ...
//! ```
//!
//! The GEMMs follow the arrivals. Each takes as many neighbouring rows as the schedule says.

use super::{gather, providers};
use crate::builder::{Builder, Pace, START};
use crate::{Action, Lane, Schedule, Space};

pub(super) fn plan(builder: &mut Builder, schedule: &Schedule) {
    let pace = Pace::Urgent(builder.problem.block());
    let arrivals = gather::plan(builder, START, Space::Buffer, &schedule.gemms, pace);
    for rows in &schedule.gemms {
        let gemm = Action::Gemm {
            input: builder.own(Space::Buffer, rows.clone()),
            output: builder.own(Space::Output, rows.clone()),
        };
        builder.push(Lane::Main, &providers(&arrivals, rows), gemm);
    }
    if builder.problem.keep_copy {
        let all = 0..builder.problem.rows;
        let after = [vec![START], providers(&arrivals, &all)].concat();
        let from = builder.own(Space::Buffer, all.clone());
        builder.copy(&after, from, builder.own(Space::Copy, all));
    }
}
