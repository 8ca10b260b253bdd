//! [`Device`] on a CUDA context.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::Arc;

use super::address_range::CudaRange;
use super::context::Context;
use super::driver::CUdevice_attribute::*;
use super::driver::{self, CUevent_flags, CUstream, CUstream_flags, driver, output};
use super::driver::{BatchFunctions, CUstreamCaptureMode, CUstreamCaptureStatus};
use super::graph::CudaGraph;
use super::jit::{Jit, StreamLauncher};
use super::multicast::CudaMulticast;
use super::side_channel::SecondContext;
use super::{copies, inventory, memory, signals};
use crate::device::{AddressRange, Device, DeviceInfo, Graph, OpenMulticast, Reach};
use crate::device::{PitchedTransfer, SideChannel, SignalOp, Transfer};
use crate::ensure;
use crate::error::Result;
use crate::identity::DeviceKind;
use crate::kernel::{Kernel, Variant};
use crate::kernels::BUILT_IN;
use crate::mapping::Mapping;
use crate::memory::{Address, Handle, Memory, Sharing};
use crate::stream::{Event, Owned, OwnedStream, Stream};

/// CUDA 12.3 has brought launch completion events.
const FIRST_WITH_START_EVENTS: i32 = 12030;

pub(crate) struct CudaDevice {
    context: Context,
    info: DeviceInfo,
    jit: Jit,
}

impl CudaDevice {
    /// Loads the built-in kernels at once, as loading one on first use can wait for streams that
    /// wait for a peer.
    pub fn open(ordinal: usize) -> Result<Self> {
        let context = Context::open(ordinal)?;
        let attribute = |attribute| inventory::attribute(context.device, attribute);
        let memory_khz = f64::from(attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?);
        let bus_bytes = f64::from(attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)? / 8);
        // SAFETY: the output is an integer, and the one that is null is optional.
        let top_priority =
            unsafe { output(|top| driver!(cuCtxGetStreamPriorityRange(null_mut(), top)))? };

        let gpu = inventory::identity(context.device)?;
        let jit = Jit::new(context, gpu.capability)?;
        for program in BUILT_IN {
            jit.function(program.variant(&[]), 0)?;
        }
        Ok(Self {
            context,
            info: DeviceInfo {
                kind: DeviceKind::Cuda,
                id: context.id(),
                name: inventory::name(context.device)?,
                sms: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                memory_gbps: (2e-6 * memory_khz * bus_bytes).max(100.0),
                top_priority,
                gpu: Some(gpu),
                wide_signals: attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS)? != 0,
                start_events: driver::start()? >= FIRST_WITH_START_EVENTS,
            },
            jit,
        })
    }

    /// Runs `work` in the context, with the stream's handle.
    fn on<T>(&self, stream: Stream, work: impl FnOnce(CUstream) -> Result<T>) -> Result<T> {
        let stream = stream.raw_on(self.info.id)?;
        self.context.run(|| work(stream))
    }

    /// `None` if the driver is too old for batches of copies, or the stream cannot take one.
    fn batches(&self, stream: Stream) -> Result<Option<&'static BatchFunctions>> {
        let takes_one = stream.raw() != 0 && self.capture_of(stream)?.is_none();
        Ok(driver::libcuda()?.batches.as_ref().filter(|_| takes_one))
    }

    fn own(&self, raw: usize, destroy: fn(usize) -> Result<()>) -> Owned {
        Owned {
            raw,
            device: self.info.id,
            _owner: self.context.guard(move || destroy(raw)),
        }
    }
}

/// `CU_EVENT_RECORD_EXTERNAL` and `CU_EVENT_WAIT_EXTERNAL` are both 1.
fn event_flags(reach: Reach) -> u32 {
    (reach == Reach::Replays).into()
}

type HostWork = Box<dyn FnOnce() + Send>;

unsafe extern "C" fn run_host_work(work: *mut c_void) {
    // SAFETY: `call_host` boxed it, and the driver calls this once.
    let work = unsafe { Box::from_raw(work.cast::<HostWork>()) };
    let _ = catch_unwind(AssertUnwindSafe(work));
}

