//! `te-overlap plan`: one rank's steps for one call, with the times that the cost model predicts.

mod links;
mod svg;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use itertools::Itertools;
use te_overlap::DType;
use te_overlap_fused::{Form, SM90};
use te_overlap_plan::{Fusable, Hardware, Operation, Plan, Problem, Schedule, Timeline, Transport};

use crate::options::{Cuts, Type, name_of, positive, share_out};
use crate::output::{self, Outcome, row};
use crate::ranks::rank_count;
use links::Links;
pub use links::topology_of;

/// Print the plan for a call, with predicted times
#[derive(clap::Args)]
pub struct Args {
    /// The operation
    #[arg(long)]
    op: Op,

    #[command(flatten)]
    model: Model,

    /// Whose plan to print
    #[arg(long, default_value_t = 0)]
    rank: usize,

    /// How data travels
    #[arg(long, default_value = "copies")]
    transport: Way,

    /// Where to cut the GEMM
    #[arg(long, default_value = "auto")]
    cuts: Cuts,

    /// Also draw the timeline
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

/// An MLP on a group of H100s.
#[derive(clap::Args)]
pub struct Model {
    /// The size of the group
    #[arg(long, default_value_t = 8, value_parser = rank_count())]
    pub ranks: usize,

    /// Rows of the gathered activations [default: 1024 a rank]
    #[arg(long, value_parser = positive())]
    tokens: Option<usize>,

    /// Their width
    #[arg(long, default_value_t = 8192, value_parser = positive())]
    hidden: usize,

    /// The GEMM's other width, which the ranks share out [default: 3584 a rank]
    #[arg(long, value_parser = positive())]
    ffn: Option<usize>,

    /// The type of the GEMM's inputs and of what travels
    #[arg(long, default_value = "bf16")]
    dtype: Type,

    /// What runs the GEMM, as with TE_OVERLAP_GEMM
    #[arg(long, default_value = "auto")]
    gemm: GemmKind,

    #[command(flatten)]
    links: Links,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum GemmKind {
    /// Whichever the cost model expects to be faster
    Auto,
    /// A library's, in pieces
    Library,
    /// te-overlap's own kernel wherever it applies
    Fused,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Op {
    RingAg,
    RingRs,
    /// The same plan as ring-rs
    PipelineRs,
    BulkAg,
    BulkRs,
    ExternalAg,
    AllReduce,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Way {
    /// Copies between mapped buffers
    Copies,
    /// As copies, and an all-gather sends once
    Multicast,
    /// Sends and receives
    Nccl,
}

impl Model {
    pub fn hardware(&self) -> Result<Hardware> {
        self.links.hardware(self.ranks)
    }

    /// Rank 0's problem.
    pub fn problem(&self, op: Op, way: Way) -> Result<Problem> {
        let operation = match op {
            Op::RingAg => Operation::GatherGemm,
            Op::RingRs | Op::PipelineRs => Operation::GemmScatter,
            Op::BulkAg | Op::ExternalAg => Operation::BulkGather,
            Op::BulkRs => Operation::BulkScatter,
            Op::AllReduce => Operation::GemmAllReduce,
        };
        let rows = self.ranks * share_out("--tokens", self.tokens, 1024, self.ranks)?;
        let width = share_out("--ffn", self.ffn, 3584, self.ranks)?;
        let (m, k) = match operation.sends_products() {
            true => (self.hidden, width),
            false => (width, self.hidden),
        };
        let dtype = DType::from(self.dtype);
        let mut problem = Problem::bf16(operation, 0, self.ranks, rows, m, k);
        problem.transport =
            [Transport::Copies, Transport::Multicast, Transport::Messages][way as usize];
        problem.operand_bytes = dtype.size();
        problem.row_bytes = self.hidden * dtype.size();
        if dtype.is_fp8() && operation == Operation::GemmAllReduce {
            // An all-reduce gives the type that travels, and no sum is FP8.
            problem.row_bytes = self.hidden * DType::Bf16.size();
        } else if dtype.is_fp8() {
            (problem.scales, problem.local.in_place) = (operation.per_tensor_scales(), false);
        }
        problem.local.side_gemm_rows = if op == Op::ExternalAg { 0 } else { rows };
        let is_aligned = (k * dtype.size()).is_multiple_of(16) && (2 * m).is_multiple_of(16);
        let may_fuse = self.gemm != GemmKind::Library && dtype != DType::F32 && is_aligned;
        problem.fusable = may_fuse.then_some(Fusable {
            kernel: (SM90.kernel)(Form::KMajor),
            result_bytes: 2,
            spared_bytes: 0,
            forced: self.gemm == GemmKind::Fused,
        });
        Ok(problem)
    }
}

pub fn plan_for(problem: &Problem, cuts: Cuts, hardware: &Hardware) -> Plan {
    match cuts {
        Cuts::Auto => Plan::best(problem, hardware),
        Cuts::Finest => Plan::new(problem, Schedule::finest(problem, hardware), hardware),
    }
}

fn steps(plan: &Plan, timeline: &Timeline) -> String {
    let titles = ["step", "lane", "start us", "  end us", "after", "action"];
    let mut lines = vec![titles.map(String::from)];
    for (index, (step, span)) in plan.steps.iter().zip(&timeline.spans).enumerate() {
        let [start, end] = [span.start, span.end].map(|us| format!("{us:>8.1}"));
        let (index, after) = (format!("{index:>4}"), step.after.iter().join(","));
        lines.push(row![index, step.lane, start, end, after, step.action]);
    }
    output::table(lines)
}

pub fn run(args: &Args) -> Outcome {
    let (model, rank, ranks) = (&args.model, args.rank, args.model.ranks);
    ensure!(
        rank < ranks,
        "there is no --rank {rank} among {ranks} ranks"
    );
    let mut problem = model.problem(args.op, args.transport)?;
    problem.rank = rank;
    let hardware = model.hardware()?;
    let plan = plan_for(&problem, args.cuts, &hardware);
    let timeline = Timeline::of(&plan, &hardware);

    let (operation, Problem { rows, m, k, .. }) = (problem.operation, problem);
    let sizes = match args.op {
        Op::ExternalAg => format!("[{rows}, {k}]"),
        _ => format!("[{rows}, {k}] x [{k}, {m}]"),
    };
    let (dtype, link) = (name_of(&model.dtype), hardware.describe_link());
    let heading = [
        format!("{operation}, rank {rank} of {ranks}: {sizes} in {dtype}"),
        format!("Predicted by the cost model for an H100 and {link}; not measured"),
    ];
    if let Some(path) = &args.svg {
        let written = fs::write(path, svg::render(&plan, &timeline, &heading));
        written.context(format!("cannot write {}", path.display()))?;
    }

    let time = |name: &str, us: f64, note: &str| row![name, format!("{us:>8.1} us"), note];
    let (floor, total) = (timeline.floor_us(), timeline.total_us);
    let ratio = (floor > 0.0).then(|| format!("{:.2} x the floor", total / floor));
    let totals = output::table([
        time("GEMM", timeline.gemm_us, "alone, in one piece"),
        time("link", timeline.link_us, "all transfers, back to back"),
        time("floor", floor, "the longer of those"),
        time("total", total, &ratio.unwrap_or_default()),
    ]);
    let (heading, steps) = (heading.join("\n"), steps(&plan, &timeline));
    output::print(&format!("{heading}\n\n{steps}\n{totals}"))?;
    Ok(ExitCode::SUCCESS)
}
