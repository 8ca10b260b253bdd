//! [`Device`] on the CPU.

use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::address_range::HostRange;
use super::capture::Capture;
use super::event::HostEvent;
use super::futex;
use super::graph::HostGraph;
use super::multicast::HostMulticast;
use super::stream::HostStream;
use super::worker::Workers;
use crate::device::{AddressRange, Device, DeviceInfo, Graph, OpenMulticast};
use crate::device::{Reach, SideChannel, SignalOp};
use crate::error::{Error, Result};
use crate::identity::{DeviceId, DeviceKind};
use crate::kernel::{Kernel, Variant};
use crate::mapping::Mapping;
use crate::memory::{Address, Handle, Memory, Sharing};
use crate::stream::{Event, OwnedStream, Stream};
use crate::{ensure, host_memory, lock};

/// Each is a device of its own, so that threads can stand for processes: waiting for one does not
/// wait for another, whose streams may be waiting for it.
pub(crate) struct HostDevice {
    info: DeviceInfo,
    workers: Workers,
    /// Those that have ended may still be here.
    captures: Mutex<Vec<Arc<Capture>>>,
}

impl HostDevice {
    pub fn new(sms: usize) -> Self {
        static OPENED: AtomicUsize = AtomicUsize::new(0);
        Self {
            info: DeviceInfo {
                kind: DeviceKind::Host,
                id: DeviceId {
                    kind: DeviceKind::Host,
                    number: OPENED.fetch_add(1, SeqCst),
                },
                name: "host".into(),
                sms,
                memory_gbps: 10.0,
                top_priority: 0,
                gpu: None,
                wide_signals: true,
                start_events: true,
            },
            workers: Workers::default(),
            captures: Mutex::default(),
        }
    }

    fn stream<'a>(&self, stream: Stream<'a>) -> Result<HostStream<'a>> {
        HostStream::of(stream, self.info.id)
    }

    /// An error that names `what` if any stream is in a capture. All captures then fail.
    fn forbid_in_any_capture(&self, what: &str) -> Result<()> {
        let mut captures = lock(&self.captures);
        captures.retain(|capture| !capture.has_ended());
        let errors = captures.iter().map(|capture| capture.forbid(what));
        Vec::from_iter(errors).pop().map_or(Ok(()), Err)
    }
}

/// Any thread can write to the host device's memory.
struct CallingThread;

impl SideChannel for CallingThread {
    unsafe fn store(&self, address: Address, value: u32) -> Result<()> {
        // SAFETY: the caller vouches for the word.
        futex::store(unsafe { AtomicU32::from_ptr(address as _) }, value);
        Ok(())
    }
}

fn only_descriptors(sharing: Sharing) -> Result<()> {
    match sharing {
        Sharing::Descriptor => Ok(()),
        other => Err(Error::Unavailable(format!(
            "the host device has no {other} handles"
        ))),
    }
}

