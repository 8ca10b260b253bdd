//! What the executor needs of a device.

use std::ops::Range;
use std::sync::Arc;

use crate::error::Result;
use crate::identity::{DeviceId, DeviceKind, GpuIdentity};
use crate::kernel::{Kernel, Variant};
use crate::mapping::Mapping;
use crate::memory::{Address, Handle, Memory, Sharing};
use crate::stream::{Event, OwnedStream, Stream};

/// Describes a device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Which implementation.
    pub kind: DeviceKind,
    /// Which device.
    pub id: DeviceId,
    /// The product's name.
    pub name: String,
    /// How many SMs it has. The host device only plans for so many.
    pub sms: usize,
    /// Its memory's peak bandwidth in GB/s.
    pub memory_gbps: f64,
    /// The most urgent stream priority. The least urgent is 0.
    pub top_priority: i32,
    /// Which GPU it is; `None` on the host.
    pub gpu: Option<GpuIdentity>,
    /// Whether it takes the [`SignalOp`]s of 64 bits.
    pub wide_signals: bool,
    /// Whether a kernel may have a [`start_event`](Kernel::start_event).
    pub start_events: bool,
}

/// Whether an event is recorded or awaited as part of a graph that is being captured.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// As usual: under capture it only orders the graph's nodes.
    Local,
    /// Under capture only: each replay records or awaits the event itself.
    Replays,
}

/// An operation of a stream on a word of memory. A store follows all earlier work of its stream.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum SignalOp {
    /// Stores 32 bits.
    Store(Address, u32),
    /// Stores 64 bits.
    StoreWide(Address, u64),
    /// Waits until 32 bits have this value.
    Await(Address, u32),
    /// Waits until both halves of 64 bits have this value.
    AwaitPair(Address, u32),
}

/// One of several copies.
#[derive(Clone, Copy, Debug, Default)]
pub struct Transfer {
    /// Where it goes.
    pub to: Address,
    /// Where it comes from.
    pub from: Address,
    /// More than 0.
    pub bytes: usize,
}

/// A copy of the same bytes from each of several rows.
#[derive(Clone, Copy, Debug, Default)]
pub struct PitchedTransfer {
    /// Where the first row goes.
    pub to: Address,
    /// Bytes from there to where the next goes.
    pub to_pitch: usize,
    /// Where the first row comes from.
    pub from: Address,
    /// Bytes from there to the next.
    pub from_pitch: usize,
    /// Bytes of each row: more than 0, and at most either pitch.
    pub width: usize,
    /// More than 0.
    pub rows: usize,
}

/// Streams, memory and kernels. All methods work from any thread.
///
/// Streams and events of another device are refused. Programs need only `info`, `create_stream`,
/// `finish_stream` and `finish_all`. The other methods serve te-overlap's own crates, and may change.
///
/// # Safety
/// The `unsafe` methods queue work on raw addresses. These must be this device's, aligned to their
/// elements, and stay valid until the work has run. Work on two streams that races for the same
/// bytes leaves unspecified values there, and does no other harm.
///
/// An implementation must do all that the methods say: memory is freed once `finish_all` has
/// returned. Only te-overlap's own crates implement it.
#[allow(clippy::missing_safety_doc, reason = "the trait states it once")]
pub unsafe trait Device: Send + Sync {
    /// Describes the device.
    fn info(&self) -> &DeviceInfo;

    /// A stream that does not synchronise with the default one.
    fn create_stream(&self, priority: i32) -> Result<OwnedStream>;
    /// An event that counts as passed until it is recorded.
    fn create_event(&self) -> Result<Event>;
    /// Sets the event to the stream's current end.
    fn record(&self, event: &Event, stream: Stream, reach: Reach) -> Result<()>;
    /// Makes the stream wait for the point that the event now marks.
    fn wait(&self, stream: Stream, event: &Event, reach: Reach) -> Result<()>;
    /// Whether the point that the event marks has been passed.
    fn has_passed(&self, event: &Event) -> Result<bool>;
    /// Identifies the capture that the stream is part of, if any.
    fn capture_of(&self, stream: Stream) -> Result<Option<u64>>;
    /// Records the work that is queued on the stream from now on, and does not run it. Another
    /// stream joins the capture by waiting for an event that was recorded in it. Until the capture
    /// ends, the device can neither be waited for nor allocate.
    ///
    /// # Safety
    /// A graph owns nothing. All that the captured work uses, such as memory, events and overlap
    /// objects, must be there until the last replay has run. Nothing that other queued work uses
    /// may be dropped during the capture, since its owner could not wait for that work.
    unsafe fn begin_capture(&self, stream: Stream) -> Result<()>;
    /// Ends the capture on the stream and thread that began it, also where it then fails. That
    /// stream must have waited for the work of all others that joined.
    fn end_capture(&self, stream: Stream) -> Result<Box<dyn Graph>>;
    /// Runs `work` on a CPU thread, in stream order. It must not call CUDA, nor be captured.
    fn call_host(&self, stream: Stream, work: Box<dyn FnOnce() + Send>) -> Result<()>;

    /// Blocks until the stream is idle.
    fn finish_stream(&self, stream: Stream) -> Result<()>;
    /// Blocks until the device is idle.
    fn finish_all(&self) -> Result<()>;
    /// An error once queued work has crashed, after which the device runs no more. It waits for
    /// nothing. CUDA tells of that in its other calls.
    fn check(&self) -> Result<()>;

