//! The kernel for a GEMM that runs *whole*: with no collective, and so with nothing to wait for or count.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::time::Duration;

use te_overlap_device::{Address, Device, Memory, Result, Stream, ensure, lock};
use te_overlap_gemm::{Accumulation, RawOperands, Shape};
use te_overlap_plan::FusedGemm;

use crate::{FusedCall, FusedLaunch, FusedVariant, Generation, Pass, ProgressWords};

/// Each graph keeps one for good, and a job may capture a graph for each layer and microbatch.
const TICKET_COUNTERS: usize = 1 << 16;

/// A stream, its capture and the thread, since a default stream may be the thread's own. The GEMMs of
/// one such user run one after another, and so can draw their tickets from one counter.
type User = (usize, Option<u64>, ThreadId);

/// How a whole GEMM is spread over the SMs. Its bits do not depend on this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WholeTiles {
    /// Columns of a tile: one of the [`whole_widths`](Generation::whole_widths).
    pub width: usize,
    /// How many clusters are launched. It works on any number of them that find SMs.
    pub clusters: usize,
    /// So many columns of tiles go through the rows together, which keeps operands in L2.
    pub swizzle: usize,
}

/// Runs those GEMMs on te-overlap's kernel for which that is faster than a library's. It serves any
/// number of streams and graphs at once.
///
/// Dropping it waits for the device. It must outlive the graphs that have its GEMMs.
pub struct WholeGemm {
    /// `None` if there is no kernel for the device.
    generation: Option<&'static Generation>,
    /// Each launch leaves its counter at 0.
    counters: Memory,
    counters_given: Mutex<HashMap<User, usize>>,
    /// The variants that have been asked for, each with whether it has run or cannot be compiled.
    variants: Mutex<Vec<(FusedVariant, bool)>>,
    device: Arc<dyn Device>,
}

impl WholeGemm {
    /// For the streams of `device`. It allocates, and so cannot be made under capture.
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        Ok(Self {
            generation: Generation::of(device.info()),
            counters: device.allocate(TICKET_COUNTERS * size_of::<u32>())?,
            counters_given: Mutex::default(),
            variants: Mutex::default(),
            device: device.clone(),
        })
    }

    /// Queues the GEMM on at most `sms` SMs, or on all if that is 0. False means that nothing has been
    /// queued, and that a library is to run it. That follows from the shapes, types and alignments, but
    /// for a variant's first call under capture, where nothing is compiled.
    ///
    /// A may lie in several [`slices`](FusedCall::w_slices). A variant's first call [loads](Device::compile) it.
    ///
    /// # Safety
    /// The `operands` must be checked, and keep the rules of [`Device`].
    pub unsafe fn queue(
        &self,
        operands: &RawOperands,
        slices: usize,
        accumulation: Accumulation,
        sms: usize,
        stream: Stream,
    ) -> Result<bool> {
        let all = self.device.info().sms;
        let sms = if sms == 0 { all } else { sms.min(all) };
        let choose = |call: &FusedCall| (call.generation.whole_tiles)(call, sms);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.queue_chosen(operands, slices, accumulation, choose, stream) }
    }

    /// As [`queue`](Self::queue), with these tiles, and even where a library would be faster.
    ///
    /// # Safety
    /// The same.
    pub unsafe fn queue_as(
        &self,
        operands: &RawOperands,
        slices: usize,
        accumulation: Accumulation,
        tiles: WholeTiles,
        stream: Stream,
    ) -> Result<bool> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.queue_chosen(operands, slices, accumulation, |_| Some(tiles), stream) }
    }

    unsafe fn queue_chosen(
        &self,
        operands: &RawOperands,
        slices: usize,
        accumulation: Accumulation,
        choose: impl FnOnce(&FusedCall) -> Option<WholeTiles>,
        stream: Stream,
    ) -> Result<bool> {
        let Some(call) = self.call(operands, slices, accumulation) else {
            return Ok(false);
        };
        let Some(
            tiles @ WholeTiles {
                width,
                clusters,
                swizzle,
            },
        ) = choose(&call)
        else {
            return Ok(false);
        };
        let (kernel, Shape { m, n, k }) = (call.kernel(), call.shape());
        let has_width = (call.generation.whole_widths)(&call).contains(&width);
        ensure!(
            has_width && clusters > 0 && swizzle > 0,
            "the kernel has no {tiles:?}"
        );
        let (variant, capture) = (call.whole_variant(width), self.device.capture_of(stream)?);
        let is_usable = || match self.has_run(variant) {
            Some(has_run) => has_run,
            None => capture.is_none() && self.compile(variant),
        };
        let Some(counter) = self.ticket_counter(stream, capture).filter(|_| is_usable()) else {
            return Ok(false);
        };
        let sizes = [n, m, k * call.x.dtype.size()];
        let launch = FusedLaunch {
            call,
            gemm: Arc::new(FusedGemm::whole(kernel, sizes, width, clusters, swizzle)),
            progress: ProgressWords::around_ticket_counter(counter),
            patience: Duration::ZERO,
            starved: 0,
            max_give_ups: 1,
            parts: 0,
            total: 0,
        };
        // SAFETY: the schedule has the operands' sizes, and the counter is this GEMM's while it runs.
        // No tile waits, so none is left for a retry launch.
        unsafe { launch.queue(Pass::First(None), &*self.device, stream)? };
        if self.has_run(variant).is_none() {
            log::info!("a whole GEMM runs as {variant}");
            lock(&self.variants).push((variant, true));
        }
        Ok(true)
    }

    /// `None` if the kernel does not take the operands.
    fn call(
        &self,
        operands: &RawOperands,
        w_slices: usize,
        accumulation: Accumulation,
    ) -> Option<FusedCall> {
        let call = FusedCall::of(self.generation?, operands, accumulation)?;
        let (call, Shape { m, n, k }) = (FusedCall { w_slices, ..call }, call.shape());
        (m > 0 && n > 0 && k > 0 && call.is_taken()).then_some(call)
    }

    /// `None` once all have been given out.
    fn ticket_counter(&self, stream: Stream, capture: Option<u64>) -> Option<Address> {
        let (mut given, user) = (
            lock(&self.counters_given),
            (stream.raw(), capture, thread::current().id()),
        );
        let next = given.len();
        let index = match given.entry(user) {
            Entry::Vacant(_) if next == TICKET_COUNTERS => return None,
            entry => *entry.or_insert(next),
        };
        Some(self.counters.address() + index * size_of::<u32>())
    }

    /// False if the variant cannot be compiled, and `None` if it has not been tried.
    fn has_run(&self, variant: FusedVariant) -> Option<bool> {
        let variants = lock(&self.variants);
        variants.iter().find(|it| it.0 == variant).map(|it| it.1)
    }

    fn compile(&self, variant: FusedVariant) -> bool {
        let Err(cause) = variant.compile(&*self.device) else {
            return true;
        };
        log::warn!("{variant} cannot be compiled, so a library's GEMM is used: {cause}");
        lock(&self.variants).push((variant, false));
        false
    }
}

impl Drop for WholeGemm {
    fn drop(&mut self) {
        let _ = self.device.finish_all();
    }
}
