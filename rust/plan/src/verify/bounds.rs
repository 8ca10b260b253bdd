//! What can be checked of one plan without running it.

use std::ops::Range;

use crate::effects::{Effect, Flag, FlagKind};
use crate::plan::{Action, BATCH_COPIES, Lane, Plan, RowCopy, Step, StepId};
use crate::problem::{Grain, Problem, Transport};
use crate::slots::common;
use crate::spaces::{Region, Space};

use super::fused_bounds;
use super::violation::{Violation, require};

/// Checks that a plan touches nothing but what its problem provides:
///
/// - Each region lies within [`Problem::rows_in`] its space, and in memory that this rank can reach.
/// - Each flag and each message belongs to a peer.
/// - A step writes as many rows as it reads, and GEMMs are cut only where the problem allows.
/// - Steps wait only for earlier ones.
///
/// It is cheap, and says nothing of races or deadlocks.
pub fn check_bounds(plan: &Plan) -> Result<(), Violation> {
    let (problem, rank) = (&plan.problem, plan.problem.rank);
    let is = |step: Option<&Step>, action| {
        step.is_some_and(|step| step.lane == Lane::Main && step.action == action)
    };
    require!(
        is(plan.steps.first(), Action::Start) && is(plan.steps.last(), Action::Finish),
        Malformed,
        "rank {rank}: the plan does not go from the main lane's start to its finish"
    );
    fused_bounds::check(plan).map_err(|violation| violation.at(&format!("rank {rank}")))?;
    for (id, step) in plan.steps.iter().enumerate() {
        let place = || format!("rank {rank}, step {id} ({})", step.action);
        check_effects(&step.action, problem)
            .and_then(|()| check_form(id, step, problem))
            .map_err(|violation| violation.at(&place()))?;
    }
    Ok(())
}

fn check_effects(action: &Action, problem: &Problem) -> Result<(), Violation> {
    let effects = action.effects(problem);
    let takes_columns = matches!(action, Action::Copy { .. } | Action::Fused { .. });
    let mut operands: Vec<&Region> = Vec::new();
    for effect in &effects {
        if let Some(region) = effect.region() {
            check_region(region, problem)?;
            let fits = takes_columns || region.columns.is_none();
            require!(fits, Malformed, "it takes only whole rows");
        }
        match effect {
            Effect::Read(region) => operands.push(region),
            Effect::Write(region, _) => {
                // Scales that follow the first operand only say how to read the others.
                for (index, operand) in operands.drain(..).enumerate() {
                    let shape =
                        |of: &Region| (of.rows.len(), of.columns.clone(), of.space.holds_scales());
                    let is_factor = index > 0 && operand.space.holds_scales();
                    require!(
                        is_factor || shape(operand) == shape(region),
                        OutOfBounds,
                        "{operand} and {region} differ in size"
                    );
                }
            }
            Effect::Raise(flag) | Effect::Await(flag) | Effect::Lower(flag) => {
                check_flag(flag, problem)?;
            }
            Effect::Post(distance) | Effect::Complete(distance) => {
                let is_peer = problem.peers().distances().contains(distance);
                require!(
                    is_peer,
                    OutOfBounds,
                    "there is no peer at distance {distance}"
                );
                let has_messages = problem.transport == Transport::Messages;
                require!(has_messages, Malformed, "the transport has no messages");
                operands.clear();
            }
        }
    }
    Ok(())
}

fn check_flag(flag @ Flag { kind, index, .. }: &Flag, problem: &Problem) -> Result<(), Violation> {
    if let FlagKind::Signal(_) = kind {
        let is_there =
            problem.transport != Transport::Messages && problem.peers().distances().contains(index);
        require!(
            is_there,
            OutOfBounds,
            "there is no flag at distance {index}"
        );
    } else {
        let flags = problem.fusable.map_or(0, |it| it.kernel.max_flags);
        require!(*index < flags, OutOfBounds, "{flag} is not there");
    }
    Ok(())
}