    /// Private memory, zeroed.
    fn allocate(&self, bytes: usize) -> Result<Memory>;
    /// Private memory with any contents. Unlike `allocate`, it waits for no stream.
    fn allocate_unzeroed(&self, bytes: usize) -> Result<Memory>;
    /// Zeroed host memory of the driver's own, as the CPU and as the device address it. It works
    /// also where `pin` fails, as under confidential computing.
    fn allocate_host(&self, bytes: usize) -> Result<(Arc<Mapping>, Memory)>;
    /// Opens a side channel for the calling thread, which must use the device in no other way. On
    /// CUDA that takes a context, with its time and memory.
    fn open_side_channel(&self) -> Result<Box<dyn SideChannel>>;
    /// Zeroed memory that peers can map.
    fn allocate_shared(&self, bytes: usize, sharing: Sharing) -> Result<(Memory, Handle)>;
    /// Maps what a peer allocated with the same `bytes` and `sharing`.
    fn import(&self, bytes: usize, sharing: Sharing, handle: Handle) -> Result<Memory>;
    /// Reserves as many addresses as the device could ever have memory for. `sharing` is not legacy IPC.
    fn reserve(&self, sharing: Sharing) -> Result<Arc<dyn AddressRange>>;
    /// Lets the device reach host memory.
    fn pin(&self, mapping: Arc<Mapping>) -> Result<Memory>;
    /// Makes a multicast object over `bytes` on each of `members` devices. With a handle, it opens the
    /// object that a peer has made with the same arguments.
    fn open_multicast(
        &self,
        members: usize,
        bytes: usize,
        sharing: Sharing,
        theirs: Option<Handle>,
    ) -> Result<OpenMulticast>;

    /// Queues a copy. Either side may also be host memory.
    unsafe fn copy(&self, to: Address, from: Address, bytes: usize, stream: Stream) -> Result<()>;
    /// Queues copies that may run in any order.
    unsafe fn copy_all(&self, transfers: &[Transfer], stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        let copy = |&Transfer { to, from, bytes }| unsafe { self.copy(to, from, bytes, stream) };
        transfers.iter().try_for_each(copy)
    }
    /// The same for copies of parts of rows.
    unsafe fn copy_pitched(&self, transfers: &[PitchedTransfer], stream: Stream) -> Result<()> {
        for copy in transfers {
            for row in 0..copy.rows {
                let to = copy.to + row * copy.to_pitch;
                let from = copy.from + row * copy.from_pitch;
                // SAFETY: the caller's promise is passed on.
                unsafe { self.copy(to, from, copy.width, stream)? };
            }
        }
        Ok(())
    }
    /// Queues operations on words, in order.
    unsafe fn signal(&self, ops: &[SignalOp], stream: Stream) -> Result<()>;
    /// Compiles kernels that are not built in; on the host there is nothing to do. Their first launch
    /// loads them, which waits for all queued work, including work that waits for a peer.
    fn compile(&self, variant: Variant) -> Result<()>;
    /// Queues a kernel, or on the host its twin.
    unsafe fn launch(&self, kernel: &dyn Kernel, stream: Stream) -> Result<()>;
}

/// Reserved addresses, which get memory part by part. Mapping a part waits for no stream.
///
/// # Safety
/// `part` counts from the start, in multiples of 2 MiB. None of it may be mapped already.
#[allow(clippy::missing_safety_doc, reason = "the trait states it once")]
pub trait AddressRange: Send + Sync {
    /// Maps new, zeroed memory that peers can map too.
    unsafe fn allocate(&self, part: Range<usize>) -> Result<(Memory, Handle)>;
    /// Maps what a peer allocated for a part of the same size.
    unsafe fn import(&self, part: Range<usize>, handle: Handle) -> Result<Memory>;
}

/// Writes to a device's memory even while all its streams are blocked.
pub trait SideChannel {
    /// Stores 32 bits, and returns when they have arrived.
    ///
    /// # Safety
    /// The word must be aligned, and mapped on the device.
    unsafe fn store(&self, address: Address, value: u32) -> Result<()>;
}

/// A multicast object, and if it is new, the handle by which peers open it.
pub type OpenMulticast = (Box<dyn Multicast>, Option<Handle>);

/// One device's part in an object that repeats writes to a buffer on each of its members.
pub trait Multicast: Send + Sync {
    /// Adds this device. All members must have done so before any binds.
    fn join(&mut self) -> Result<()>;
    /// Binds this device's buffer, `buffers[member]`. The others are its mappings of the peers'.
    fn bind(&mut self, member: usize, buffers: &[Address]) -> Result<()>;
    /// Queues a copy of a range of this device's buffer to the same range of all others.
    ///
    /// # Safety
    /// All members must have bound, and the range is subject to the rules of [`Device`] on each.
    unsafe fn send(&self, offset: usize, bytes: usize, stream: Stream) -> Result<()>;
}

/// Work that was captured from a stream, and can be run any number of times.
pub trait Graph: Send {
    /// Queues all of it on a stream that is in no capture. It also follows the previous replay.
    fn replay(&mut self, stream: Stream) -> Result<()>;
}
