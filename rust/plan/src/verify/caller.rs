//! What the caller does on its stream before and after a call.

use std::ops::Range;

use super::clock::Clock;
use super::memory::Memory;
use super::values::{Value, total};
use super::violation::{Violation, require};
use crate::problem::{Operation, Problem};
use crate::spaces::Space;

/// Overwrites everything, and provides the inputs.
pub(super) fn prepare(
    problem: &Problem,
    memory: &mut Memory,
    clock: &Clock,
) -> Result<(), Violation> {
    for space in Space::ALL {
        memory.spoil(&problem.all_of(space), clock)?;
    }
    // Puts the values of `rows` in `space`, from row `start` on.
    let mut provide = |space, start: usize, rows: Range<usize>, value: &dyn Fn(usize) -> Value| {
        let region = problem.own(space, start..start + rows.len());
        memory.write(&region, &memory.values(space, rows, value), clock)
    };
    let (rank, all, slot) = (problem.rank, 0..problem.rows, problem.own_slot());
    provide(Space::Scale, 0, 0..1, &|_| Value::Scale(rank))?;
    let fills_slot = problem.operation == Operation::GatherGemm && problem.local.fill_slot;
    if problem.gathers_scales() && !fills_slot {
        provide(Space::Scales, rank, 0..1, &|_| Value::Scale(rank))?;
    }
    match problem.operation {
        Operation::GatherGemm if fills_slot => provide(Space::Input, 0, slot, &Value::Source),
        Operation::GatherGemm | Operation::BulkGather => {
            provide(Space::Buffer, slot.start, slot, &Value::Source)
        }
        Operation::BulkScatter => provide(Space::Buffer, 0, all, &|row| Value::Part { rank, row }),
        Operation::GemmScatter | Operation::GemmAllReduce => {
            provide(
                Space::Output,
                0,
                summed_rows(problem),
                &Value::EarlierOutput,
            )?;
            provide(Space::Input, 0, all, &Value::Source)
        }
    }
}

/// Reads the results, and overwrites everything, as it may before any later call.
pub(super) fn conclude(
    problem: &Problem,
    memory: &mut Memory,
    clock: &Clock,
) -> Result<(), Violation> {
    // Checks that `space`, from row `start` on, holds the values of `rows`.
    let mut expect = |space, start: usize, rows: Range<usize>, value: &dyn Fn(usize) -> Value| {
        let region = problem.own(space, start..start + rows.len());
        let found = memory.read(&region, clock)?;
        for (found, wanted) in found.into_iter().zip(memory.values(space, rows, value)) {
            require!(
                found == wanted,
                WrongData,
                "{region} holds {found:?} in place of {wanted:?}"
            );
        }
        Ok(())
    };
    let (rank, local) = (problem.rank, problem.local);
    let (all, summed) = (0..problem.rows, summed_rows(problem));
    let plain = &|row| total(row, false, false);
    match problem.operation {
        Operation::GatherGemm => {
            if !problem.may_bypass_buffer() {
                expect(Space::Buffer, 0, all.clone(), &Value::Source)?;
            }
            if local.keep_copy {
                expect(Space::Copy, 0, all.clone(), &Value::Source)?;
            }
            expect(Space::Output, 0, all, &|row| Value::Part { rank, row })?;
        }
        Operation::BulkGather => expect(Space::Buffer, 0, all, &Value::Source)?,
        Operation::BulkScatter if local.in_place => {
            expect(Space::Buffer, summed.start, summed, plain)?
        }
        Operation::BulkScatter => expect(Space::Output, 0, summed, plain)?,
        Operation::GemmScatter | Operation::GemmAllReduce => {
            let finished = |row| total(row, local.accumulate, local.activate);
            expect(Space::Output, 0, summed, &finished)?;
        }
    }
    let is_compared = |&owner: &usize| problem.compares_scales() && owner != rank;
    for owner in problem.scale_owners().filter(is_compared) {
        expect(Space::Scales, owner, 0..1, &|_| Value::ComparedScale(owner))?;
    }
    for owner in (0..problem.ranks).filter(|_| problem.gathers_scales()) {
        expect(Space::Scales, owner, 0..1, &|_| Value::Scale(owner))?;
    }
    for owner in 0..problem.rows_in(Space::ScalesCopy) {
        expect(Space::ScalesCopy, owner, 0..1, &|_| Value::Scale(owner))?;
    }
    prepare(problem, memory, clock)
}

/// The rows of a sum that this rank ends with.
fn summed_rows(problem: &Problem) -> Range<usize> {
    match problem.operation == Operation::GemmAllReduce {
        true => 0..problem.rows,
        false => problem.own_slot(),
    }
}
