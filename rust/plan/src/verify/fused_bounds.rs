//! What the fused GEMM's kernel assumes of a plan, beyond the effects of its steps.

use std::sync::Arc;

use super::violation::{Violation, require};
use crate::fused::{FusedGemm, Tiling};
use crate::plan::{Action, Lane, Plan};
use crate::problem::Problem;
use crate::slots::common;

pub(super) fn check(plan: &Plan) -> Result<(), Violation> {
    let gemm = plan.schedule.fused_gemm();
    if let Some(gemm) = gemm {
        check_tiles(gemm, &plan.problem)?;
        check_input_chunks(gemm, &plan.problem)?;
    }
    check_steps(gemm, plan)
}

/// The tile groups make each tile once. Those that are counted come first, and any that sum come last.
fn check_tiles(gemm: &FusedGemm, problem: &Problem) -> Result<(), Violation> {
    let tiling = &gemm.tiling;
    require!(
        Tiling::of(problem, tiling.width) == Some(*tiling)
            && !problem.operation.is_bulk()
            && gemm.clusters > 0
            && gemm.tile_groups.len() <= tiling.kernel.max_flags,
        Malformed,
        "the kernel has no such launch for the problem"
    );
    let (columns, own) = (tiling.columns, tiling.own_blocks());
    let (mut done_blocks, mut done_columns, mut band_end) = (0, 0, 0);
    for tile_group in &gemm.tile_groups {
        let blocks = &tile_group.blocks;
        let follows = (blocks.start, tile_group.columns.start) == (done_blocks, done_columns)
            && (done_columns == 0 || blocks.end == band_end);
        let mixes_in_sums = gemm.sums && blocks.start < own.start && own.start < blocks.end;
        require!(
            follows
                && tiling.cluster_tiles_in(tile_group) > 0
                && tile_group.swizzle > 0
                && !mixes_in_sums,
            Malformed,
            "the tile group of row blocks {blocks:?} does not go on from the one before"
        );
        (done_columns, band_end) = (tile_group.columns.end, blocks.end);
        if done_columns == columns {
            (done_blocks, done_columns) = (band_end, 0);
        }
    }
    require!(
        (done_blocks, done_columns) == (tiling.row_blocks(), 0),
        OutOfBounds,
        "the tile groups do not end with the last tile"
    );
    Ok(())
}

/// A tile takes the input chunks of its row block in order, and each lasts until the next one starts.
fn check_input_chunks(gemm: &FusedGemm, problem: &Problem) -> Result<(), Violation> {
    let sends = problem.operation.sends_products();
    require!(
        (sends && gemm.input_chunks.is_empty()) || (!sends && !gemm.sums),
        Malformed,
        "the kernel waits for what the operation does not bring"
    );
    for (index, input_chunk) in gemm.input_chunks.iter().enumerate() {
        let mut earlier = gemm.input_chunks[..index].iter();
        let in_order = earlier.all(|earlier| {
            common(&earlier.blocks, &input_chunk.blocks).is_empty()
                || earlier.k_blocks.end <= input_chunk.k_blocks.start
        });
        require!(
            in_order && input_chunk.blocks.end <= gemm.tiling.row_blocks(),
            Malformed,
            "input chunk {index} is out of order, or past the last row block"
        );
    }
    Ok(())
}

/// Until the retry launch the tiles that wait may be missing, so nothing else may follow the first launch.
/// The kernel has one place for its sum, where it overwrites nothing that its other tiles or the peers' parts need.
fn check_steps(gemm: Option<&Arc<FusedGemm>>, plan: &Plan) -> Result<(), Violation> {
    let (mut launch, mut launches) = (None, [0, 0]);
    for (id, step) in plan.steps.iter().enumerate() {
        let (on_main, is_running) = (step.lane == Lane::Main, launches == [1, 0]);
        let fits = if let Action::Fused { .. } = step.action {
            (launch, launches[0]) = (Some(id), launches[0] + 1);
            on_main && gemm.is_some_and(|gemm| step.action == Action::launch(gemm, &plan.problem))
        } else if let Action::RetryLaunch(retried) = &step.action {
            launches[1] += 1;
            on_main && is_running && gemm == Some(retried)
        } else if let Action::AwaitTiles { tile_group, tiles } = step.action {
            let counting = gemm.filter(|gemm| tile_group < gemm.counted_tile_groups());
            !on_main
                && is_running
                && counting.is_some_and(|it| tiles == it.tiles_counted_in(tile_group))
        } else {
            let sets_flag = matches!(step.action, Action::SetReadyFlag { .. });
            !(on_main && is_running) && (gemm.is_some() || !sets_flag)
        };
        require!(
            fits && launch.is_none_or(|launch| !step.after.contains(&launch)),
            Malformed,
            "step {id} ({}) does not go with the schedule's fused GEMM",
            step.action
        );
    }
    require!(
        gemm.is_none() || launches == [1, 1],
        Malformed,
        "the fused GEMM is not launched once, with one retry launch"
    );
    Ok(())
}
