//! Queues the steps that copy, as [`steps`](super::steps) does the others.

use std::ops::Range;

use te_overlap_device::{PitchedTransfer, Result, Stream, Transfer, ensure};
use te_overlap_plan::{BATCH_COPIES, Region, RowCopy, Space};

use super::execution::Execution;

impl Execution<'_> {
    fn transfer(&self, from: &Region, to: &Region) -> Result<Transfer> {
        let from = self.locate(from)?;
        Ok(Transfer {
            to: self.locate_sized(to, from.len())?,
            from: from.start,
            bytes: from.len(),
        })
    }

    /// The neighbour ring sends from its result to the neighbour's. After a failure a released rank
    /// would pass on rows that never came, perhaps once the neighbour has turned its own into NaN.
    fn poison_forwarded(&self, from: &Region, to: &Region, stream: Stream) -> Result<()> {
        if from.space != Space::Buffer || to.rank == self.plan.problem.rank {
            return Ok(());
        }
        // SAFETY: the rows have been located. They are written only after a failure, when every
        // result that another step makes from them becomes NaN too.
        unsafe { self.window.poison_if_failed(self.locate(from)?, stream) }
    }

    pub(super) fn copy(&self, from: &Region, to: &Region, stream: Stream) -> Result<()> {
        if from.rows.is_empty() {
            return Ok(());
        }
        if from.columns.is_some() {
            let (from, to) = (from.clone(), to.clone());
            return self.pitched(&[RowCopy { from, to }], stream);
        }
        self.poison_forwarded(from, to, stream)?;
        let Transfer { to, from, bytes } = self.transfer(from, to)?;
        // SAFETY: both sides have been located, with this size.
        unsafe { self.device().copy(to, from, bytes, stream) }
    }

    pub(super) fn batch(&self, copies: &[RowCopy], stream: Stream) -> Result<()> {
        if copies.iter().any(|copy| copy.from.columns.is_some()) {
            return self.pitched(copies, stream);
        }
        let transfers = &mut [Transfer::default(); BATCH_COPIES][..copies.len()];
        for (transfer, copy) in transfers.iter_mut().zip(copies) {
            self.poison_forwarded(&copy.from, &copy.to, stream)?;
            *transfer = self.transfer(&copy.from, &copy.to)?;
        }
        // SAFETY: both sides of each have been located, with its size.
        unsafe { self.device().copy_all(transfers, stream) }
    }

    /// Copies of which some take only part of each row.
    fn pitched(&self, copies: &[RowCopy], stream: Stream) -> Result<()> {
        let transfers = &mut [PitchedTransfer::default(); BATCH_COPIES][..copies.len()];
        for (transfer, RowCopy { from, to }) in transfers.iter_mut().zip(copies) {
            self.poison_forwarded(from, to, stream)?;
            let (whole, rows) = (self.transfer(from, to)?, from.rows.len());
            let pitch = whole.bytes / rows;
            let columns = from.columns.clone().unwrap_or(0..pitch);
            ensure!(
                columns.end <= pitch,
                "the plan's {from} is not within its rows"
            );
            *transfer = PitchedTransfer {
                to: whole.to + columns.start,
                to_pitch: pitch,
                from: whole.from + columns.start,
                from_pitch: pitch,
                width: columns.len(),
                rows,
            };
        }
        // SAFETY: both sides' whole rows have been located, and the columns lie within them.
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
