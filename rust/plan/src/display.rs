//! Plans as text.

use std::fmt::{self, Display, Formatter};

use crate::effects::{Flag, FlagKind};
use crate::fused::{FusedGemm, InputChunk};
use crate::plan::{Action, Lane, Phase, Plan, RowCopy};
use crate::problem::Operation;
use crate::schedule::Schedule;
use crate::spaces::Region;

impl Display for Operation {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.pad(match self {
            Self::GatherGemm => "ring all-gather",
            Self::GemmScatter => "reduce-scatter",
            Self::GemmAllReduce => "all-reduce",
            Self::BulkGather => "bulk all-gather",
            Self::BulkScatter => "bulk reduce-scatter",
        })
    }
}

fn lower_case(value: impl fmt::Debug) -> String {
    format!("{value:?}").to_lowercase()
}

impl Display for Lane {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.pad(&lower_case(self))
    }
}

impl Display for Phase {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.pad(&lower_case(self))
    }
}

impl Display for Region {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let (space, Self { rank, rows, .. }) = (lower_case(self.space), self);
        match &self.columns {
            Some(bytes) => write!(f, "{space}@{rank}[{rows:?}, bytes {bytes:?}]"),
            None => write!(f, "{space}@{rank}[{rows:?}]"),
        }
    }
}

impl Display for Flag {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Self { owner, kind, index } = self;
        match kind {
            FlagKind::Signal(phase) => write!(f, "rank {owner}'s {phase} flag at distance {index}"),
            FlagKind::Ready => write!(f, "ready flag {index}"),
            FlagKind::Stored => write!(f, "the count of tile group {index}"),
        }
    }
}

/// The tiles' width and the clusters, then the row blocks and columns of each tile group, with `!` if it
/// is urgent, then the row blocks and k blocks of each input chunk:
/// `fused 256 x 64: 8x32 8x16! 8x16; input chunks 4x8 4x56`.
impl Display for FusedGemm {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "fused {} x {}:", self.tiling.width, self.clusters)?;
        for group in &self.tile_groups {
            let mark = if group.urgent { "!" } else { "" };
            write!(f, " {}x{}{mark}", group.blocks.len(), group.columns.len())?;
        }
        if !self.input_chunks.is_empty() {
            write!(f, "; input chunks")?;
        }
        for InputChunk { blocks, k_blocks } in &self.input_chunks {
            write!(f, " {}x{}", blocks.len(), k_blocks.len())?;
        }
        f.write_str(if self.sums { " summed" } else { "" })
    }
}

impl Display for Action {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Start => write!(f, "start"),
            Self::Finish => write!(f, "finish"),
            Self::Signal {
                phase,
                distances,
                lowered,
            } => match (distances.is_empty(), lowered.is_empty()) {
                (true, _) => write!(f, "lower {phase} at distances {lowered:?}"),
                (_, true) => write!(f, "{phase} at distances {distances:?}"),
                _ => write!(f, "{phase} at distances {distances:?}, lower {lowered:?}"),
            },
            Self::Copy { copies } => {
                let each = |RowCopy { from, to }: &RowCopy| format!("{from} -> {to}");
                let each: Vec<_> = copies.iter().map(each).collect();
                write!(f, "copy {}", each.join(", "))
            }
            Self::Multicast { rows } => write!(f, "multicast buffer[{rows:?}]"),
            Self::Exchange {
                distance,
                send,
                receive,
            } => write!(f, "send {send}, receive {receive}, at distance {distance}"),
            Self::Gemm { input, output } => write!(f, "gemm {input} -> {output}"),
            Self::Fused { gemm, sum } => match sum {
                Some(output) => write!(f, "{gemm} -> {output}"),
                None => write!(f, "{gemm}"),
            },
            Self::SetReadyFlag { input_chunk } => write!(f, "set ready flag {input_chunk}"),
            Self::AwaitTiles { tile_group, tiles } => {
                write!(f, "await {tiles} tiles of tile group {tile_group}")
            }
            Self::RetryLaunch(_) => write!(f, "retry launch"),
            Self::SideGemm => write!(f, "the caller's gemm"),
            Self::Yield => write!(f, "yield"),
            Self::Sum {
                own,
                others,
                output,
            } => write!(f, "sum {own} and {others} of each other block -> {output}"),
            Self::CompareScales => write!(f, "compare the scales"),
            Self::Add { addend, output } => write!(f, "add {addend} to {output}"),
            Self::Activate { output } => write!(f, "gelu of {output}"),
        }
    }
}

/// The rows of each GEMM or the fused one, then the tail: `256 768 1024, tail 64 x 4`.
impl Display for Schedule {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let sizes = Vec::from_iter(self.gemms.iter().map(|rows| rows.len().to_string()));
        match &self.fused {
            Some(fused) if fused.beside_copies => write!(f, "{}, beside", fused.gemm)?,
            Some(fused) => write!(f, "{}", fused.gemm)?,
            None if sizes.is_empty() => return write!(f, "-"),
            None => write!(f, "{}", sizes.join(" "))?,
        }
        if self.tail.rows > 0 {
            write!(f, ", tail {} x {}", self.tail.rows, self.tail.peers)?;
        }
        Ok(())
    }
}

impl Display for Plan {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let problem = &self.problem;
        writeln!(
            f,
            "{}, rank {} of {}, {} rows; rows in each GEMM: {}",
            problem.operation, problem.rank, problem.ranks, problem.rows, self.schedule
        )?;
        for (index, step) in self.steps.iter().enumerate() {
            write!(f, "{index:>3}  {:<6}  {}", step.lane, step.action)?;
            if !step.after.is_empty() {
                write!(f, "  after {:?}", step.after)?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
