//! The words through which the kernel and its rank's streams see each other. `flags.cuh` has the protocol.

use std::mem::offset_of;

use te_overlap_device::{Address, SignalOp};

use super::MAX_FLAGS;

/// The same as in `arguments.cuh`.
#[repr(C)]
pub(super) struct Progress {
    pub ready: [u32; MAX_FLAGS],
    pub stored: [u32; MAX_FLAGS],
    pub storing: [u32; MAX_FLAGS],
    pub accepted: u64,
    pub next_ticket: u32,
    pub started_clusters: u32,
    pub give_ups_running: u32,
}

/// The bit of [`Progress::accepted`] that is set once a wait has given up.
pub(super) const GAVE_UP: u64 = 1 << MAX_FLAGS;

/// [`BYTES`](Self::BYTES) of the device's own memory, which start as zeros. Only one call at a time
/// may use them.
#[derive(Clone, Copy, Debug)]
pub struct ProgressWords(pub Address);

impl ProgressWords {
    /// Their size.
    pub const BYTES: usize = size_of::<Progress>();

    /// For a whole GEMM, which touches none of them but the ticket counter, 32 bits at `address`.
    pub(crate) fn around_ticket_counter(address: Address) -> Self {
        Self(address - offset_of!(Progress, next_ticket))
    }

    /// Tells the kernel that an input chunk is complete.
    pub fn set_ready_flag(self, input_chunk: usize) -> SignalOp {
        SignalOp::Store(self.ready(input_chunk), 1)
    }

    /// Waits until all tiles of a tile group have been stored.
    pub fn await_tiles(self, tile_group: usize) -> SignalOp {
        SignalOp::Await(self.stored(tile_group), 1)
    }

    /// 32 bits that count how many calls in a row have given up a wait.
    pub fn give_ups_running(self) -> Address {
        self.0 + offset_of!(Progress, give_ups_running)
    }

    pub(super) fn ready(self, input_chunk: usize) -> Address {
        self.0 + offset_of!(Progress, ready) + size_of::<u32>() * input_chunk
    }

    pub(super) fn stored(self, tile_group: usize) -> Address {
        self.0 + offset_of!(Progress, stored) + size_of::<u32>() * tile_group
    }

    pub(super) fn accepted(self) -> Address {
        self.0 + offset_of!(Progress, accepted)
    }
}
