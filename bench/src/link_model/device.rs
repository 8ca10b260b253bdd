//! A device on which copies to and from peers take the time of a modelled link.
//!
//! Such a copy becomes a shorter one to pinned host memory, which keeps a copy engine busy for as
//! long as the link would.

use std::ffi::c_int;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use te_overlap_device::{Address, Device, Event, Mapping, Memory, Reach, Result, SignalOp};
use te_overlap_device::{
    Error, Kernel, PitchedTransfer, Stream, Transfer, forward, forward_all_but_work,
};
use te_overlap_plan::BATCH_COPIES;

use super::pace::{MIN_PACED_BYTES, Pacer, Place};

/// Where every peer's buffer is said to be. No real address is this high.
pub const PEERS: Address = 1 << 62;

/// Pinned host memory at which the link ends.
pub struct Sink(Memory);

impl Sink {
    const BYTES: usize = 64 << 20;

    pub fn new(device: &dyn Device) -> Result<Self> {
        device
            .pin(Arc::new(Mapping::private(Self::BYTES)?))
            .map(Self)
    }
}

/// The process's one link, which all its devices share.
pub fn pacer() -> MutexGuard<'static, Pacer> {
    static PACER: LazyLock<Mutex<Pacer>> = LazyLock::new(Mutex::default);
    PACER.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct LinkedDevice {
    pub device: Arc<dyn Device>,
    pub sink: Arc<Sink>,
}

impl LinkedDevice {
    /// Copies `host_bytes` to the sink, from the local side of `transfer`. On a link slower than
    /// PCIe that side is too short, and the spare source takes its place.
    ///
    /// # Safety
    /// As [`Device::copy`].
    unsafe fn stand_in(&self, transfer: Transfer, host_bytes: usize, stream: Stream) -> Result<()> {
        let (source, source_bytes) = match host_bytes > transfer.bytes {
            true => {
                let pace = pacer().pace;
                (pace.spare_source, pace.spare_bytes)
            }
            false => (transfer.to.min(transfer.from), transfer.bytes),
        };
        let mut left = host_bytes;
        while left > 0 {
            let part = left.min(source_bytes).min(Sink::BYTES);
            // SAFETY: it reads within the local side of the copy or the spare source, and writes
            // within the sink.
            unsafe {
                self.device
                    .copy(self.sink.0.address(), source, part, stream)?
            };
            left -= part;
        }
        Ok(())
    }
}

/// Queues the memory traffic of `bytes` over the link, if the model has any.
fn queue_traffic(bytes: usize, stream: Stream) -> Result<()> {
    let queue = pacer()
        .pace
        .queue_traffic
        .filter(|_| bytes >= MIN_PACED_BYTES);
    // SAFETY: the worker's function takes a CUDA stream, and uses only memory of its own.
    checked(queue.map(|queue| unsafe { queue(bytes, stream.raw()) }))
}

fn checked(status: Option<c_int>) -> Result<()> {
    match status {
        None | Some(0) => Ok(()),
        Some(code) => Err(Error::System(format!(
            "modelling the link: CUDA error {code}"
        ))),
    }
}

/// Passes work on raw addresses on to the real device.
macro_rules! forward_work {
    ($(unsafe fn $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
            // SAFETY: the caller's promise is passed on.
            unsafe { self.device.$name($($argument),*) }
        }
    )*};
}

