//! Turns a plan's regions into addresses, and refuses any that the call's memory does not hold.

use std::ops::Range;

use te_overlap_device::{Address, Result, ensure};
use te_overlap_plan::{Region, Space};

use super::execution::Execution;

impl Execution<'_> {
    /// The addresses of a region's whole rows.
    pub(super) fn locate(&self, region: &Region) -> Result<Range<Address>> {
        let (memory, row_bytes) = (self.extent(region), self.row_bytes(region.space));
        let Range { start, end } = region.rows;
        ensure!(
            start <= end && end.saturating_mul(row_bytes) <= memory.len(),
            "the plan's {region} is not within the call's {} bytes there",
            memory.len()
        );
        Ok(memory.start + start * row_bytes..memory.start + end * row_bytes)
    }

    /// The first address of a region that must have `bytes`.
    pub(super) fn locate_sized(&self, region: &Region, bytes: usize) -> Result<Address> {
        let addresses = self.locate(region)?;
        ensure!(
            addresses.len() == bytes,
            "the plan's {region} does not have {bytes} bytes"
        );
        Ok(addresses.start)
    }

    /// All of the region's space, as it was allocated or passed in. Empty if the call has none.
    fn extent(&self, region: &Region) -> Range<Address> {
        let (buffers, private) = (&self.call.buffers, &self.call.memory);
        let sized = |start: Address, bytes| start..start + bytes;
        match region.space {
            Space::Buffer => sized(buffers.addresses[region.rank], buffers.capacity.bytes),
            Space::Scales if self.call.problem.gathers_scales() => {
                let (start, offsets) = (buffers.addresses[region.rank], buffers.capacity.scales());
                start + offsets.start..start + offsets.end
            }
            Space::Scales => {
                let bytes = self.call.problem.ranks * size_of::<f32>();
                sized(self.words.scales(self.window, region.rank), bytes)
            }
            Space::Staging if buffers.staging == 0 => 0..0,
            Space::Staging => sized(buffers.staging, buffers.capacity.bytes),
            Space::Input => private.input.clone(),
            Space::Output => private.output.clone(),
            Space::Copy => private.copy.clone(),
            Space::Addend => private.addend.clone(),
            Space::ScalesCopy => private.scales_copy.clone(),
            Space::Scale => private.scale.clone(),
        }
    }

    fn row_bytes(&self, space: Space) -> usize {
        match space {
            Space::Buffer | Space::Staging | Space::Input | Space::Copy => {
                self.call.problem.row_bytes
            }
            Space::Output | Space::Addend => self.call.sum_row_bytes(),
            Space::Scale | Space::Scales | Space::ScalesCopy => self.call.problem.scale_row_bytes(),
        }
    }
}
