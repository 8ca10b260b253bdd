//! What the caller does on its stream before and after a call.

use std::ops::Range;

use super::Violation;
use super::clock::Clock;
use super::memory::{Memory, Value};
use crate::{Operation, Problem, Region, Space};

pub(super) struct Caller<'a> {
    pub problem: &'a Problem,
    pub call: usize,
    pub clock: &'a Clock,
    pub memory: &'a mut Memory,
}

impl Caller<'_> {
    /// Overwrites everything, and provides the inputs.
    pub fn prepare(&mut self) -> Result<(), Violation> {
        let (call, rank) = (self.call, self.problem.rank);
        let room = self.problem.ranks * self.problem.block();
        for space in [
            Space::Buffer,
            Space::Staging,
            Space::Input,
            Space::Output,
            Space::Copy,
        ] {
            self.memory
                .spoil(&self.region(space, 0..room), self.clock)?;
        }
        let scales = self.region(Space::Scales, 0..self.problem.ranks);
        self.memory.spoil(&scales, self.clock)?;
        let scale = self.region(Space::Scale, 0..1);
        self.memory
            .write(&scale, &[Value::Scale { call, rank }], self.clock)?;

        let operation = self.problem.operation;
        let space = if operation.sends_products() {
            Space::Input
        } else {
            Space::Buffer
        };
        let rows = if operation.reduces() {
            0..self.problem.rows
        } else {
            self.problem.slot(rank)
        };
        let values = self.memory.values(rows.clone(), |row| match operation {
            Operation::BulkScatter => Value::Part { call, rank, row },
            _ => Value::Source { call, row },
        });
        self.memory
            .write(&self.region(space, rows), &values, self.clock)
    }

    /// Reads the results, and overwrites everything, as it may before any later call.
    pub fn conclude(&mut self) -> Result<(), Violation> {
        let (call, rank) = (self.call, self.problem.rank);
        let (all, slot) = (0..self.problem.rows, self.problem.slot(rank));
        let source = |row| Value::Source { call, row };
        let total = |row| Value::Total { call, row };
        match self.problem.operation {
            Operation::GatherGemm => {
                self.expect(Space::Buffer, 0, all.clone(), source)?;
                if self.problem.keep_copy {
                    self.expect(Space::Copy, 0, all.clone(), source)?;
                }
                self.expect(Space::Output, 0, all, |row| Value::Part { call, rank, row })
            }
            Operation::BulkGather | Operation::Gather => self.expect(Space::Buffer, 0, all, source),
            Operation::BulkScatter if self.problem.in_place => {
                self.expect(Space::Buffer, slot.start, slot, total)
            }
            Operation::BulkScatter | Operation::GemmScatter => {
                self.expect(Space::Output, 0, slot, total)
            }
            Operation::GemmAllReduce => self.expect(Space::Output, 0, all, total),
        }?;
        self.prepare()
    }

    /// Checks that `space`, from row `start` on, holds the values of `rows`.
    fn expect(
        &mut self,
        space: Space,
        start: usize,
        rows: Range<usize>,
        value: impl Fn(usize) -> Value,
    ) -> Result<(), Violation> {
        let region = self.region(space, start..start + rows.len());
        let found = self.memory.read(&region, self.clock)?;
        let wanted = self.memory.values(rows, value);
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

    fn region(&self, space: Space, rows: Range<usize>) -> Region {
        let rank = self.problem.rank;
        Region { rank, space, rows }
    }
}
