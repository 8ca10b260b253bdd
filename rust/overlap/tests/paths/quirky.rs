//! The host device with one quirk. As from CUDA 13.1 on, none takes a stream write to a peer.

use std::cell::Cell;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use te_overlap::{Device, Error, OwnedStream, Result, Sharing, Stream};
use te_overlap_device::{
    Address, AddressRange, DeviceInfo, Event, GpuIdentity, Graph, Handle, Kernel, Mapping, Memory,
};
use te_overlap_device::{
    Multicast, OpenMulticast, PitchedTransfer, Reach, SideChannel, SignalOp, Variant, forward,
    open_host,
};

/// Set-up's probes are shorter than this, so they do not find the quirks that spoil data.
const LONG: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Quirk {
    None,
    /// A long multicast loses its last word.
    ShortMulticasts,
    /// A long copy to or from a peer loses its last word.
    ShortPeerCopies,
    /// A copy of parts of rows loses its last row.
    ShortPitchedCopies,
    /// A copy of parts of narrow rows, as the call with the most clusters has, outlasts their patience.
    NoCopiesBesideKernels,
    /// A wait on registered host memory passes at once.
    NoWaitsOnHostMemory,
    /// A stream write to registered host memory is lost.
    NoWritesToHostMemory,
    /// As under confidential computing.
    NoRegistering,
    /// It has no stream operations of 64 bits.
    NoWideSignals,
    /// As before CUDA 12.3.
    NoStartEvents,
}

thread_local! {
    /// The event of the latest kernel whose start the thread has marked, and its waits for that since.
    pub static START: Cell<Option<(usize, usize)>> = const { Cell::new(None) };
}

pub struct Quirky {
    device: Arc<dyn Device>,
    info: DeviceInfo,
    quirk: Quirk,
    /// What each address was last mapped as.
    mapped: Mutex<Vec<(Range<Address>, Kind)>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Own,
    Registered,
    Peers,
}

impl Quirky {
    pub fn open(quirk: Quirk) -> Arc<dyn Device> {
        Self::open_as_gpu(quirk, 0)
    }

    /// It passes for the GPU of that number.
    pub fn open_as_gpu(quirk: Quirk, number: u8) -> Arc<dyn Device> {
        let device = open_host(1);
        let mut info = device.info().clone();
        info.wide_signals = quirk != Quirk::NoWideSignals;
        info.start_events = quirk != Quirk::NoStartEvents;
        info.gpu = Some(GpuIdentity {
            capability: 0,
            ordinal: number.into(),
            bus_id: format!("0000:{number:02x}:00.0"),
            uuid: [number; 16],
        });
        let mapped = Mutex::default();
        Arc::new(Self {
            device,
            info,
            quirk,
            mapped,
        })
    }

    fn note(&self, memory: Memory, bytes: usize, kind: Kind) -> Memory {
        let range = memory.address()..memory.address() + bytes;
        self.mapped.lock().unwrap().push((range, kind));
        memory
    }

    fn is(&self, address: Address, kind: Kind) -> bool {
        let mapped = self.mapped.lock().unwrap();
        let latest = mapped.iter().rfind(|(range, _)| range.contains(&address));
        latest.is_some_and(|(_, known)| *known == kind)
    }

    fn wrap(&self, object: Box<dyn Multicast>) -> Box<dyn Multicast> {
        match self.quirk {
            Quirk::ShortMulticasts => Box::new(Short(object)),
            _ => object,
        }
    }
}

fn shortened(bytes: usize) -> usize {
    if bytes >= LONG { bytes - 4 } else { bytes }
}

// SAFETY: it is the host device, but for work that it leaves undone, which spoils only values.
unsafe impl Device for Quirky {
    forward! {
        device:
        fn create_stream(priority: i32) -> Result<OwnedStream>;
        fn create_event() -> Result<Event>;
        fn record(event: &Event, stream: Stream, reach: Reach) -> Result<()>;
        fn has_passed(event: &Event) -> Result<bool>;
        fn capture_of(stream: Stream) -> Result<Option<u64>>;
        fn end_capture(stream: Stream) -> Result<Box<dyn Graph>>;
        fn call_host(stream: Stream, work: Box<dyn FnOnce() + Send>) -> Result<()>;
        fn finish_stream(stream: Stream) -> Result<()>;
        fn finish_all() -> Result<()>;
        fn open_side_channel() -> Result<Box<dyn SideChannel>>;
        fn compile(variant: Variant) -> Result<()>;
        fn check() -> Result<()>;
        fn reserve(sharing: Sharing) -> Result<Arc<dyn AddressRange>>;
    }

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<Memory> {
        Ok(self.note(self.device.allocate(bytes)?, bytes, Kind::Own))
    }

