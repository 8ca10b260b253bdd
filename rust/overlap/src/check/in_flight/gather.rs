//! Checks an all-gather, and any GEMM and SwiGLU behind it.
//!
//! # Safety
//! The `unsafe` methods need places that were laid out for the queue's call.
#![allow(clippy::missing_safety_doc, reason = "the module states it once")]

use te_overlap_device::{Address, CompareScales, DType, Result, Values};
use te_overlap_fused::Swiglu;
use te_overlap_gemm::RawTensor;
use te_overlap_plan::{Operation, Scales, Slots};
use te_overlap_userbuffers::UNEQUAL_SCALES;

use super::product::Product;
use super::queue::{Named, Queue, values_of};
use super::rounding;
use super::scratch::Layout;
use crate::request::{Call, Pieces};

/// Where the check has what NCCL gathers, and what it makes of that.
pub(super) struct Places {
    rows: Address,
    scales: Address,
    product: Option<Product>,
    /// Like SwiGLU's result.
    swiglu: Address,
    /// The bounds of a backward SwiGLU's result, in 16 bits and in fp32.
    swiglu_bounds: [Address; 2],
}

/// The GEMM that reads the gathered rows. A bulk call's does not.
fn gemm_of<'a>(call: &'a Call) -> Option<&'a Pieces> {
    (call.gemm.as_ref()).filter(|_| call.problem.operation == Operation::GatherGemm)
}

impl Places {
    pub fn new(call: &Call, layout: &mut Layout) -> Result<Self> {
        let problem = &call.problem;
        let rows = layout.take(problem.rows * problem.row_bytes)?;
        let product = gemm_of(call).map(|gemm| Product::new(&gemm.all, Some(rows), layout));
        let result = call.swiglu.map(|swiglu| values_of(swiglu.result()));
        let bounded =
            (call.swiglu.filter(|it| !it.is_forward())).map_or(0, |it| it.result().count());
        Ok(Self {
            rows,
            product: product.transpose()?,
            scales: layout.take(problem.ranks * problem.scale_row_bytes())?,
            swiglu: layout.take(result.map_or(0, |values| values.bytes()))?,
            swiglu_bounds: [layout.take(2 * bounded)?, layout.take(4 * bounded)?],
        })
    }

    pub unsafe fn before(&self, queue: &Queue) -> Result<()> {
        match gemm_of(queue.call).zip(self.product.as_ref()) {
            // SAFETY: the product has room for D.
            Some((gemm, product)) if gemm.all.accumulate => unsafe {
                queue.copy(product.expected, gemm.all.d.addresses())
            },
            _ => Ok(()),
        }
    }

    pub unsafe fn after(&self, queue: &Queue) -> Result<()> {
        let call = queue.call;
        // SAFETY: the caller's promise is passed on.
        unsafe {
            self.compare_rows(queue)?;
            if call.problem.gathers_scales() {
                self.compare_block_scales(queue)?;
            }
            let Some((gemm, product)) = gemm_of(call).zip(self.product.as_ref()) else {
                return Ok(());
            };
            let (b, d) = (&gemm.all.b, &gemm.all.d);
            if b.dtype.is_fp8() && b.has_one_scale() && call.problem.scales == Scales::None {
                self.compare_common_scale(queue, gemm.all.readings()[1].usage.scale_inv)?;
            }
            product.queue(queue, gemm, self.rows)?;
            if let Some(swiglu) = call.swiglu.filter(|swiglu| !swiglu.is_forward()) {
                return self.compare_backward_swiglu(queue, &swiglu, d, product);
            }
            let named = Named::computed("the product", d.cols);
            queue.compare(named, values_of(d), product.expected, Some(product.bounds))?;
            (call.swiglu).map_or(Ok(()), |it| self.compare_forward_swiglu(queue, &it, d))
        }
    }

    /// No call writes the rows that this rank has given, so they are read only now.
    unsafe fn compare_rows(&self, queue: &Queue) -> Result<()> {
        let (call, problem) = (queue.call, &queue.call.problem);
        let (local, cols) = (problem.local, problem.row_bytes / call.dtype.size());
        let own = match local.fill_slot {
            true => call.memory.input.start,
            false => call.buffers.own() + problem.own_slot().start * problem.row_bytes,
        };
        let gathered = [
            (!problem.may_bypass_buffer()).then(|| call.buffers.own()),
            local.keep_copy.then_some(call.memory.copy.start),
        ];
        let named = Named {
            name: "the gathered rows",
            cols,
            slot_rows: Some(problem.slots().block()),
        };
        // SAFETY: each of the matrices has the rows of all ranks.
        unsafe {
            queue.all_gather(own, self.rows, problem.slots(), problem.row_bytes)?;
            gathered.into_iter().flatten().try_for_each(|start| {
                let actual = Values::new(start, problem.rows * cols, call.dtype);
                queue.compare(named, actual, self.rows, None)
            })
        }
    }

