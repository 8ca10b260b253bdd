//! All-gather into the fused GEMM.
//!
//! ```text
//! main    | tiles of slot r | of r+1, r+2  | of r+3 ...        | retry launch
//! copy      | r+1, r+2 |A| r+3 ... |A|
//! signal  open                        close
//! ```
//!
//! The protocol is that of [`gather`](super::gather). After each input chunk its ready flag is set (A).

use super::equal_scales;
use crate::builder::Builder;
use crate::fused::SlotRows;
use crate::handshake::{Handshake, LatestTransfers, Lowering, Pace};
use crate::plan::{Action, Lane, Phase, RowCopy, StepId};
use crate::schedule::FusedSchedule;
use crate::spaces::Space;

/// This rank's rows are in its slot after step `filled`.
pub(super) fn plan(
    builder: &mut Builder,
    handshake: &Handshake,
    schedule: &FusedSchedule,
    filled: StepId,
) {
    let (problem, gemm) = (builder.problem, &schedule.gemm);
    let (input_chunks, target) = (&gemm.input_chunks, problem.fused_input());
    if target != Space::Buffer {
        let from = problem.own(Space::Input, 0..problem.own_slot().len());
        let to = problem.own(target, problem.own_slot());
        builder.push(Lane::Main, &[], Action::Copy { from, to });
    }
    let fused = Action::Fused {
        gemm: gemm.clone(),
        sum: None,
    };
    builder.push(Lane::Main, &[], fused);
    let [first, last] = [0, input_chunks.len() - 1].map(|index| Pace::Split {
        urgent_peers: gemm.tiling.rows_of(&input_chunks[index].blocks).count(),
    });
    let gates = handshake.open(builder, filled, first);
    let mut transfers = LatestTransfers::new(problem, gates.all);
    let mut flags_set = Vec::new();
    for (index, input_chunk) in input_chunks.iter().enumerate() {
        let columns = gemm.tiling.fetched_bytes(input_chunk);
        let slots = Vec::from_iter(gemm.tiling.rows_of(&input_chunk.blocks));
        let fetch = |SlotRows { distance, rows }: &SlotRows| RowCopy {
            from: (problem.at(*distance, Space::Buffer, rows.clone())).only(columns.clone()),
            to: (problem.own(target, rows.clone())).only(columns.clone()),
        };
        let open = Vec::from_iter(slots.iter().map(|slot| gates.peer(slot.distance)));
        let fetched = builder.copy_all(&open, slots.iter().map(fetch).collect());
        for slot in &slots {
            transfers.set(slot.distance, fetched);
        }
        // No copy follows the last, so nothing is gained by a hop to another lane.
        let lane = match index + 1 < input_chunks.len() {
            true => schedule.progress_lane(),
            false => Lane::Copy,
        };
        let set_flag = Action::SetReadyFlag { input_chunk: index };
        flags_set.push(builder.push(lane, &[fetched], set_flag));
    }
    equal_scales::send_to_all(builder, gates.all, &mut transfers);
    let lowering = Lowering::InLastSignal;
    handshake.report(builder, Phase::Close, &transfers, last, lowering);
    equal_scales::compare(builder);
    builder.push(Lane::Main, &flags_set, Action::retry_launch(gemm));
    if problem.local.keep_copy && target == Space::Buffer {
        let all = |space| problem.own(space, 0..problem.rows);
        builder.copy(&[filled], all(Space::Buffer), all(Space::Copy));
    }
}
