//! What the caller does on its stream before and after a call.

use std::ops::Range;

use super::clock::Clock;
use super::memory::Memory;
use super::values::{Epilogue, Value};
use super::violation::Violation;
use crate::problem::{Operation, Problem};
use crate::spaces::Space;

pub(super) struct Caller<'a> {
    pub problem: &'a Problem,
    pub call: usize,
    pub clock: &'a Clock,
    pub memory: &'a mut Memory,
}

impl Caller<'_> {
    /// Overwrites everything, and provides the inputs.
    pub fn prepare(&mut self) -> Result<(), Violation> {
        let (problem, call, rank) = (self.problem, self.call, self.problem.rank);
        for space in Space::ALL {
            let everything = problem.own(space, 0..problem.rows_in(space));
            self.memory.spoil(&everything, self.clock)?;
        }
        self.provide(Space::Scale, 0, 0..1, |_| Value::Scale { call, rank })?;
        let fills_slot = problem.operation == Operation::GatherGemm && problem.local.fill_slot;
        if problem.gathers_scales() && !fills_slot {
            self.provide(Space::Scales, rank, 0..1, |_| Value::Scale { call, rank })?;
        }

        let (all, slot) = (0..problem.rows, problem.own_slot());
        let source = |row| Value::Source { call, row };
        match problem.operation {
            Operation::GatherGemm if fills_slot => self.provide(Space::Input, 0, slot, source),
            Operation::GatherGemm | Operation::BulkGather => {
                self.provide(Space::Buffer, slot.start, slot, source)
            }
            Operation::BulkScatter => {
                self.provide(Space::Buffer, 0, all, |row| Value::Part { call, rank, row })
            }
            Operation::GemmScatter | Operation::GemmAllReduce => {
                let earlier = |row| Value::EarlierOutput { call, row };
                self.provide(Space::Output, 0, self.summed_rows(), earlier)?;
                self.provide(Space::Input, 0, all, source)
            }
        }
    }

    /// Reads the results, and overwrites everything, as it may before any later call.
    pub fn conclude(&mut self) -> Result<(), Violation> {
        let (problem, call, rank) = (self.problem, self.call, self.problem.rank);
        let (all, summed) = (0..problem.rows, self.summed_rows());
        let epilogue = Epilogue::of(problem);
        let source = |row| Value::Source { call, row };
        let total = |row| Value::Total {
            call,
            row,
            epilogue,
        };
        match problem.operation {
            Operation::GatherGemm => {
                if !problem.may_bypass_buffer() {
                    self.expect(Space::Buffer, 0, all.clone(), source)?;
                }
                if problem.local.keep_copy {
                    self.expect(Space::Copy, 0, all.clone(), source)?;
                }
                self.expect(Space::Output, 0, all, |row| Value::Part { call, rank, row })
            }
            Operation::BulkGather => self.expect(Space::Buffer, 0, all, source),
            Operation::BulkScatter if problem.local.in_place => {
                self.expect(Space::Buffer, summed.start, summed, total)
            }
            Operation::BulkScatter | Operation::GemmScatter | Operation::GemmAllReduce => {
                self.expect(Space::Output, 0, summed, total)
            }
        }?;
        let is_compared = |&owner: &usize| problem.compares_scales() && owner != rank;
        for rank in problem.scale_owners().filter(is_compared) {
            self.expect(Space::Scales, rank, 0..1, |_| Value::ComparedScale {
                call,
                rank,
            })?;
        }
        for rank in (0..problem.ranks).filter(|_| problem.gathers_scales()) {
            self.expect(Space::Scales, rank, 0..1, |_| Value::Scale { call, rank })?;
        }
        self.prepare()
    }

    /// The rows of a sum that this rank ends with.
    fn summed_rows(&self) -> Range<usize> {
        match self.problem.operation == Operation::GemmAllReduce {
            true => 0..self.problem.rows,
            false => self.problem.own_slot(),
        }
    }

    /// Puts the values of `rows` in `space`, from row `start` on.
    fn provide(
        &mut self,
        space: Space,
        start: usize,
        rows: Range<usize>,
        value: impl Fn(usize) -> Value,
    ) -> Result<(), Violation> {
        let region = self.problem.own(space, start..start + rows.len());
        let values = self.memory.values(space, rows, value);
        self.memory.write(&region, &values, self.clock)
    }

    /// Checks that `space`, from row `start` on, holds the values of `rows`.
    fn expect(
        &mut self,
        space: Space,
        start: usize,
        rows: Range<usize>,
        value: impl Fn(usize) -> Value,
    ) -> Result<(), Violation> {
        let region = self.problem.own(space, start..start + rows.len());
        let found = self.memory.read(&region, self.clock)?;
        let wanted = self.memory.values(space, rows, value);
        match found
            .iter()
            .zip(&wanted)
            .find(|(found, wanted)| found != wanted)
        {
            Some((found, wanted)) => Err(Violation::WrongData(format!(
                "{region} holds {found:?} in place of {wanted:?}"
            ))),
            None => Ok(()),
        }
    }
}
