//! The fused GEMM, then reduce-scatter.
//!
//! ```text
//! main    | tiles of r+1, r+2 | of r+3 ...    | of r, summed | retry launch
//! copy              |W| to r+1, r+2 |W| to r+3 ... |
//! signal  open                                     close |A|
//! ```
//!
//! The protocol is that of [`gemm_scatter`](super::gemm_scatter), so ranks need not choose alike. Each
//! tile group is awaited (W) and sent. The kernel sums the rank's own tiles once the peers' parts have been
//! flagged ready (A). Where the link is the bottleneck it only stores them, and sum kernels follow.

use std::ops::Range;

use super::gemm_scatter::report_heads;
use super::sum::{Sum, Target};
use crate::builder::{Builder, START};
use crate::fused::SlotRows;
use crate::handshake::{Gates, Handshake, LatestTransfers, Lowering, Pace};
use crate::plan::{Action, Lane, Phase, RowCopy, StepId};
use crate::schedule::{FusedSchedule, Tail};
use crate::slots::common;
use crate::spaces::Space;

/// Returns the step after which the sum is there.
pub(super) fn plan(
    builder: &mut Builder,
    handshake: &Handshake,
    (schedule, tail): (&FusedSchedule, Tail),
    target: Target,
) -> StepId {
    let (problem, gemm) = (builder.problem, &schedule.gemm);
    let mut unsummed = 0..problem.own_slot().len();
    let fused = Action::Fused {
        gemm: gemm.clone(),
        sum: gemm.sums.then(|| target.region(problem, &unsummed)),
    };
    builder.push(Lane::Main, &[], fused);
    let counted = &gemm.tile_groups[..gemm.counted_tile_groups()];
    let peers_of = |blocks| gemm.tiling.rows_of(blocks).filter(|slot| slot.distance > 0);
    let [first_peers, last_peers] =
        [0, counted.len() - 1].map(|index| peers_of(&counted[index].blocks).count());
    let first = Pace::Split {
        urgent_peers: first_peers,
    };
    let gates = handshake.open(builder, START, first);
    let mut sender = Sender {
        transfers: LatestTransfers::new(problem, gates.all),
        gates,
    };

    let mut stored = Vec::new();
    for (tile_group, group) in counted.iter().enumerate() {
        // No copy precedes the first, so nothing is gained by a hop from another lane.
        let lane = match tile_group {
            0 => Lane::Copy,
            _ => schedule.progress_lane(),
        };
        let opened = sender.gates.peer(1);
        let after = stored.last().copied().unwrap_or(opened);
        let tiles = gemm.tiles_counted_in(tile_group);
        stored.push(builder.push(lane, &[after], Action::AwaitTiles { tile_group, tiles }));
        let heads = peers_of(&group.blocks).map(|SlotRows { distance, rows }| SlotRows {
            rows: common(&rows, &tail.sent_first(problem, distance)),
            distance,
        });
        let columns = gemm.tiling.stored_bytes(group);
        sender.send(builder, stored[tile_group], heads.collect(), &columns);
    }

    let retry_launch = Action::retry_launch(gemm);
    let sum = Sum {
        lane: Lane::Main,
        own_part: Space::Staging,
        other_parts: Space::Buffer,
        target,
    };
    if !gemm.sums {
        builder.push(Lane::Main, &stored, retry_launch.clone());
    }
    if tail.rows > 0 {
        let heads = report_heads(builder, handshake, &sender.transfers, tail, last_peers);
        if tail.peers > 0 {
            unsummed.start = unsummed.end - tail.rows;
            sum.plan(builder, heads, 0..unsummed.start);
            sender.send_tails(builder, tail);
        }
    }
    let urgent_peers = if tail.peers == 0 { last_peers } else { 1 };
    let last = Pace::Split { urgent_peers };
    let lowering = Lowering::InOwnStep;
    if !gemm.sums {
        let arrived = handshake.report(builder, Phase::Close, &sender.transfers, last, lowering);
        return sum.plan(builder, arrived, unsummed);
    }
    let lowering = Lowering::ByCaller;
    handshake.report(builder, Phase::Close, &sender.transfers, last, lowering);
    let flag_set = builder.push(Lane::Signal, &[], Action::SetReadyFlag { input_chunk: 0 });
    handshake.lower(builder, Phase::Close);
    builder.push(Lane::Main, &[flag_set], retry_launch)
}

struct Sender {
    gates: Gates,
    transfers: LatestTransfers,
}

impl Sender {
    /// Sends `columns` of some rows of the product to their owners, once step `after` has finished.
    fn send(
        &mut self,
        builder: &mut Builder,
        after: StepId,
        mut parts: Vec<SlotRows>,
        columns: &Option<Range<usize>>,
    ) {
        let (problem, slots) = (builder.problem, builder.problem.slots());
        parts.retain(|part| !part.rows.is_empty());
        if parts.is_empty() {
            return;
        }
        let copy_of = |SlotRows { distance, rows }: &SlotRows| {
            let owner = problem.peers().ahead(*distance);
            let landing = slots.in_block(problem.rank, &slots.within(owner, rows));
            RowCopy {
                from: (problem.own(Space::Staging, rows.clone())).only(columns.clone()),
                to: (problem.at(*distance, Space::Buffer, landing)).only(columns.clone()),
            }
        };
        let open = parts.iter().map(|part| self.gates.peer(part.distance));
        let ready = Vec::from_iter(open.chain([after]));
        let sent = builder.copy_all(&ready, parts.iter().map(copy_of).collect());
        for part in &parts {
            self.transfers.set(part.distance, sent);
        }
    }

    /// The last peer's goes alone, so that the others are closed meanwhile. All tile groups have been
    /// awaited by the copy lane.
    fn send_tails(&mut self, builder: &mut Builder, tail: Tail) {
        let (problem, farthest) = (builder.problem, builder.problem.ranks - 1);
        for distances in [1..farthest, farthest..problem.ranks] {
            let tails = distances.map(|distance| SlotRows {
                rows: tail.held_back(problem, distance),
                distance,
            });
            self.send(builder, START, tails.collect(), &None);
        }
    }
}