fn check_region(region: &Region, problem: &Problem) -> Result<(), Violation> {
    let mapped = region.space.is_shared() && problem.transport != Transport::Messages;
    require!(
        region.rank == problem.rank || (mapped && region.rank < problem.ranks),
        OutOfBounds,
        "{region} is out of this rank's reach"
    );
    let (rows, size) = (&region.rows, problem.rows_in(region.space));
    require!(
        rows.start <= rows.end && rows.end <= size,
        OutOfBounds,
        "{region} is not within the {size} rows of its space"
    );
    let is_inside = |bytes: &Range<usize>| {
        !bytes.is_empty() && bytes.end <= problem.row_bytes && !region.space.holds_scales()
    };
    require!(
        region.columns.as_ref().is_none_or(is_inside),
        OutOfBounds,
        "{region} is not within its rows"
    );
    Ok(())
}

/// What the executor assumes of each kind of step, beyond its effects.
fn check_form(id: StepId, step: &Step, problem: &Problem) -> Result<(), Violation> {
    for &earlier in &step.after {
        require!(earlier < id, Malformed, "step {earlier} comes later");
    }
    let on_main = step.lane == Lane::Main;
    match &step.action {
        Action::Start | Action::Finish | Action::Signal { .. } => {}
        // These have been checked together.
        Action::Fused { .. } | Action::RetryLaunch(_) => {}
        Action::SetReadyFlag { .. } | Action::AwaitTiles { .. } => {}
        Action::Exchange { .. } | Action::Sum { .. } | Action::Add { .. } => {}
        Action::CompareScales => {}
        Action::Copy { copies } if copies.len() == 1 => {}
        Action::Copy { copies } => check_batch(copies)?,
        Action::Multicast { .. } => require!(
            problem.transport == Transport::Multicast,
            Malformed,
            "the transport has no multicast"
        ),
        Action::SideGemm | Action::Yield => require!(
            on_main && problem.operation.is_bulk(),
            Malformed,
            "it belongs on the main lane of a bulk operation"
        ),
        Action::Gemm { input, output } => {
            require!(on_main, Malformed, "a GEMM belongs on the main lane");
            check_gemm(input, output, problem)?;
        }
        Action::Activate { output } => require!(
            on_main && *output == problem.all_of(Space::Output),
            Malformed,
            "GELU belongs on the main lane, and takes the whole output"
        ),
    }
    Ok(())
}

/// A GEMM runs on the caller's operands, cut to its rows, so it cannot take any other memory.
fn check_gemm(input: &Region, output: &Region, problem: &Problem) -> Result<(), Violation> {
    let (rows, slots) = (&input.rows, problem.slots());
    let own = |space| problem.own(space, rows.clone());
    let reads_buffer = problem.operation.gathers() && *input == own(Space::Buffer);
    let reads_input = reads_buffer || *input == own(problem.fused_input());
    require!(
        !problem.operation.is_bulk() && reads_input && *output == own(problem.gemm_output()),
        Malformed,
        "these are not the same rows of the GEMM's input and output"
    );
    let on_grain = match problem.grain {
        Grain::Rows(align) => rows.start.is_multiple_of(align),
        Grain::Slots => *rows == slots.of(slots.owner(rows.start)),
        Grain::Whole => *rows == (0..problem.rows),
    };
    require!(on_grain, Malformed, "the GEMM may not be cut there");
    Ok(())
}

fn check_batch(copies: &[RowCopy]) -> Result<(), Violation> {
    let all_have_rows = copies.iter().all(|copy| !copy.from.rows.is_empty());
    require!(
        (1..=BATCH_COPIES).contains(&copies.len()) && all_have_rows,
        Malformed,
        "a batch has from 1 to {BATCH_COPIES} copies, none of them empty"
    );
    // The copies have no order among them, so none may touch what another writes.
    for RowCopy { to, .. } in copies {
        let overlaps = |other: &&Region| {
            (other.rank, other.space) == (to.rank, to.space)
                && !common(&other.rows, &to.rows).is_empty()
        };
        let regions = copies.iter().flat_map(|copy| [&copy.from, &copy.to]);
        let uses = regions.filter(overlaps).count();
        require!(uses == 1, Race, "{to} is used twice in a batch");
    }
    Ok(())
}
