//! All ranks' memory, holding names of values in place of numbers.

use std::collections::HashMap;
use std::ops::Range;

use super::Violation;
use super::clock::{Clock, Moment};
use crate::{Action, Plan, Region, Space};

/// What the rows of a cell hold. `row` is the first one's place in the whole tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Value {
    #[default]
    Junk,
    /// The caller's input.
    Source {
        call: usize,
        row: usize,
    },
    /// One rank's product, or its part of a sum.
    Part {
        call: usize,
        rank: usize,
        row: usize,
    },
    /// The sum of all ranks' parts.
    Total {
        call: usize,
        row: usize,
    },
    Scale {
        call: usize,
        rank: usize,
    },
}

#[derive(Clone, Default)]
struct Cell {
    value: Value,
    written: Option<Moment>,
    read: Vec<Moment>,
}

pub(super) struct Memory {
    /// No step starts or ends inside a run of this many rows, so one cell stands for them all.
    cell_rows: usize,
    spaces: HashMap<(usize, Space), Vec<Cell>>,
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

fn is_scale(space: Space) -> bool {
    matches!(space, Space::Scale | Space::Scales)
}

/// The rows that an action names, scales apart.
fn rows_of(action: &Action) -> Vec<&Range<usize>> {
    let regions = match action {
        Action::Multicast { rows } => return vec![rows],
        Action::Copy { from, to } => vec![from, to],
        Action::Batch { copies } => copies.iter().flat_map(|it| [&it.0, &it.1]).collect(),
        Action::Exchange { send, receive, .. } => vec![send, receive],
        Action::Gemm { input, output } => vec![input, output],
        Action::Sum {
            own,
            others,
            output,
        } => vec![own, others, output],
        Action::Start | Action::Finish | Action::Signal { .. } | Action::SideGemm => vec![],
    };
    let data = regions.into_iter().filter(|it| !is_scale(it.space));
    data.map(|it| &it.rows).collect()
}

impl Memory {
    pub fn new(calls: &[&[Plan]]) -> Self {
        let mut cell_rows = 0;
        for plan in calls.iter().copied().flatten() {
            cell_rows = gcd(cell_rows, gcd(plan.problem.rows, plan.problem.block()));
            for rows in plan.steps.iter().flat_map(|step| rows_of(&step.action)) {
                cell_rows = gcd(gcd(cell_rows, rows.start), rows.end);
            }
        }
        Self {
            cell_rows: cell_rows.max(1),
            spaces: HashMap::new(),
        }
    }

    /// A value for each cell of `rows`.
    pub fn values(&self, rows: Range<usize>, value: impl Fn(usize) -> Value) -> Vec<Value> {
        rows.step_by(self.cell_rows).map(value).collect()
    }

    pub fn read(&mut self, region: &Region, clock: &Clock) -> Result<Vec<Value>, Violation> {
        let mut values = Vec::new();
        for cell in self.cells(region) {
            ordered(region, clock, cell.written, "read")?;
            cell.read.retain(|it| it.lane != clock.now().lane);
            cell.read.push(clock.now());
            values.push(cell.value);
        }
        Ok(values)
    }

    pub fn write(
        &mut self,
        region: &Region,
        values: &[Value],
        clock: &Clock,
    ) -> Result<(), Violation> {
        let cells = self.cells(region);
        if cells.len() != values.len() {
            return Err(Violation::Malformed(format!("{region} has the wrong size")));
        }
        for (cell, value) in cells.iter_mut().zip(values) {
            ordered(
                region,
                clock,
                cell.read.drain(..).chain(cell.written),
                "written",
            )?;
            (cell.value, cell.written) = (*value, Some(clock.now()));
        }
        Ok(())
    }

    /// Overwrites a region with junk.
    pub fn spoil(&mut self, region: &Region, clock: &Clock) -> Result<(), Violation> {
        let junk = vec![Value::Junk; self.cells(region).len()];
        self.write(region, &junk, clock)
    }

    fn cells(&mut self, region: &Region) -> &mut [Cell] {
        let size = if is_scale(region.space) {
            1
        } else {
            self.cell_rows
        };
        let range = region.rows.start / size..region.rows.end / size;
        let cells = self.spaces.entry((region.rank, region.space)).or_default();
        if cells.len() < range.end {
            cells.resize(range.end, Cell::default());
        }
        &mut cells[range]
    }
}

fn ordered(
    region: &Region,
    clock: &Clock,
    earlier: impl IntoIterator<Item = Moment>,
    verb: &str,
) -> Result<(), Violation> {
    match earlier.into_iter().find(|it| !clock.follows(*it)) {
        Some(other) => Err(Violation::Race(format!(
            "{region} is {verb} while {} may be using it",
            other.describe()
        ))),
        None => Ok(()),
    }
}
