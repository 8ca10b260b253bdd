//! All-gather into the fused GEMM.
//!
//! ```text
//! main    | tiles of slot r | of r+1, r+2  | of r+3 ...        | retry launch
//! copy      | r+1, r+2 |A| r+3 ... |A|
//! signal  open                        close
//! ```
//!
//! The protocol is that of [`gather`](super::gather). After each input chunk its ready flag is set (A).
//! A slot's scales come with the first input chunk that has any of its rows.

use super::gather_gemm::{copy_buffer_out, copy_input_to};
use super::{equal_scales, gather};
use crate::builder::Builder;
use crate::fused::SlotRows;
use crate::handshake::{Lowering, Pace};
use crate::plan::{Action, BATCH_COPIES, Lane, Phase, RowCopy, StepId};
use crate::schedule::FusedSchedule;
use crate::spaces::Space;

/// This rank's rows are in its slot after step `filled`.
pub(super) fn plan(builder: &mut Builder, schedule: &FusedSchedule, filled: StepId) {
    let (problem, gemm) = (builder.problem, &schedule.gemm);
    let (chunks, target) = (&gemm.input_chunks, problem.fused_input());
    if target != Space::Buffer {
        copy_input_to(builder, target);
    }
    builder.push(Lane::Main, &[], Action::launch(gemm, problem));
    let pace = |index: usize| Pace::Split(gemm.tiling.rows_of(&chunks[index].blocks).count());
    builder.open(filled, pace(0));
    let mut flags_set = Vec::new();
    for (input_chunk, chunk) in chunks.iter().enumerate() {
        let columns = gemm.tiling.fetched_bytes(chunk);
        let fetch = |SlotRows { distance, rows }| RowCopy {
            from: (problem.at(distance, Space::Buffer, rows.clone())).only(columns.clone()),
            to: problem.own(target, rows).only(columns.clone()),
        };
        let slots = || gemm.tiling.rows_of(&chunk.blocks);
        let starts = slots().filter(|_| chunk.k_blocks.start == 0);
        let scales = starts.filter_map(|slot| gather::scales_with(problem, &slot.rows));
        let copies = Vec::from_iter(slots().map(fetch).chain(scales));
        let batches = copies.chunks(BATCH_COPIES);
        let fetched = Vec::from_iter(batches.map(|batch| builder.copy(&[], batch.to_vec())));
        // No copy follows the last, so nothing is gained by a hop to another lane.
        let lane = match input_chunk + 1 < chunks.len() {
            true => schedule.progress_lane(),
            false => Lane::Copy,
        };
        flags_set.push(builder.push(lane, &fetched, Action::SetReadyFlag { input_chunk }));
    }
    equal_scales::send_to_all(builder);
    builder.report(Phase::Close, pace(chunks.len() - 1), Lowering::InLastSignal);
    equal_scales::compare(builder);
    builder.push(Lane::Main, &flags_set, Action::RetryLaunch(gemm.clone()));
    if problem.local.keep_copy && target == Space::Buffer {
        copy_buffer_out(builder, &[filled]);
    }
}