// SAFETY: all work goes to the real device, with the link's sink in place of the peers' addresses.
unsafe impl Device for LinkedDevice {
    unsafe fn copy(&self, to: Address, from: Address, bytes: usize, stream: Stream) -> Result<()> {
        if to.max(from) < PEERS {
            // SAFETY: the caller's promise is passed on.
            return unsafe { self.device.copy(to, from, bytes, stream) };
        }
        queue_traffic(bytes, stream)?;
        let host_bytes = pacer().next_copy(bytes, Place::First);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.stand_in(Transfer { to, from, bytes }, host_bytes, stream) }
    }

    /// Copies to and from peers stay one batch while the sink has room for them. The rest go one by one.
    unsafe fn copy_all(&self, transfers: &[Transfer], stream: Stream) -> Result<()> {
        let mut batch = [Transfer::default(); BATCH_COPIES];
        let (mut count, mut used) = (0, 0);
        let remote = transfers
            .iter()
            .filter(|copy| copy.to.max(copy.from) >= PEERS);
        queue_traffic(remote.map(|copy| copy.bytes).sum(), stream)?;
        for &transfer in transfers {
            let Transfer { to, from, bytes } = transfer;
            if to.max(from) < PEERS {
                // SAFETY: the caller's promise is passed on.
                unsafe { self.copy(to, from, bytes, stream)? };
                continue;
            }
            let place = if count == 0 {
                Place::First
            } else {
                Place::Batched
            };
            let short = pacer().next_copy(bytes, place);
            if short > bytes.min(Sink::BYTES - used) || count == batch.len() {
                // SAFETY: the caller's promise is passed on.
                unsafe { self.stand_in(transfer, short, stream)? };
                continue;
            }
            batch[count] = Transfer {
                to: self.sink.0.address() + used,
                from: to.min(from),
                bytes: short,
            };
            (count, used) = (count + 1, (used + short).next_multiple_of(4096));
        }
        // SAFETY: each reads within its local side, and writes a part of the sink of its own.
        unsafe { self.device.copy_all(&batch[..count], stream) }
    }

    /// Each keeps its width and the pitch of its local side, and has fewer rows.
    unsafe fn copy_pitched(&self, transfers: &[PitchedTransfer], stream: Stream) -> Result<()> {
        let bytes = |transfer: &PitchedTransfer| transfer.width * transfer.rows;
        queue_traffic(transfers.iter().map(bytes).sum(), stream)?;
        let mut batch = [PitchedTransfer::default(); BATCH_COPIES];
        let (mut count, mut used, mut owed) = (0, 0, 0);
        for (index, transfer) in transfers.iter().enumerate() {
            let place = if index == 0 {
                Place::First
            } else {
                Place::Batched
            };
            // What rounding to whole rows takes from one copy is added to the next.
            owed += pacer().next_copy(bytes(transfer), place).cast_signed();
            let width = transfer.width.cast_signed();
            let rows = ((owed + width / 2) / width).max(1);
            owed -= rows * width;
            let (from, from_pitch) = match transfer.from < PEERS {
                true => (transfer.from, transfer.from_pitch),
                false => (transfer.to, transfer.to_pitch),
            };
            let short = PitchedTransfer {
                to: self.sink.0.address() + used,
                to_pitch: transfer.width,
                from,
                from_pitch,
                rows: rows.cast_unsigned(),
                ..*transfer
            };
            if short.rows > transfer.rows || bytes(&short) > Sink::BYTES - used {
                let row = Transfer {
                    to: PEERS,
                    from,
                    bytes: (transfer.rows - 1) * from_pitch + transfer.width,
                };
                // SAFETY: it reads from the first to the last of the local side's bytes.
                unsafe { self.stand_in(row, bytes(&short), stream)? };
                continue;
            }
            batch[count] = short;
            (count, used) = (count + 1, (used + bytes(&short)).next_multiple_of(4096));
        }
        // SAFETY: each reads within its local side, and writes a part of the sink of its own.
        unsafe { self.device.copy_pitched(&batch[..count], stream) }
    }

    /// Late peers answer a call's first signal late.
    unsafe fn signal(&self, ops: &[SignalOp], stream: Stream) -> Result<()> {
        let mut pacer = pacer();
        let queue = pacer.pace.queue_skew.filter(|_| pacer.opens());
        // SAFETY: the worker's function takes a CUDA stream, and uses only memory of its own.
        checked(queue.map(|queue| unsafe { queue(stream.raw()) }))?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.signal(ops, stream) }
    }

    forward_all_but_work!(device);

    forward! {
        device:
        fn record(event: &Event, stream: Stream, reach: Reach) -> Result<()>;
        fn call_host(stream: Stream, work: Box<dyn FnOnce() + Send>) -> Result<()>;
    }

    forward_work! {
        unsafe fn launch(kernel: &dyn Kernel, stream: Stream);
    }
}