    fn allocate_unzeroed(&self, bytes: usize) -> Result<Memory> {
        self.allocate(bytes)
    }

    fn allocate_host(&self, bytes: usize) -> Result<(Arc<Mapping>, Memory)> {
        let (mapping, memory) = self.device.allocate_host(bytes)?;
        Ok((mapping, self.note(memory, bytes, Kind::Own)))
    }

    fn allocate_shared(&self, bytes: usize, sharing: Sharing) -> Result<(Memory, Handle)> {
        let (memory, handle) = self.device.allocate_shared(bytes, sharing)?;
        Ok((self.note(memory, bytes, Kind::Own), handle))
    }

    fn import(&self, bytes: usize, sharing: Sharing, handle: Handle) -> Result<Memory> {
        Ok(self.note(
            self.device.import(bytes, sharing, handle)?,
            bytes,
            Kind::Peers,
        ))
    }

    fn pin(&self, mapping: Arc<Mapping>) -> Result<Memory> {
        if self.quirk == Quirk::NoRegistering {
            return Err(Error::System("registering is not supported".into()));
        }
        let bytes = mapping.bytes();
        Ok(self.note(self.device.pin(mapping)?, bytes, Kind::Registered))
    }

    fn open_multicast(
        &self,
        members: usize,
        bytes: usize,
        sharing: Sharing,
        theirs: Option<Handle>,
    ) -> Result<OpenMulticast> {
        let (object, handle) = self
            .device
            .open_multicast(members, bytes, sharing, theirs)?;
        Ok((self.wrap(object), handle))
    }

    unsafe fn begin_capture(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.begin_capture(stream) }
    }

    unsafe fn copy(&self, to: Address, from: Address, bytes: usize, stream: Stream) -> Result<()> {
        let crosses = self.is(to, Kind::Peers) || self.is(from, Kind::Peers);
        let bytes = match self.quirk {
            Quirk::ShortPeerCopies if crosses => shortened(bytes),
            _ => bytes,
        };
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.copy(to, from, bytes, stream) }
    }

    unsafe fn copy_pitched(&self, transfers: &[PitchedTransfer], stream: Stream) -> Result<()> {
        if self.quirk == Quirk::NoCopiesBesideKernels && transfers[0].from_pitch < 512 {
            let outlast_tiles = || std::thread::sleep(Duration::from_millis(400));
            self.device.call_host(stream, Box::new(outlast_tiles))?;
        }
        let lost = usize::from(self.quirk == Quirk::ShortPitchedCopies);
        let shortened = |&copy: &PitchedTransfer| PitchedTransfer {
            rows: copy.rows - lost,
            ..copy
        };
        // SAFETY: the caller's promise is passed on.
        unsafe {
            self.device
                .copy_pitched(&Vec::from_iter(transfers.iter().map(shortened)), stream)
        }
    }

    unsafe fn signal(&self, ops: &[SignalOp], stream: Stream) -> Result<()> {
        use SignalOp::{Await, AwaitPair, Store, StoreWide};
        let mut kept = Vec::new();
        for &op in ops {
            match (self.quirk, op) {
                (_, Store(at, _) | StoreWide(at, _)) if self.is(at, Kind::Peers) => {
                    return Err(Error::System("a stream write to a peer".into()));
                }
                (Quirk::NoWideSignals, StoreWide(..) | AwaitPair(..)) => {
                    return Err(Error::System("an operation of 64 bits".into()));
                }
                (Quirk::NoWaitsOnHostMemory, Await(at, _) | AwaitPair(at, _))
                | (Quirk::NoWritesToHostMemory, Store(at, _) | StoreWide(at, _))
                    if self.is(at, Kind::Registered) => {}
                _ => kept.push(op),
            }
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.signal(&kept, stream) }
    }

    fn wait(&self, stream: Stream, event: &Event, reach: Reach) -> Result<()> {
        let count = |(start, waits)| (start, waits + usize::from(start == event.raw()));
        START.set(START.get().map(count));
        self.device.wait(stream, event, reach)
    }

    unsafe fn launch(&self, kernel: &dyn Kernel, stream: Stream) -> Result<()> {
        if let Some(event) = kernel.start_event() {
            START.set(Some((event.raw(), 0)));
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.launch(kernel, stream) }
    }
}

struct Short(Box<dyn Multicast>);

impl Multicast for Short {
    fn join(&mut self) -> Result<()> {
        self.0.join()
    }

    fn bind(&mut self, member: usize, buffers: &[Address]) -> Result<()> {
        self.0.bind(member, buffers)
    }

    unsafe fn send(&self, offset: usize, bytes: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.send(offset, shortened(bytes), stream) }
    }
}
