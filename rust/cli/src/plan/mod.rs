//! `te-overlap plan`: one rank's steps for one call, with the times that the cost model predicts.

mod links;
mod svg;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::ValueEnum;
use te_overlap::DType;
use te_overlap_fused::{Form, SM90};
use te_overlap_plan::{
    Fusable, Hardware, LocalWork, Operation, Plan, Problem, Scales, Schedule, Timeline, Transport,
};

use crate::options::{Cuts, Type, name_of, positive, share_out};
use crate::output::{self, Outcome};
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

#[derive(Clone, Copy, ValueEnum)]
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
    pub fn hardware(&self) -> Result<Hardware, String> {
        self.links.hardware(self.ranks)
    }

    /// Rank 0's problem.
    pub fn problem(&self, op: Op, way: Way) -> Result<Problem, String> {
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
        let (plain, dtype) = (
            Problem::bf16(operation, 0, self.ranks, rows, m, k),
            DType::from(self.dtype),
        );
        // An all-reduce gives the type that travels, and no sum is FP8.
        let fp8_travels = dtype.is_fp8() && operation != Operation::GemmAllReduce;
        let travels = if dtype.is_fp8() && !fp8_travels {
            DType::Bf16
        } else {
            dtype
        };
        let is_aligned = [k * dtype.size(), 2 * m]
            .iter()
            .all(|bytes| bytes.is_multiple_of(16));
        let may_fuse = self.gemm != GemmKind::Library && dtype != DType::F32 && is_aligned;
        let fusable = may_fuse.then_some(Fusable {
            kernel: (SM90.kernel)(Form::KMajor),
            result_bytes: 2,
            forced: self.gemm == GemmKind::Fused,
        });
        Ok(Problem {
            fusable,
            transport: [Transport::Copies, Transport::Multicast, Transport::Messages][way as usize],
            row_bytes: self.hidden * travels.size(),
            operand_bytes: dtype.size(),
            scales: if fp8_travels {
                operation.per_tensor_scales()
            } else {
                Scales::None
            },
            local: LocalWork {
                in_place: plain.local.in_place && !fp8_travels,
                side_gemm_rows: if matches!(op, Op::ExternalAg) {
                    0
                } else {
                    rows
                },
                ..plain.local
            },
            ..plain
        })
    }
}

pub fn plan_for(problem: &Problem, cuts: Cuts, hardware: &Hardware) -> Plan {
    match cuts {
        Cuts::Auto => Plan::best(problem, hardware),
        Cuts::Finest => Plan::new(problem, Schedule::finest(problem, hardware), hardware),
    }
}

fn steps(plan: &Plan, timeline: &Timeline) -> String {
    let titles = ["step", "lane", "start us", "  end us", "after", "action"].map(String::from);
    let line = |(index, step): (usize, &te_overlap_plan::Step)| {
        let after: Vec<_> = step.after.iter().map(usize::to_string).collect();
        [
            format!("{index:>4}"),
            step.lane.to_string(),
            format!("{:>8.1}", timeline.spans[index].start),
            format!("{:>8.1}", timeline.spans[index].end),
            after.join(","),
            step.action.to_string(),
        ]
    };
    output::table(
        [titles]
            .into_iter()
            .chain(plan.steps.iter().enumerate().map(line)),
    )
}

pub fn run(args: &Args) -> Outcome {
    let (model, rank) = (&args.model, args.rank);
    if rank >= model.ranks {
        return Err(format!("there is no --rank {rank} among {} ranks", model.ranks).into());
    }
    let problem = Problem {
        rank,
        ..model.problem(args.op, args.transport)?
    };
    let hardware = model.hardware()?;
    let plan = plan_for(&problem, args.cuts, &hardware);
    let timeline = Timeline::of(&plan, &hardware);

    let Problem {
        operation,
        ranks,
        rows,
        m,
        k,
        ..
    } = problem;
    let sizes = match args.op {
        Op::ExternalAg => format!("[{rows}, {k}]"),
        _ => format!("[{rows}, {k}] x [{k}, {m}]"),
    };
    let heading = [
        format!(
            "{operation}, rank {rank} of {ranks}: {sizes} in {}",
            name_of(&model.dtype)
        ),
        format!(
            "Predicted by the cost model for an H100 and {}; not measured",
            hardware.describe_link()
        ),
    ];
    if let Some(path) = &args.svg {
        let written = fs::write(path, svg::render(&plan, &timeline, &heading));
        written.map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    }

    let time =
        |name: &str, us: f64, note: &str| [name.into(), format!("{us:>8.1} us"), note.into()];
    let (floor, total) = (timeline.floor_us(), timeline.total_us);
    let ratio = if floor > 0.0 {
        format!("{:.2} x the floor", total / floor)
    } else {
        String::new()
    };
    let totals = output::table([
        time("GEMM", timeline.gemm_us, "alone, in one piece"),
        time("link", timeline.link_us, "all transfers, back to back"),
        time("floor", floor, "the longer of those"),
        time("total", total, &ratio),
    ]);
    let (heading, steps) = (heading.join("\n"), steps(&plan, &timeline));
    output::print(&format!("{heading}\n\n{steps}\n{totals}"))?;
    Ok(ExitCode::SUCCESS)
}
