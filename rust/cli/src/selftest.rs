//! `te-overlap selftest`: runs each operation on real ranks, and checks every element.

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use te_overlap::{DType, DeviceKind, Direction, Options, Result};

use crate::ranks::{self, Launcher, Peers};
use crate::workload::{Batch, Bulk, Call, Cuts, Exercise, External, Gather, Key, Mlp, Rig};
use crate::workload::{Scatter, Sizes, Tally, Type, widened};
use crate::{Outcome, output, positive};

/// Calls between two host synchronisations, at most.
const BATCH: usize = 16;
/// How long one rank after another falls behind.
const PAUSE: Duration = Duration::from_millis(2);

/// Run a tensor-parallel MLP and each operation on several ranks, and check every element
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    launcher: Launcher,

    /// The operations to run [default: all]
    #[arg(long, value_delimiter = ',')]
    op: Vec<Operation>,

    /// The types of the activations
    #[arg(long, value_delimiter = ',', default_value = "bf16")]
    dtype: Vec<Type>,

    /// Where to cut the GEMMs of the operations that cut them
    #[arg(long, value_delimiter = ',', default_value = "auto,finest")]
    cuts: Vec<Cuts>,

    /// Rows of the gathered activations [default: 128 a rank]
    #[arg(long, value_parser = positive())]
    tokens: Option<usize>,

    /// Their width
    #[arg(long, default_value_t = 256, value_parser = positive())]
    hidden: usize,

    /// The MLP's inner width, which the ranks share out [default: 128 a rank]
    #[arg(long, value_parser = positive())]
    ffn: Option<usize>,

    /// Calls of each operation, back to back
    #[arg(long, default_value_t = 8, value_parser = positive())]
    calls: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Operation {
    /// Ring all-gather and GEMM, then GEMM and ring reduce-scatter
    Mlp,
    RingAg,
    RingRs,
    PipelineRs,
    BulkAg,
    /// In place, and so in bf16 if the type is FP8
    BulkRs,
    /// In e4m3 unless the type is e5m2
    BulkRsFp8,
    ExternalAg,
}

/// A line of the table.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Case {
    pub operation: Operation,
    pub dtype: Type,
    /// `None` where no GEMM is cut.
    pub cuts: Option<Cuts>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub cases: Vec<Case>,
    pub sizes: Sizes,
    pub calls: usize,
}

/// What a rank reports after each batch.
#[derive(Serialize, Deserialize)]
pub struct Finding {
    case: usize,
    calls: usize,
    pub tally: Tally,
    pub device: String,
    pub path: String,
    /// The ways that were tried first, and why each failed.
    pub declined: Vec<(String, String)>,
}

impl Case {
    fn new(operation: Operation, dtype: Type, cuts: Cuts) -> Self {
        use Operation::{BulkRs, BulkRsFp8, Mlp, PipelineRs, RingAg, RingRs};
        let dtype = match (operation, DType::from(dtype).is_fp8()) {
            (BulkRs, true) => Type::Bf16,
            (BulkRsFp8, false) => Type::E4m3,
            _ => dtype,
        };
        let cuts = matches!(operation, Mlp | RingAg | RingRs | PipelineRs).then_some(cuts);
        Self {
            operation,
            dtype,
            cuts,
        }
    }

    /// Constructs its objects, together with the other ranks.
    pub fn exercise(
        &self,
        rig: &Rig,
        peers: &mut Peers,
        sizes: Sizes,
        key: Key,
    ) -> Result<Box<dyn Exercise>> {
        let (dtype, width) = (self.dtype.into(), sizes.width);
        let object = (
            self.cuts.unwrap_or(Cuts::Auto),
            &Options::new(sizes.rows, sizes.cols, dtype),
        );
        let gather = |peers: &mut Peers, result| {
            let object = rig.point_to_point(peers, object, Direction::AllGather)?;
            Gather::new(rig, object, key, width, result)
        };
        let scatter = |peers: &mut Peers| {
            let object = rig.point_to_point(peers, object, Direction::ReduceScatter)?;
            Scatter::new(rig, Rc::new(object), Key(!key.0), width)
        };
        Ok(match self.operation {
            Operation::Mlp => Box::new(Mlp(gather(peers, dtype)?, scatter(peers)?)),
            Operation::RingAg => Box::new(gather(peers, widened(dtype))?),
            Operation::RingRs => Box::new(scatter(peers)?),
            Operation::PipelineRs => Box::new(Scatter::new(
                rig,
                rig.collective(peers, object)?,
                key,
                width,
            )?),
            Operation::BulkAg => Box::new(Bulk::gather(
                rig,
                rig.collective(peers, object)?,
                key,
                width,
            )?),
            Operation::BulkRs | Operation::BulkRsFp8 => Box::new(Bulk::scatter(
                rig,
                rig.collective(peers, object)?,
                key,
                width,
            )?),
            Operation::ExternalAg => Box::new(External(rig.collective(peers, object)?)),
        })
    }
}