    unsafe fn compare_block_scales(&self, queue: &Queue) -> Result<()> {
        let (call, problem) = (queue.call, &queue.call.problem);
        let (ranks, bytes) = (problem.ranks, problem.scale_row_bytes());
        let room = call.buffers.room_for_scales().start;
        let own = match problem.local.fill_slot {
            true => call.memory.scale.start,
            false => room + problem.rank * bytes,
        };
        let copy = (problem.local.keep_scales).then_some(call.memory.scales_copy.start);
        let named = Named {
            name: "the gathered scales' bytes",
            cols: bytes,
            slot_rows: Some(1),
        };
        // SAFETY: each of the tables has a row for each rank.
        unsafe {
            queue.all_gather(own, self.scales, Slots::new(ranks, ranks), bytes)?;
            [room].into_iter().chain(copy).try_for_each(|start| {
                let actual = Values::new(start, ranks * bytes, DType::Byte);
                queue.compare(named, actual, self.scales, None)
            })
        }
    }

    /// The ranks have worked out the scale at `own` together, and so the call has not compared it.
    unsafe fn compare_common_scale(&self, queue: &Queue, own: Address) -> Result<()> {
        let (ranks, narrow) = (queue.call.problem.ranks, |it| {
            u32::try_from(it).unwrap_or(0)
        });
        let compare = CompareScales {
            own,
            table: self.scales,
            count: narrow(ranks),
            rank: narrow(queue.call.problem.rank),
            alarm: queue.execution.window.alarm_word(),
            code: UNEQUAL_SCALES,
            holds_stream: queue.aborts(),
        };
        // SAFETY: the table has an `f32` for each rank, and the alarm is the window's.
        unsafe {
            queue.all_gather(own, self.scales, Slots::new(ranks, ranks), size_of::<f32>())?;
            queue.launch(&compare)
        }
    }

    /// The product `d` has been found right, and SwiGLU's own kernel makes the same bits of it.
    unsafe fn compare_forward_swiglu(
        &self,
        queue: &Queue,
        swiglu: &Swiglu,
        d: &RawTensor,
    ) -> Result<()> {
        let result = swiglu.result();
        let named = Named::computed("SwiGLU's result", result.cols);
        // SAFETY: the places have room for the result.
        unsafe {
            queue.launch(&swiglu.on(d.rowwise.data, queue.moved(result, self.swiglu))?)?;
            queue.compare(named, values_of(result), self.swiglu, None)
        }
    }

    /// The fused GEMM does not store its product `d` here. The result is linear in the product, so
    /// SwiGLU's backward turns the product's bounds into the result's.
    unsafe fn compare_backward_swiglu(
        &self,
        queue: &Queue,
        swiglu: &Swiglu,
        d: &RawTensor,
        product: &Product,
    ) -> Result<()> {
        let (result, [narrow_bounds, bounds]) = (swiglu.result(), self.swiglu_bounds);
        let expected = queue.moved(result, self.swiglu);
        let in_16_bits = RawTensor::new(narrow_bounds, result.rows, result.cols, d.dtype);
        let product_bounds = Values::new(product.bounds, d.count(), DType::F32);
        let rounding = rounding::of_swiglu_backward(d.dtype, result.dtype);
        let named = Named::computed("the gradient of SwiGLU's input", result.cols);
        // SAFETY: each place has room for what it gets. The product is not needed once it has been used.
        unsafe {
            queue.launch(&swiglu.on(product.expected, expected)?)?;
            queue.convert(product_bounds, product.expected, d.dtype)?;
            queue.launch(&swiglu.on(product.expected, in_16_bits)?)?;
            queue.convert(values_of(&in_16_bits), bounds, DType::F32)?;
            queue.widen(values_of(&expected), bounds, rounding)?;
            queue.compare(named, values_of(result), self.swiglu, Some(bounds))
        }
    }
}
