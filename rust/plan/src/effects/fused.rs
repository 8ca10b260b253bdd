//! The effects of the fused GEMM, for each input chunk and tile group.

use std::ops::Range;

use super::FlagKind::{Ready, Stored};
use super::{Effect, Formula, sum_effects};
use crate::fused::FusedGemm;
use crate::problem::Problem;
use crate::spaces::{Region, Space};

/// The products of some row blocks. `columns` are bytes of the rows that travel: X's in an all-gather,
/// and D's in a reduce-scatter. The other matrix is given the same, so that its cells pair up with those.
fn products(
    problem: &Problem,
    gemm: &FusedGemm,
    blocks: &Range<usize>,
    columns: Option<Range<usize>>,
) -> impl Iterator<Item = Effect> {
    gemm.tiling.rows_of(blocks).flat_map(move |slot| {
        let part = |space| problem.own(space, slot.rows.clone()).only(columns.clone());
        let write = Effect::Write(part(problem.gemm_output()), Formula::Product);
        let operands =
            std::iter::once(part(problem.fused_input())).chain(problem.scales_of(&slot.rows));
        operands.map(Effect::Read).chain([write])
    })
}

/// The kernel reads the rank's own rows at once, and each input chunk's after a wait for that.
pub(super) fn gather_effects(problem: &Problem, gemm: &FusedGemm) -> Vec<Effect> {
    let mut effects = Vec::from_iter(products(problem, gemm, &gemm.tiling.own_blocks(), None));
    for (index, input_chunk) in gemm.input_chunks.iter().enumerate() {
        let columns = gemm.tiling.fetched_bytes(input_chunk);
        effects.push(Effect::Await(Ready.of(problem.rank, index)));
        effects.extend(products(problem, gemm, &input_chunk.blocks, columns));
    }
    effects
}

/// A tile that is summed never reaches memory. Its place in the staging space stands in for it, and is junk afterwards.
pub(super) fn scatter_effects(
    problem: &Problem,
    gemm: &FusedGemm,
    sum: Option<&Region>,
) -> Vec<Effect> {
    let (mut effects, counted) = (Vec::new(), gemm.counted_tile_groups());
    for (index, tile_group) in gemm.tile_groups.iter().enumerate() {
        let columns = gemm.tiling.stored_bytes(tile_group);
        effects.extend(products(problem, gemm, &tile_group.blocks, columns));
        effects.extend((index < counted).then_some(Effect::Raise(Stored.of(problem.rank, index))));
    }
    if let Some(output) = sum {
        let own = problem.own(Space::Staging, problem.own_slot());
        let others = problem.own(Space::Buffer, 0..own.rows.len());
        effects.push(Effect::Await(Ready.of(problem.rank, 0)));
        effects.extend(sum_effects(problem, &own, &others, output));
        effects.extend([Effect::Read(own.clone()), Effect::Write(own, Formula::Junk)]);
    }
    effects
}
