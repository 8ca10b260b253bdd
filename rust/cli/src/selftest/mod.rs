//! `te-overlap selftest`: runs each operation on real ranks, and checks every element.

mod case;

use std::io;
use std::time::Duration;

use clap::ValueEnum;
use itertools::{Itertools, iproduct};
use serde::{Deserialize, Serialize};
use te_overlap::check::{Batch, Key, Tally, pause};
use te_overlap::{Bootstrap, DeviceKind, Result};
use te_overlap_plan::Transport;

use crate::host_memory;
use crate::options::{Cuts, Type, name_of, positive, share_out};
use crate::output::{self, Outcome, row};
use crate::ranks::{Launcher, Peers, own_arguments, serve};
use crate::rig::Rig;
use case::{Case, Op};

/// Calls between two host synchronisations, at most.
const BATCH: usize = 16;
/// How long one rank after another waits before it reads its results.
const PAUSE: Duration = Duration::from_millis(2);

/// Run a tensor-parallel MLP and each operation on several ranks, and check every element
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    launcher: Launcher,

    /// The operations to run
    #[arg(long, value_delimiter = ',', default_value = "all")]
    op: Vec<Op>,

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

/// What a rank reports after each batch.
#[derive(Serialize, Deserialize)]
pub struct Finding {
    /// An index into the cases.
    case: usize,
    calls: usize,
    pub tally: Tally,
    pub device: String,
    pub path: String,
    pub multicasts: bool,
    /// The ways that were tried first, and why each failed.
    pub declined: Vec<(String, String)>,
}

impl Args {
    fn cases(&self) -> Vec<Case> {
        let ops = self.op.iter().flat_map(|op| match op {
            Op::All => &Op::value_variants()[1..],
            _ => std::slice::from_ref(op),
        });
        let all = iproduct!(&self.dtype, ops, &self.cuts);
        let cases = all.map(|(&dtype, &op, &cuts)| Case::new(op, dtype, cuts));
        cases.unique().collect()
    }

    /// A rank's part: makes and checks every case's calls, and reports after each batch.
    fn work(&self, sizes: [usize; 3], peers: &mut Peers) -> Result<()> {
        let needs_gemm = self.op.iter().any(|&op| op != Op::ExternalAg);
        let rig = Rig::new(peers, needs_gemm, |device| device)?;
        let stream = rig.device.create_stream(0)?;
        let device = match rig.device.info() {
            info if info.kind == DeviceKind::Host => "host (CPU threads; no GPU is used)".into(),
            info => format!("{} ({})", info.kind, info.name),
        };
        for (index, case) in self.cases().iter().enumerate() {
            let exercise = case.exercise(&rig, peers, sizes)?;
            let call = |number| exercise.call(Key(index as u64).and(number), stream.stream());
            for first in (1..=self.calls).step_by(BATCH) {
                let calls = BATCH.min(self.calls + 1 - first);
                let mut batch = Batch::new(&*rig.device, (first..first + calls).map(call))?;
                batch.queue(|offset, stream| {
                    exercise.queue(&*rig.gemm, stream)?;
                    match (first + offset) % peers.ranks() == peers.rank() {
                        true => pause(&*rig.device, stream, PAUSE),
                        false => Ok(()),
                    }
                })?;
                let path = exercise.object().path();
                peers.report(&Finding {
                    case: index,
                    calls,
                    tally: rig.finish(batch, first)?,
                    device: device.clone(),
                    path: path.to_string(),
                    multicasts: path.transport == Transport::Multicast,
                    declined: path.declined.clone(),
                })?;
            }
        }
        peers.barrier()
    }

    /// Prints the table, and returns whether every call was made and right.
    fn print(&self, [rows, cols, width]: [usize; 3], findings: &[Finding]) -> io::Result<bool> {
        let ranks = self.launcher.ranks;
        let all =
            |field: fn(&Finding) -> &str| findings.iter().map(field).sorted().dedup().join("; ");
        let sizes = format!("{rows} tokens, hidden {cols}, ffn {}", width * ranks);
        let mut heading = vec![
            row!["device", all(|finding| &finding.device)],
            row!["path", all(|finding| &finding.path)],
            row!["ranks", ranks],
            row!["sizes", sizes],
        ];
        for (way, why) in &findings[0].declined {
            heading.push(row![format!("no {way}"), why]);
        }

        let titles = ["operation", "type", "cuts", "calls", "elements", "result"];
        let mut lines = vec![titles.map(String::from)];
        let mut passed = true;
        for (index, case) in self.cases().iter().enumerate() {
            let (mut tally, mut calls) = (Tally::default(), 0);
            for finding in findings.iter().filter(|finding| finding.case == index) {
                tally.add(finding.tally.clone());
                calls += finding.calls;
            }
            let result = match &tally.first_wrong {
                Some(first) => format!("{} WRONG; {first}", tally.wrong),
                None if calls < self.calls * ranks => "not finished".into(),
                None => "exact".into(),
            };
            passed &= tally.wrong == 0 && calls == self.calls * ranks;
            let (op, dtype) = (name_of(&case.op), name_of(&case.dtype));
            let cuts = case.cuts.as_ref().map_or("-".into(), name_of);
            lines.push(row![op, dtype, cuts, calls / ranks, tally.elements, result]);
        }
        output::print(&(output::table(heading) + "\n" + &output::table(lines)))?;
        Ok(passed)
    }
}

pub fn run(args: &Args) -> Outcome {
    let (ranks, cases) = (args.launcher.ranks, args.cases());
    let share = |name, given| share_out(name, given, 128, ranks);
    let (rows, width) = (share("--tokens", args.tokens)?, share("--ffn", args.ffn)?);
    let sizes = [ranks * rows, args.hidden, width];
    if let Some(rank) = args.launcher.as_rank {
        return serve(rank, ranks, |peers| args.work(sizes, peers));
    }
    for case in &cases {
        let bytes = ranks as f64 * case.min_host_bytes(sizes, ranks, args.calls.min(BATCH));
        host_memory::check(bytes, "--tokens, --hidden, --ffn, --ranks or --calls")?;
    }

    let bar = output::progress("selftest", cases.len() * args.calls * ranks);
    let mut findings = Vec::new();
    let keep = |_, finding: Finding| {
        bar.inc(finding.calls as u64);
        findings.push(finding);
    };
    let outcome = args.launcher.run(&own_arguments(), &[], keep);
    drop(bar);
    let passed = !findings.is_empty() && args.print(sizes, &findings)?;
    outcome?;
    output::verdict(passed, "")
}