// SAFETY: it takes only its own streams and events, and `finish_all` waits for every one of them.
unsafe impl Device for HostDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn create_stream(&self, _priority: i32) -> Result<OwnedStream> {
        Ok(HostStream::create(self.info.id, self.workers.add()))
    }

    fn create_event(&self) -> Result<Event> {
        Ok(HostEvent::create(self.info.id))
    }

    fn record(&self, event: &Event, stream: Stream, reach: Reach) -> Result<()> {
        HostEvent::of(event, self.info.id)?.record(self.stream(stream)?, reach)
    }

    fn wait(&self, stream: Stream, event: &Event, reach: Reach) -> Result<()> {
        HostEvent::of(event, self.info.id)?.hold(self.stream(stream)?, reach)
    }

    fn has_passed(&self, event: &Event) -> Result<bool> {
        Ok(HostEvent::of(event, self.info.id)?.has_passed())
    }

    fn capture_of(&self, stream: Stream) -> Result<Option<u64>> {
        Ok(self.stream(stream)?.lane().map(|lane| lane.capture.id))
    }

    unsafe fn begin_capture(&self, stream: Stream) -> Result<()> {
        let capture = self.stream(stream)?.begin_capture()?;
        let mut captures = lock(&self.captures);
        captures.retain(|earlier| !earlier.has_ended());
        captures.push(capture);
        Ok(())
    }

    fn end_capture(&self, stream: Stream) -> Result<Box<dyn Graph>> {
        let recording = self.stream(stream)?.own_capture()?.end()?;
        let graph = HostGraph::new(self.info.id, recording, &self.workers);
        Ok(Box::new(graph))
    }

    fn call_host(&self, stream: Stream, work: Box<dyn FnOnce() + Send>) -> Result<()> {
        let stream = self.stream(stream)?;
        ensure!(stream.lane().is_none(), "host work cannot be captured");
        stream.run_once(work)
    }

    fn finish_stream(&self, stream: Stream) -> Result<()> {
        self.stream(stream)?.finish()
    }

    fn finish_all(&self) -> Result<()> {
        self.workers.finish_all()?;
        self.forbid_in_any_capture("waiting for the device")
    }

    fn check(&self) -> Result<()> {
        self.workers.check()
    }

    fn allocate(&self, bytes: usize) -> Result<Memory> {
        self.pin(Arc::new(Mapping::private(bytes)?))
    }

    fn allocate_unzeroed(&self, bytes: usize) -> Result<Memory> {
        self.allocate(bytes)
    }

    fn allocate_host(&self, bytes: usize) -> Result<(Arc<Mapping>, Memory)> {
        let mapping = Arc::new(Mapping::private(bytes)?);
        Ok((mapping.clone(), self.pin(mapping)?))
    }

    fn open_side_channel(&self) -> Result<Box<dyn SideChannel>> {
        Ok(Box::new(CallingThread))
    }

    fn allocate_shared(&self, bytes: usize, sharing: Sharing) -> Result<(Memory, Handle)> {
        only_descriptors(sharing)?;
        let (mapping, fd) = Mapping::shared(bytes)?;
        Ok((self.pin(Arc::new(mapping))?, Handle::Descriptor(fd)))
    }

    fn import(&self, bytes: usize, _: Sharing, handle: Handle) -> Result<Memory> {
        self.pin(Arc::new(Mapping::open(handle.descriptor()?, bytes)?))
    }

    fn reserve(&self, sharing: Sharing) -> Result<Arc<dyn AddressRange>> {
        only_descriptors(sharing)?;
        Ok(Arc::new(HostRange::reserve()?))
    }

    fn pin(&self, mapping: Arc<Mapping>) -> Result<Memory> {
        self.forbid_in_any_capture("allocating or mapping memory")?;
        Ok(Memory::new(mapping.address(), mapping))
    }

    fn open_multicast(
        &self,
        members: usize,
        _: usize,
        sharing: Sharing,
        theirs: Option<Handle>,
    ) -> Result<OpenMulticast> {
        only_descriptors(sharing)?;
        HostMulticast::open(self.info.id, members, theirs)
    }

    unsafe fn copy(&self, to: Address, from: Address, bytes: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller keeps both ranges valid until the work has run.
        let copy = move || unsafe {
            if bytes != size_of::<u32>() || !to.is_multiple_of(bytes) {
                return host_memory::copy(to, from, bytes);
            }
            // One word may be a flag, whose waiter must see all of it and wake.
            let mut word = [0; size_of::<u32>()];
            host_memory::read(from, &mut word);
            futex::store(AtomicU32::from_ptr(to as _), u32::from_ne_bytes(word));
        };
        self.stream(stream)?.run(copy)
    }

    unsafe fn signal(&self, ops: &[SignalOp], stream: Stream) -> Result<()> {
        let ops = ops.to_vec();
        // SAFETY: the caller keeps the words valid and aligned, and all access them atomically.
        let run = |&op: &SignalOp| unsafe {
            let word = |at: Address| AtomicU32::from_ptr(at as _);
            match op {
                SignalOp::Store(at, value) => futex::store(word(at), value),
                SignalOp::StoreWide(at, value) => AtomicU64::from_ptr(at as _).store(value, SeqCst),
                SignalOp::Await(at, value) => futex::await_value(word(at), |seen| seen == value),
                SignalOp::AwaitPair(at, value) => {
                    futex::await_value(word(at), |seen| seen == value);
                    futex::await_value(word(at + 4), |seen| seen == value);
                }
            }
        };
        self.stream(stream)?.run(move || ops.iter().for_each(run))
    }

    fn compile(&self, _: Variant) -> Result<()> {
        Ok(())
    }

    unsafe fn launch(&self, kernel: &dyn Kernel, stream: Stream) -> Result<()> {
        if let Some(event) = kernel.start_event() {
            self.record(event, stream, Reach::Local)?;
        }
        // SAFETY: the caller's promise is passed on.
        self.stream(stream)?.run(unsafe { kernel.host_twin() })
    }
}