impl Args {
    fn job(&self) -> std::result::Result<Job, String> {
        let ranks = self.launcher.ranks;
        let share = |name, given| crate::share_out(name, given, 128, ranks);
        let sizes = Sizes {
            rows: ranks * share("--tokens", self.tokens)?,
            cols: self.hidden,
            width: share("--ffn", self.ffn)?,
        };
        let all = <Operation as clap::ValueEnum>::value_variants();
        let operations = if self.op.is_empty() { all } else { &self.op };
        let mut cases = Vec::new();
        for &dtype in &self.dtype {
            for &operation in operations {
                for case in self.cuts.iter().map(|&it| Case::new(operation, dtype, it)) {
                    if !cases.contains(&case) {
                        cases.push(case);
                    }
                }
            }
        }
        let calls = self.calls;
        Ok(Job {
            cases,
            sizes,
            calls,
        })
    }
}

/// A rank's part.
pub fn work(job: &Job, peers: &mut Peers) -> Result<()> {
    let rig = Rig::new(peers, |device| device)?;
    let stream = rig.device.create_stream(0)?;
    let device = match rig.device.info() {
        info if info.kind == DeviceKind::Host => "host (CPU threads; no GPU is used)".into(),
        info => format!("{} ({})", info.kind, info.name),
    };
    for (index, case) in job.cases.iter().enumerate() {
        let key = Key(index as u64);
        let exercise = case.exercise(&rig, peers, job.sizes, key.and(0))?;
        let mut batch = Batch::new(&rig, [&*exercise], job.calls.min(BATCH))?;
        let call = |number| Call {
            exercise: &*exercise,
            number,
            key: key.and(number),
            stream: stream.stream(),
            pause: PAUSE * u32::from(number % rig.ranks == rig.rank),
        };
        for first in (1..=job.calls).step_by(BATCH) {
            let calls: Vec<_> = (first..=job.calls).take(BATCH).map(call).collect();
            let path = exercise.object().path();
            peers.report(&Finding {
                case: index,
                calls: calls.len(),
                tally: batch.run(&calls)?,
                device: device.clone(),
                path: path.to_string(),
                declined: path.declined.clone(),
            })?;
        }
    }
    peers.barrier()
}

pub fn run(args: &Args) -> Outcome {
    let (job, ranks) = (args.job()?, args.launcher.ranks);
    let bar = output::progress("selftest", job.cases.len() * job.calls * ranks);
    let mut findings = Vec::new();
    let order = ranks::Job::Selftest(job.clone());
    let outcome = args.launcher.run(&order, &[], |_, finding: Finding| {
        bar.inc(finding.calls as u64);
        findings.push(finding);
    });
    drop(bar);
    let (text, passed) = render(&job, ranks, &findings);
    if !findings.is_empty() {
        output::print(&text)?;
    }
    outcome?;
    output::print(if passed { "\nPassed.\n" } else { "\nFAILED.\n" })?;
    Ok(ExitCode::from(u8::from(!passed)))
}

/// The table, and whether every call was made and right.
fn render(job: &Job, ranks: usize, findings: &[Finding]) -> (String, bool) {
    let distinct = |words: BTreeSet<&str>| Vec::from_iter(words).join("; ");
    let Sizes { rows, cols, width } = job.sizes;
    let mut heading = vec![
        [
            "device".into(),
            distinct(findings.iter().map(|it| &*it.device).collect()),
        ],
        [
            "path".into(),
            distinct(findings.iter().map(|it| &*it.path).collect()),
        ],
        ["ranks".into(), ranks.to_string()],
        [
            "sizes".into(),
            format!("{rows} tokens, hidden {cols}, ffn {}", width * ranks),
        ],
    ];
    let declined = findings.first().map_or(&[][..], |it| &it.declined);
    heading.extend(
        declined
            .iter()
            .map(|(way, why)| [format!("no {way}"), why.clone()]),
    );

    let titles = ["operation", "type", "cuts", "calls", "elements", "result"];
    let (mut lines, mut passed) = (vec![titles.map(String::from)], true);
    for (index, case) in job.cases.iter().enumerate() {
        let (mut tally, mut calls) = (Tally::default(), 0);
        for finding in findings.iter().filter(|it| it.case == index) {
            tally.add(finding.tally.clone());
            calls += finding.calls;
        }
        let result = match &tally.first_wrong {
            Some(first) => format!("{} WRONG; {first}", tally.wrong),
            None if calls < job.calls * ranks => "not finished".into(),
            None => "exact".into(),
        };
        passed &= result == "exact";
        lines.push([
            crate::name_of(&case.operation),
            crate::name_of(&case.dtype),
            case.cuts.as_ref().map_or("-".into(), crate::name_of),
            (calls / ranks).to_string(),
            tally.elements.to_string(),
            result,
        ]);
    }
    (
        format!("{}\n{}", output::table(heading), output::table(lines)),
        passed,
    )
}
