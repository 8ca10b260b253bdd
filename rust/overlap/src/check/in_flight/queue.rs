//! Queues the parts of a check.
//!
//! # Safety
//! The `unsafe` methods take addresses, which must lie in the call's tensors or in the check's own
//! memory. They write only where they are told to, which must be the check's own.
#![allow(clippy::missing_safety_doc, reason = "the module states it once")]

use std::cell::OnceCell;
use std::ops::Range;

use te_overlap_device::{Address, Compare, DType, Kernel, Reach, Result, Stream};
use te_overlap_device::{Rounding, Sum, Tolerance, Values};
use te_overlap_gemm::RawTensor;
use te_overlap_plan::Slots;
use te_overlap_userbuffers::{CallId, OnFailure};

use super::Checker;
use super::findings::Site;
use crate::executor::Execution;
use crate::request::Call;

/// The checker's buffer has [`Compare::scratch`], and then a word for outputs that nothing reads.
pub(super) const WORDS_BYTES: usize = 256;

/// The check of one call, on the caller's stream.
pub(super) struct Queue<'a> {
    checker: &'a Checker,
    pub execution: &'a Execution<'a>,
    pub call: &'a Call<'a>,
    pub stream: Stream<'a>,
    /// Its messages' call, from the first on.
    id: OnceCell<CallId>,
}

/// A matrix to compare, as a report names it.
#[derive(Clone, Copy)]
pub(super) struct Named {
    pub name: &'static str,
    pub cols: usize,
    /// The rows that each rank has sent, if it was gathered.
    pub slot_rows: Option<usize>,
}

impl Named {
    /// A matrix that this rank has computed.
    pub fn computed(name: &'static str, cols: usize) -> Self {
        let slot_rows = None;
        Self {
            name,
            cols,
            slot_rows,
        }
    }
}

/// The elements of a GEMM's result.
pub(super) fn values_of(result: &RawTensor) -> Values {
    Values {
        scale: if result.dtype.is_fp8() {
            result.scale
        } else {
            0
        },
        ..Values::new(result.rowwise.data, result.count(), result.dtype)
    }
}

/// The addresses of `rows` in a matrix at `start`.
pub(super) fn rows_at(start: Address, rows: Range<usize>, row_bytes: usize) -> Range<Address> {
    start + rows.start * row_bytes..start + rows.end * row_bytes
}

impl<'a> Queue<'a> {
    pub fn new(checker: &'a Checker, execution: &'a Execution<'a>, stream: Stream<'a>) -> Self {
        Self {
            checker,
            execution,
            call: execution.call,
            stream,
            id: OnceCell::new(),
        }
    }

    fn words(&self) -> Address {
        self.checker.nccl.buffer(self.call.problem.rank)
    }

    /// `tensor` at `data`, and with a word that nothing reads for each scalar that it would be given.
    pub fn moved(&self, tensor: &RawTensor, data: Address) -> RawTensor {
        let (mut moved, unread) = (*tensor, self.words() + WORDS_BYTES / 2);
        (moved.rowwise.data, moved.columnwise) = (data, Default::default());
        if moved.rowwise.scale_inv != 0 {
            moved.rowwise.scale_inv = unread;
        }
        if moved.amax != 0 {
            moved.amax = unread + WORDS_BYTES / 4;
        }
        moved
    }

    /// A call follows what the caller has queued on its first stream too, as TE's copy into the buffer.
    pub fn await_filled_buffer(&self) -> Result<()> {
        let (device, event) = (self.execution.device(), &self.checker.filled);
        let [filler, _] = self.execution.lanes.for_transfers();
        // A capture cannot depend on a stream that is no part of it.
        if device.capture_of(filler)? != self.call.capture {
            return Ok(());
        }
        device.record(event, filler, Reach::Local)?;
        device.wait(self.stream, event, Reach::Local)
    }

    pub unsafe fn launch(&self, kernel: &dyn Kernel) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.execution.device().launch(kernel, self.stream) }
    }

    pub unsafe fn copy(&self, to: Address, from: Range<Address>) -> Result<()> {
        if from.is_empty() || to == from.start {
            return Ok(());
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { (self.execution.device()).copy(to, from.start, from.len(), self.stream) }
    }

    /// Sends each rank what `send` gives for it, and puts what each sends at `receive`.
    pub unsafe fn all_to_all(
        &self,
        send: impl Fn(usize) -> Range<Address>,
        receive: impl Fn(usize) -> Range<Address>,
    ) -> Result<()> {
        let (call, nccl, peers) = (self.call, &self.checker.nccl, self.call.problem.peers());
        let describe = || format!("the check of a {call}");
        let id = *(self.id).get_or_init(|| nccl.begin(&call.terms(), call.capture, describe));
        // SAFETY: the caller vouches for the ranges, and all ranks make the same exchanges.
        unsafe {
            self.copy(receive(peers.rank).start, send(peers.rank))?;
            peers.distances().try_for_each(|distance| {
                let (to, from) = (peers.ahead(distance), peers.behind(distance));
                nccl.exchange(id, distance, send(to), receive(from), self.stream)
            })
        }
    }

    /// Fills a matrix at `all` with each rank's slot. This rank's is at `own`, which may be in the matrix.
    pub unsafe fn all_gather(
        &self,
        own: Address,
        all: Address,
        slots: Slots,
        row_bytes: usize,
    ) -> Result<()> {
        let own_rows = 0..slots.of(self.call.problem.rank).len();
        let send = |_| rows_at(own, own_rows.clone(), row_bytes);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.all_to_all(send, |owner| rows_at(all, slots.of(owner), row_bytes)) }
    }

    /// Gives `values` another type.
    pub unsafe fn convert(&self, values: Values, to: Address, dtype: DType) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.launch(&sum_of(values, 1, 0, to, dtype)) }
    }

    /// Carries the `bounds` of `values` through the operation that has made them.
    pub unsafe fn widen(&self, values: Values, bounds: Address, rounding: Rounding) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            self.launch(&Tolerance {
                values,
                bounds,
                rounding,
            })
        }
    }

    /// Whether a wrong result ends the process, so that nothing turns it into NaN.
    pub fn aborts(&self) -> bool {
        self.execution.settings.on_failure == OnFailure::Abort
    }

    /// Fails the group unless `actual` is within `bounds` of `expected`, or with no bounds equal to it.
    pub unsafe fn compare(
        &self,
        named: Named,
        actual: Values,
        expected: Address,
        bounds: Option<Address>,
    ) -> Result<()> {
        let window = self.execution.window;
        let site = Site {
            layer: self.execution.account.layer_name(),
            call: self.call.to_string(),
            tensor: named.name,
            cols: named.cols,
            slot_rows: named.slot_rows,
        };
        let compare = Compare {
            actual,
            expected,
            bounds: bounds.unwrap_or(0),
            scratch: self.words(),
            finding: window.finding_words(),
            tag: self.checker.findings.tag(site),
            call: window.latest_call(),
            alarm: window.alarm_word(),
            holds_for_ever: self.aborts(),
        };
        // SAFETY: the caller vouches for the arrays, and the words are the two windows' own.
        unsafe { self.launch(&compare) }
    }
}

/// The sum of so many `parts` like `first`, each `stride` bytes after the one before.
pub(super) fn sum_of(
    first: Values,
    parts: usize,
    stride: usize,
    output: Address,
    output_type: DType,
) -> Sum {
    Sum {
        ranks: parts,
        rank: 0,
        own: first.start,
        others: first.start,
        stride,
        count: first.count,
        input_type: first.dtype,
        scales: 0,
        invert_scales: false,
        output,
        output_type,
    }
}