// SAFETY: each method is the driver call that does so, and `finish_all` waits for the whole context.
unsafe impl Device for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn create_stream(&self, priority: i32) -> Result<OwnedStream> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the owner destroys the new stream, once.
        self.context.run(|| unsafe {
            let raw =
                output(|stream| driver!(cuStreamCreateWithPriority(stream, flags, priority)))?;
            let destroy = |stream| driver!(cuStreamDestroy_v2(stream));
            Ok(OwnedStream(self.own(raw, destroy)))
        })
    }

    fn create_event(&self) -> Result<Event> {
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the owner destroys the new event, once.
        self.context.run(|| unsafe {
            let raw = output(|event| driver!(cuEventCreate(event, flags)))?;
            let destroy = |event| driver!(cuEventDestroy_v2(event));
            Ok(Event(self.own(raw, destroy)))
        })
    }

    fn record(&self, event: &Event, stream: Stream, reach: Reach) -> Result<()> {
        let (event, flags) = (event.raw_on(self.info.id)?, event_flags(reach));
        // SAFETY: both handles are borrowed.
        self.on(stream, |stream| unsafe {
            driver!(cuEventRecordWithFlags(event, stream, flags))
        })
    }

    fn wait(&self, stream: Stream, event: &Event, reach: Reach) -> Result<()> {
        let (event, flags) = (event.raw_on(self.info.id)?, event_flags(reach));
        // SAFETY: both handles are borrowed.
        self.on(stream, |stream| unsafe {
            driver!(cuStreamWaitEvent(stream, event, flags))
        })
    }

    fn has_passed(&self, event: &Event) -> Result<bool> {
        let event = event.raw_on(self.info.id)?;
        // SAFETY: the handle is borrowed.
        self.context.run(|| unsafe {
            driver!(cuEventQuery(event), CUDA_ERROR_NOT_READY => return Ok(false))?;
            Ok(true)
        })
    }

    fn capture_of(&self, stream: Stream) -> Result<Option<u64>> {
        const NONE: u32 = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32;
        let (mut status, mut id) = (NONE, 0);
        // SAFETY: the handle is borrowed, and the outputs that are null are optional.
        self.on(stream, |stream| unsafe {
            let (graph, nodes, count) = (null_mut(), null_mut(), null_mut());
            let (status, id) = (&raw mut status, &raw mut id);
            driver!(cuStreamGetCaptureInfo_v2(
                stream, status, id, graph, nodes, count
            ))
        })?;
        Ok((status != NONE).then_some(id))
    }

    unsafe fn begin_capture(&self, stream: Stream) -> Result<()> {
        // The strictest mode, which is also PyTorch's default.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: the handle is borrowed, and the caller vouches for what is captured.
        let begin = |stream| unsafe { driver!(cuStreamBeginCapture_v2(stream, mode)) };
        self.on(stream, begin)
    }

    fn end_capture(&self, stream: Stream) -> Result<Box<dyn Graph>> {
        // SAFETY: the handle is borrowed.
        let end = |stream| unsafe { CudaGraph::end_capture(self.context, stream) };
        Ok(Box::new(self.on(stream, end)?))
    }

    fn call_host(&self, stream: Stream, work: HostWork) -> Result<()> {
        let is_eager = self.capture_of(stream)?.is_none();
        ensure!(is_eager, "host work cannot be captured");
        // SAFETY: the callback takes the box back, and runs once as it is in no graph.
        self.on(stream, |stream| unsafe {
            let work = Box::into_raw(Box::new(work)).cast();
            driver!(cuLaunchHostFunc(stream, run_host_work, work))
        })
    }

    fn finish_stream(&self, stream: Stream) -> Result<()> {
        // SAFETY: the handle is borrowed.
        self.on(stream, |stream| unsafe {
            driver!(cuStreamSynchronize(stream))
        })
    }

    fn finish_all(&self) -> Result<()> {
        // SAFETY: it takes no arguments.
        self.context.run(|| unsafe { driver!(cuCtxSynchronize()) })
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn allocate(&self, bytes: usize) -> Result<Memory> {
        let memory = self.allocate_unzeroed(bytes)?;
        self.context.run(|| memory::zero(&memory, bytes))?;
        Ok(memory)
    }

    fn allocate_unzeroed(&self, bytes: usize) -> Result<Memory> {
        self.context.run(|| memory::allocate(self.context, bytes))
    }

    fn allocate_host(&self, bytes: usize) -> Result<(Arc<Mapping>, Memory)> {
        self.context
            .run(|| memory::allocate_host(self.context, bytes))
    }

    fn open_side_channel(&self) -> Result<Box<dyn SideChannel>> {
        Ok(Box::new(SecondContext::beside(self.context)?))
    }

    fn allocate_shared(&self, bytes: usize, sharing: Sharing) -> Result<(Memory, Handle)> {
        let allocate = || memory::allocate_shared(self.context, bytes, sharing);
        let (memory, handle) = self.context.run(allocate)?;
        self.context.run(|| memory::zero(&memory, bytes))?;
        Ok((memory, handle))
    }

    fn import(&self, bytes: usize, sharing: Sharing, handle: Handle) -> Result<Memory> {
        self.context
            .run(|| memory::import(self.context, bytes, sharing, handle))
    }

    fn reserve(&self, sharing: Sharing) -> Result<Arc<dyn AddressRange>> {
        Ok(Arc::new(CudaRange::reserve(self.context, sharing)?))
    }

    fn pin(&self, mapping: Arc<Mapping>) -> Result<Memory> {
        self.context.run(|| memory::pin(self.context, mapping))
    }

    fn open_multicast(
        &self,
        members: usize,
        bytes: usize,
        sharing: Sharing,
        theirs: Option<Handle>,
    ) -> Result<OpenMulticast> {
        (self.context).run(|| CudaMulticast::open(self.context, members, bytes, sharing, theirs))
    }

    unsafe fn copy(&self, to: Address, from: Address, bytes: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        self.on(stream, |stream| unsafe {
            driver!(cuMemcpyAsync(to, from, bytes, stream))
        })
    }

    unsafe fn copy_all(&self, transfers: &[Transfer], stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the ranges, and a batch gets a stream that takes one.
        unsafe {
            match self.batches(stream)? {
                Some(api) => self.on(stream, |stream| copies::queue_batch(api, transfers, stream)),
                None => (transfers.iter())
                    .try_for_each(|it| self.copy(it.to, it.from, it.bytes, stream)),
            }
        }
    }

    unsafe fn copy_pitched(&self, transfers: &[PitchedTransfer], stream: Stream) -> Result<()> {
        let batches = match transfers {
            [_, _, ..] => self.batches(stream)?,
            _ => None,
        };
        // SAFETY: the caller vouches for the ranges, and a batch gets a stream that takes one.
        self.on(stream, |stream| unsafe {
            match batches {
                Some(api) => copies::queue_pitched_batch(api, transfers, stream),
                None => (transfers.iter()).try_for_each(|one| copies::queue_pitched(one, stream)),
            }
        })
    }

    unsafe fn signal(&self, ops: &[SignalOp], stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the words.
        self.on(stream, |stream| unsafe { signals::queue(ops, stream) })
    }

    fn compile(&self, variant: Variant) -> Result<()> {
        self.jit.compile(variant).map(drop)
    }

    unsafe fn launch(&self, kernel: &dyn Kernel, stream: Stream) -> Result<()> {
        let start_event = kernel.start_event().map(|event| event.raw_on(self.info.id));
        let (jit, start_event) = (&self.jit, start_event.transpose()?);
        // SAFETY: the event is borrowed, and the caller's promise is passed on.
        self.on(stream, |stream| unsafe {
            kernel.launch(&StreamLauncher {
                jit,
                stream,
                start_event,
            })
        })
    }
}
