//! All ranks' memory, holding names of values in place of numbers.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::clock::{Clock, Moment};
use super::values::Value;
use super::violation::{Violation, require};
use crate::plan::Plan;
use crate::spaces::{Region, Space};

#[derive(Clone, Default)]
struct Cell {
    value: Value,
    /// The call that wrote it. To any other it is junk.
    call: usize,
    written: Option<Moment>,
    /// The latest read by each lane since that write.
    read: Vec<Moment>,
}

pub(super) struct Memory {
    /// No step starts or ends inside a run of this many rows, so one cell stands for them all.
    cell_rows: usize,
    /// The same for columns: the bytes, in order, at which some region starts or ends within a row.
    column_edges: Vec<usize>,
    /// That of the call whose step is running. A region that ends with its row takes all later cells.
    pub row_bytes: usize,
    spaces: HashMap<(usize, Space), Vec<Cell>>,
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Memory {
    pub fn new(calls: &[&[Plan]]) -> Self {
        let (mut cell_rows, mut column_edges) = (0, BTreeSet::new());
        for Plan { problem, steps, .. } in calls.iter().copied().flatten() {
            cell_rows = gcd(cell_rows, gcd(problem.rows, problem.slots().block()));
            let effects = steps.iter().flat_map(|step| step.action.effects(problem));
            for effect in effects {
                if let Some(region) = effect.region().filter(|at| !at.space.holds_scales()) {
                    let Region { rows, columns, .. } = region;
                    let edges = columns.iter().flat_map(|bytes| [bytes.start, bytes.end]);
                    column_edges.extend(edges.filter(|edge| (1..problem.row_bytes).contains(edge)));
                    cell_rows = gcd(gcd(cell_rows, rows.start), rows.end);
                }
            }
        }
        Self {
            cell_rows: cell_rows.max(1),
            column_edges: column_edges.into_iter().collect(),
            row_bytes: 0,
            spaces: HashMap::new(),
        }
    }

    /// A value for each cell of whole `rows` of `space`.
    pub fn values(
        &self,
        space: Space,
        rows: Range<usize>,
        value: impl Fn(usize) -> Value,
    ) -> Vec<Value> {
        let each = |row| std::iter::repeat_n(value(row), self.cells_in_row(space));
        rows.step_by(self.cell_rows).flat_map(each).collect()
    }

    pub fn read(&mut self, region: &Region, clock: &Clock) -> Result<Vec<Value>, Violation> {
        let mut values = Vec::new();
        for cell in self.cells(region) {
            ordered(region, clock, cell.written, "read")?;
            cell.read.retain(|earlier| earlier.lane != clock.now().lane);
            cell.read.push(clock.now());
            let is_current = cell.call == clock.call;
            values.push(if is_current { cell.value } else { Value::Junk });
        }
        Ok(values)
    }

    pub fn write(
        &mut self,
        region: &Region,
        values: &[Value],
        clock: &Clock,
    ) -> Result<(), Violation> {
        let cells = Vec::from_iter(self.cells(region));
        let fits = cells.len() == values.len();
        require!(fits, Malformed, "{region} has the wrong size");
        for (cell, value) in cells.into_iter().zip(values) {
            let earlier = cell.read.drain(..).chain(cell.written);
            ordered(region, clock, earlier, "written")?;
            (cell.value, cell.call, cell.written) = (*value, clock.call, Some(clock.now()));
        }
        Ok(())
    }

    /// Overwrites a region with junk.
    pub fn spoil(&mut self, region: &Region, clock: &Clock) -> Result<(), Violation> {
        let junk = vec![Value::Junk; self.cells(region).count()];
        self.write(region, &junk, clock)
    }

    fn cells_in_row(&self, space: Space) -> usize {
        match space.holds_scales() {
            true => 1,
            false => self.column_edges.len() + 1,
        }
    }

    fn cells(&mut self, region: &Region) -> impl Iterator<Item = &mut Cell> {
        let is_scales = region.space.holds_scales();
        let size = if is_scales { 1 } else { self.cell_rows };
        let (width, edges) = (self.cells_in_row(region.space), &self.column_edges);
        let columns = region.columns.as_ref().map_or(0..width, |bytes| {
            let first = edges.partition_point(|&edge| edge <= bytes.start);
            let last = match bytes.end < self.row_bytes {
                true => edges.partition_point(|&edge| edge < bytes.end),
                false => width - 1,
            };
            first..last + 1
        });
        let range = region.rows.start / size * width..region.rows.end / size * width;
        let cells = self.spaces.entry((region.rank, region.space)).or_default();
        if cells.len() < range.end {
            cells.resize(range.end, Cell::default());
        }
        let rows = cells[range].chunks_mut(width);
        rows.flat_map(move |row| &mut row[columns.clone()])
    }
}

/// A race, unless the access at `clock` follows all `earlier` ones.
fn ordered(
    region: &Region,
    clock: &Clock,
    earlier: impl IntoIterator<Item = Moment>,
    verb: &str,
) -> Result<(), Violation> {
    match earlier.into_iter().find(|&moment| !clock.follows(moment)) {
        Some(other) => Err(Violation::Race(format!(
            "{region} is {verb} while {} may be using it",
            other.describe()
        ))),
        None => Ok(()),
    }
}
