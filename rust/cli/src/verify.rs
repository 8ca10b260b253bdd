//! `te-overlap verify`: proves the plans of a group free of races, deadlocks and misplaced rows.

use clap::ValueEnum;
use itertools::iproduct;
use te_overlap_plan::{Plan, Problem, verify, verify_interleaved};

use crate::options::{Cuts, name_of};
use crate::output::{self, Outcome, row};
use crate::plan::{Model, Op, Way, plan_for};

/// Check all ranks' plans for races, deadlocks and misplaced rows, over three calls in a row
#[derive(clap::Args)]
pub struct Args {
    /// The operations to check
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "ring-ag,ring-rs,bulk-ag,bulk-rs,external-ag,all-reduce"
    )]
    op: Vec<Op>,

    #[command(flatten)]
    model: Model,

    /// Where to cut the GEMMs
    #[arg(long, default_value = "auto")]
    cuts: Cuts,
}

pub fn run(args: &Args) -> Outcome {
    let (model, ways) = (&args.model, Way::value_variants());
    let hardware = model.hardware()?;
    let bar = output::progress("verify", args.op.len() * ways.len());
    let mut lines = vec![row!["operation", "transport", "steps", "result"]];
    let mut passed = true;
    for (op, way) in iproduct!(&args.op, ways) {
        let plans_of = |op| -> anyhow::Result<Vec<Plan>> {
            let problem = model.problem(op, *way)?;
            let plan = |rank| plan_for(&Problem { rank, ..problem }, args.cuts, &hardware);
            Ok((0..model.ranks).map(plan).collect())
        };
        let plans = plans_of(*op)?;
        let steps: usize = plans.iter().map(|it| it.steps.len()).sum();
        let calls = [plans.as_slice(); 3];
        let verdict = if plans[0].problem.operation.is_bulk() {
            // The first call is begun, crossed by another object's sum, and then finished.
            let orders = vec![vec![0, 1, 1, 0]; model.ranks];
            verify_interleaved(&[&calls, &[&plans_of(Op::BulkRs)?]], &orders)
        } else {
            verify(&calls)
        };
        passed &= verdict.is_ok();
        let result = verdict.map_or_else(|it| it.to_string(), |()| "ok".into());
        lines.push(row![name_of(op), name_of(way), steps, result]);
        bar.inc(1);
    }
    drop(bar);
    output::print(&output::table(lines))?;
    output::verdict(passed, &format!(" with --ranks {}", model.ranks))
}
