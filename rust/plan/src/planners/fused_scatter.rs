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

use super::gemm_scatter::{send, sum_heads};
use super::sum;
use crate::builder::{Builder, START};
use crate::fused::SlotRows;
use crate::handshake::{Lowering, Pace};
use crate::plan::{Action, Lane, Phase, StepId};
use crate::schedule::{FusedSchedule, Tail};
use crate::slots::common;

/// Returns the step after which the sum is there.
pub(super) fn plan(builder: &mut Builder, schedule: &FusedSchedule, tail: Tail) -> StepId {
    let (problem, gemm) = (builder.problem, &schedule.gemm);
    builder.push(Lane::Main, &[], Action::launch(gemm, problem));
    let counted = &gemm.tile_groups[..gemm.counted_tile_groups()];
    let peers_in = |index: usize| gemm.tiling.peer_rows(&counted[index].blocks).count();
    builder.open(START, Pace::Split(peers_in(0)));

    let mut stored = Vec::new();
    for (tile_group, group) in counted.iter().enumerate() {
        // No copy precedes the first, so nothing is gained by a hop from another lane.
        let (lane, after) = match stored.last() {
            None => (Lane::Copy, builder.gates[1]),
            Some(&previous) => (schedule.progress_lane(), previous),
        };
        let tiles = gemm.tiles_counted_in(tile_group);
        stored.push(builder.push(lane, &[after], Action::AwaitTiles { tile_group, tiles }));
        let head = |SlotRows { distance, rows }| SlotRows {
            rows: common(&rows, &tail.sent_first(problem, distance)),
            distance,
        };
        let heads = Vec::from_iter(gemm.tiling.peer_rows(&group.blocks).map(head));
        let columns = gemm.tiling.stored_bytes(group);
        send(builder, &[stored[tile_group]], &heads, columns);
    }

    if !gemm.sums {
        builder.push(Lane::Main, &stored, Action::RetryLaunch(gemm.clone()));
    }
    let last_peers = peers_in(counted.len() - 1);
    let unsummed = sum_heads(builder, tail, last_peers);
    // The last peer's tail goes alone, so that the others are closed meanwhile. All tile groups have
    // been awaited by the copy lane.
    for distances in [1..problem.ranks - 1, problem.ranks - 1..problem.ranks] {
        let tails = distances.map(|distance| SlotRows {
            rows: tail.held_back(problem, distance),
            distance,
        });
        send(builder, &[], &Vec::from_iter(tails), None);
    }
    let pace = Pace::Split(if tail.peers == 0 { last_peers } else { 1 });
    if !gemm.sums {
        let arrived = builder.report(Phase::Close, pace, Lowering::InOwnStep);
        return sum::plan(builder, arrived, unsummed);
    }
    builder.report(Phase::Close, pace, Lowering::ByCaller);
    let flag_set = builder.push(Lane::Signal, &[], Action::SetReadyFlag { input_chunk: 0 });
    builder.lower(Phase::Close);
    builder.push(Lane::Main, &[flag_set], Action::RetryLaunch(gemm.clone()))
}
