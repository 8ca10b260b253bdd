//! A device that sends copies to and from peers over the modelled link, and passes all else on.

use std::sync::Arc;

use te_overlap_device::{Address, Device, Event, Reach, Result, SignalOp};
use te_overlap_device::{Kernel, PitchedTransfer, Stream, Transfer, forward, forward_all_but_work};
use te_overlap_plan::BATCH_COPIES;

use super::link::pacer;

/// Where every peer's buffer is said to be. No real address is this high.
pub const PEERS: Address = 1 << 62;
/// Each copy of a batch starts at a page of the sink.
const PAGE_BYTES: usize = 4096;

pub struct LinkedDevice {
    pub device: Arc<dyn Device>,
}

// SAFETY: all work goes to the real device, with the link's sink in place of the peers' addresses.
unsafe impl Device for LinkedDevice {
    unsafe fn copy(&self, to: Address, from: Address, bytes: usize, stream: Stream) -> Result<()> {
        if to.max(from) < PEERS {
            // SAFETY: the caller's promise is passed on.
            return unsafe { self.device.copy(to, from, bytes, stream) };
        }
        let mut pacer = pacer();
        pacer.before_copies(bytes, stream)?;
        let host_bytes = pacer.next_copy(bytes, false);
        // SAFETY: the caller vouches for the local side.
        unsafe { pacer.copy(to.min(from), bytes, host_bytes, stream) }
    }

    /// Copies to and from peers stay one batch while the sink has room for them. The rest go one by one.
    unsafe fn copy_all(&self, transfers: &[Transfer], stream: Stream) -> Result<()> {
        let mut pacer = pacer();
        let link = *pacer.link();
        let mut batch = [Transfer::default(); BATCH_COPIES];
        let (mut count, mut used) = (0, 0);
        let remote = transfers.iter().filter(|it| it.to.max(it.from) >= PEERS);
        pacer.before_copies(remote.map(|copy| copy.bytes).sum(), stream)?;
        for &Transfer { to, from, bytes } in transfers {
            if to.max(from) < PEERS {
                // SAFETY: the caller's promise is passed on.
                unsafe { self.device.copy(to, from, bytes, stream)? };
                continue;
            }
            let host_bytes = pacer.next_copy(bytes, count > 0);
            if host_bytes > bytes.min(link.sink_bytes - used) || count == batch.len() {
                // SAFETY: the caller vouches for the local side.
                unsafe { pacer.copy(to.min(from), bytes, host_bytes, stream)? };
                continue;
            }
            batch[count] = Transfer {
                to: link.sink + used,
                from: to.min(from),
                bytes: host_bytes,
            };
            (count, used) = (count + 1, (used + host_bytes).next_multiple_of(PAGE_BYTES));
        }
        // SAFETY: each reads within its local side, and writes a part of the sink of its own.
        unsafe { self.device.copy_all(&batch[..count], stream) }
    }

    /// Each keeps its width and the pitch of its local side, and has fewer rows.
    unsafe fn copy_pitched(&self, transfers: &[PitchedTransfer], stream: Stream) -> Result<()> {
        let mut pacer = pacer();
        let link = *pacer.link();
        let bytes = |transfer: &PitchedTransfer| transfer.width * transfer.rows;
        pacer.before_copies(transfers.iter().map(bytes).sum(), stream)?;
        let mut batch = [PitchedTransfer::default(); BATCH_COPIES];
        let (mut count, mut used, mut owed) = (0, 0, 0);
        for (index, transfer) in transfers.iter().enumerate() {
            // What rounding to whole rows takes from one copy is added to the next.
            owed += pacer.next_copy(bytes(transfer), index > 0).cast_signed();
            let width = transfer.width.cast_signed();
            let rows = ((owed + width / 2) / width).max(1);
            owed -= rows * width;
            let (from, from_pitch) = match transfer.from < PEERS {
                true => (transfer.from, transfer.from_pitch),
                false => (transfer.to, transfer.to_pitch),
            };
            let short = PitchedTransfer {
                to: link.sink + used,
                to_pitch: transfer.width,
                from,
                from_pitch,
                rows: rows.cast_unsigned(),
                ..*transfer
            };
            if short.rows > transfer.rows || bytes(&short) > link.sink_bytes - used {
                let span = (transfer.rows - 1) * from_pitch + transfer.width;
                // SAFETY: it reads from the first to the last of the local side's bytes.
                unsafe { pacer.copy(from, span, bytes(&short), stream)? };
                continue;
            }
            batch[count] = short;
            (count, used) = (
                count + 1,
                (used + bytes(&short)).next_multiple_of(PAGE_BYTES),
            );
        }
        // SAFETY: each reads within its local side, and writes a part of the sink of its own.
        unsafe { self.device.copy_pitched(&batch[..count], stream) }
    }

    unsafe fn signal(&self, ops: &[SignalOp], stream: Stream) -> Result<()> {
        pacer().before_signal(stream)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.signal(ops, stream) }
    }

    unsafe fn launch(&self, kernel: &dyn Kernel, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.launch(kernel, stream) }
    }

    forward_all_but_work!(device);

    forward! {
        device:
        fn record(event: &Event, stream: Stream, reach: Reach) -> Result<()>;
        fn call_host(stream: Stream, work: Box<dyn FnOnce() + Send>) -> Result<()>;
    }
}
