//! What must apply once to the sum of all ranks' products, and so cannot be left to their GEMMs.
//!
//! ```text
//! main   | ... sum | add to the output | GELU |
//! ```

use crate::builder::Builder;
use crate::plan::{Action, Lane, StepId};
use crate::spaces::Space;

/// The sum is complete after step `summed`.
pub(super) fn plan(builder: &mut Builder, summed: StepId) {
    let problem = builder.problem;
    if problem.local.accumulate {
        let (addend, output) = (problem.all_of(Space::Addend), problem.all_of(Space::Output));
        builder.push(Lane::Main, &[summed], Action::Add { addend, output });
    }
    if problem.local.activate {
        let output = problem.all_of(Space::Output);
        builder.push(Lane::Main, &[summed], Action::Activate { output });
    }
}
