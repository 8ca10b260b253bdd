//! The memory that steps name, and how much of it a problem has.

use std::ops::Range;

use crate::problem::{Operation, Problem, Scales};
use crate::slots::shifted;

/// Memory that a call uses, as rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    /// The object's buffer. Peers may touch it only between its owner's `Open` and their `Close`.
    Buffer,
    /// Private room for the parts of a sum.
    Staging,
    /// The caller's GEMM input.
    Input,
    /// The caller's result.
    Output,
    /// The caller's copy of a gathered buffer.
    Copy,
    /// Private room for a sum that is then added to `Output`.
    Addend,
    /// One row: the scale of this rank's partial sums, or the scales of its input.
    Scale,
    /// A row like that for each rank. Shared as the buffer is.
    Scales,
    /// The caller's copy of gathered scales.
    ScalesCopy,
}

impl Space {
    /// Every space.
    pub const ALL: [Self; 9] = [
        Self::Buffer,
        Self::Staging,
        Self::Input,
        Self::Output,
        Self::Copy,
        Self::Addend,
        Self::Scale,
        Self::Scales,
        Self::ScalesCopy,
    ];

    /// Whether peers can reach it, where the transport maps memory at all.
    pub fn is_shared(self) -> bool {
        matches!(self, Self::Buffer | Self::Scales)
    }

    /// Whether each of its rows holds one rank's scales, rather than a row of a tensor.
    pub fn holds_scales(self) -> bool {
        matches!(self, Self::Scale | Self::Scales | Self::ScalesCopy)
    }
}

/// Rows of one rank's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    /// Whose memory it is.
    pub rank: usize,
    /// Which memory.
    pub space: Space,
    /// Which rows.
    pub rows: Range<usize>,
    /// Which bytes of each row; `None` for all. Only the fused GEMM's plans cut rows up.
    pub columns: Option<Range<usize>>,
}

impl Region {
    /// Whole rows.
    pub fn new(rank: usize, space: Space, rows: Range<usize>) -> Self {
        Self {
            rank,
            space,
            rows,
            columns: None,
        }
    }

    /// The same columns of other rows.
    pub fn with_rows(&self, rows: Range<usize>) -> Self {
        Self::new(self.rank, self.space, rows).only(self.columns.clone())
    }

    /// Some columns of the same rows.
    pub(crate) fn only(self, columns: Option<Range<usize>>) -> Self {
        Self { columns, ..self }
    }

    /// The scales of rank `owner`, in the memory of `rank`.
    pub(crate) fn scales(rank: usize, owner: usize) -> Self {
        Self::new(rank, Space::Scales, owner..owner + 1)
    }
}

impl Problem {
    /// How many rows of `space` a call must provide, and its plan may touch.
    pub fn rows_in(&self, space: Space) -> usize {
        let (operation, slots) = (self.operation, self.slots());
        let feeds_gemm = operation == Operation::GatherGemm;
        let scaled = self.scales_parts() || self.compares_scales();
        match space {
            Space::Buffer if operation.sends_products() => slots.padded_rows(),
            Space::Buffer => self.rows,
            Space::Staging | Space::Input if operation.sends_products() => self.rows,
            Space::Staging if operation == Operation::BulkScatter => slots.padded_rows(),
            Space::Input if feeds_gemm && self.local.fill_slot => self.own_slot().len(),
            Space::Output => self.output_rows(),
            Space::Copy if feeds_gemm && self.local.keep_copy => self.rows,
            Space::Addend if self.sum_space() == Space::Addend => self.output_rows(),
            Space::Scale if scaled => 1,
            Space::Scale if feeds_gemm && self.local.fill_slot && self.gathers_scales() => 1,
            Space::Scales if scaled || self.gathers_scales() => self.ranks,
            Space::ScalesCopy if feeds_gemm && self.local.keep_scales && self.gathers_scales() => {
                self.ranks
            }
            Space::Staging
            | Space::Input
            | Space::Copy
            | Space::Addend
            | Space::Scale
            | Space::Scales
            | Space::ScalesCopy => 0,
        }
    }

    /// The gathered scales that a GEMM reads with `rows`.
    pub(crate) fn scales_of(&self, rows: &Range<usize>) -> impl Iterator<Item = Region> + use<> {
        let (rank, block) = (self.rank, self.slots().block());
        let owners = match self.gathers_scales() && !rows.is_empty() {
            true => rows.start / block..rows.end.div_ceil(block),
            false => 0..0,
        };
        owners.map(move |owner| Region::scales(rank, owner))
    }

    /// Bytes in a row of a space that [holds scales](Space::holds_scales).
    pub fn scale_row_bytes(&self) -> usize {
        match self.scales {
            Scales::Blocks(bytes) => bytes,
            Scales::None | Scales::PerRank | Scales::Equal => size_of::<f32>(),
        }
    }

    fn output_rows(&self) -> usize {
        match self.operation {
            Operation::GatherGemm | Operation::GemmAllReduce => self.rows,
            Operation::BulkScatter if self.local.in_place => 0,
            Operation::GemmScatter | Operation::BulkScatter => self.own_slot().len(),
            Operation::BulkGather => 0,
        }
    }

    /// Where the GEMMs of an operation that is not bulk leave D.
    pub(crate) fn gemm_output(&self) -> Space {
        match self.operation.sends_products() {
            true => Space::Staging,
            false => Space::Output,
        }
    }

    /// Whether an all-gather may leave the peers' rows in [`Space::Copy`] alone. A caller that does
    /// not fill the buffer does not read it either.
    pub fn may_bypass_buffer(&self) -> bool {
        self.operation == Operation::GatherGemm && self.local.keep_copy && self.local.fill_slot
    }

    /// Where the sum of the ranks' products lands.
    pub(crate) fn sum_space(&self) -> Space {
        match self.operation.sends_products() && self.local.accumulate {
            true => Space::Addend,
            false => Space::Output,
        }
    }

    /// Where the sum of `rows` of this rank's slot goes. They count from the start of the slot.
    pub(crate) fn sum_target(&self, rows: &Range<usize>) -> Region {
        let is_in_place = self.operation == Operation::BulkScatter && self.local.in_place;
        match is_in_place || self.operation == Operation::GemmAllReduce {
            true => self.own(Space::Buffer, shifted(rows, self.own_slot().start)),
            false => self.own(self.sum_space(), rows.clone()),
        }
    }

    /// All rows of one of this rank's spaces.
    pub(crate) fn all_of(&self, space: Space) -> Region {
        self.own(space, 0..self.rows_in(space))
    }

    /// Rows of this rank's memory.
    pub(crate) fn own(&self, space: Space, rows: Range<usize>) -> Region {
        Region::new(self.rank, space, rows)
    }

    /// Rows of the memory of the rank `distance` ahead.
    pub(crate) fn at(&self, distance: usize, space: Space, rows: Range<usize>) -> Region {
        Region::new(self.peers().ahead(distance), space, rows)
    }
}
