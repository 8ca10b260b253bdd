//! Queues the steps that copy, as [`steps`](super::steps) does the others.

use std::ops::Range;

use te_overlap_device::{PitchedTransfer, Result, Stream, Transfer, ensure};
use te_overlap_plan::{BATCH_COPIES, Region, RowCopy, Space};

use super::execution::Execution;

impl Execution<'_> {
    /// Queues one copy or a batch. If any takes only some columns, all go as pitched copies.
    pub(super) fn copy(&self, copies: &[RowCopy], stream: Stream) -> Result<()> {
        if copies.iter().all(|copy| copy.from.rows.is_empty()) {
            return Ok(());
        }
        let transfers = &mut [Transfer::default(); BATCH_COPIES][..copies.len()];
        for (transfer, RowCopy { from, to }) in transfers.iter_mut().zip(copies) {
            let source = self.locate(from)?;
            *transfer = Transfer {
                to: self.locate_sized(to, source.len())?,
                from: source.start,
                bytes: source.len(),
            };
            // The neighbour ring sends from its result to the neighbour's. After a failure a released rank
            // would pass on rows that never came, perhaps once the neighbour has turned its own into NaN.
            if from.space == Space::Buffer && to.rank != self.plan.problem.rank {
                // SAFETY: the rows have been located. They are written only after a failure, when every
                // result that another step makes from them becomes NaN too.
                unsafe { self.window.poison_if_failed(source, stream)? };
            }
        }
        // SAFETY: both sides of each have been located, with its size.
        unsafe {
            match *transfers {
                _ if copies.iter().any(|copy| copy.from.columns.is_some()) => {
                    self.copy_columns(copies, transfers, stream)
                }
                [Transfer { to, from, bytes }] => self.device().copy(to, from, bytes, stream),
                _ => self.device().copy_all(transfers, stream),
            }
        }
    }

    /// # Safety
    /// `whole` must have the located rows of each copy.
    unsafe fn copy_columns(
        &self,
        copies: &[RowCopy],
        whole: &[Transfer],
        stream: Stream,
    ) -> Result<()> {
        let transfers = &mut [PitchedTransfer::default(); BATCH_COPIES][..copies.len()];
        for (index, RowCopy { from, .. }) in copies.iter().enumerate() {
            let (whole, rows) = (whole[index], from.rows.len());
            let pitch = whole.bytes / rows;
            let columns = from.columns.clone().unwrap_or(0..pitch);
            ensure!(
                columns.end <= pitch,
                "the plan's {from} is not within its rows"
            );
            transfers[index] = PitchedTransfer {
                to: whole.to + columns.start,
                to_pitch: pitch,
                from: whole.from + columns.start,
                from_pitch: pitch,
                width: columns.len(),
                rows,
            };
        }
        // SAFETY: the columns lie within the whole rows.
        unsafe { self.device().copy_pitched(transfers, stream) }
    }

    pub(super) fn multicast(&self, rows: Range<usize>, stream: Stream) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let (window, rank, space) = (self.window, self.plan.problem.rank, Space::Buffer);
        let own = self.locate(&Region::new(rank, space, rows))?;
        let offset = own.start - window.buffer(rank);
        // SAFETY: the rows lie in this rank's buffer, and all ranks' buffers have one size.
        unsafe { window.multicast(offset..offset + own.len(), stream) }
    }
}
