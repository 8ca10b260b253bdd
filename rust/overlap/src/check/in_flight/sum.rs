//! Checks a sum over ranks, of their products or of their buffers.
//!
//! # Safety
//! The `unsafe` methods need places that were laid out for the queue's call.
#![allow(clippy::missing_safety_doc, reason = "the module states it once")]

use te_overlap_device::{Address, DType, Result, Sum, Values};
use te_overlap_plan::{Operation, Slots};

use super::product::{self, Product, with_epilogue_output_at};
use super::queue::{Named, Queue, rows_at, sum_of};
use super::rounding;
use super::scratch::Layout;
use crate::request::{Call, Pieces};

const BOUND_BYTES: usize = size_of::<f32>();

/// Where the check has this rank's part, what NCCL brings, and their sum.
pub(super) struct Places {
    /// This rank's part for all ranks: its product, or a copy of its buffer.
    part: Address,
    product: Option<Product>,
    /// A block for each rank's part of this rank's rows. Then for the parts' bounds.
    received: Address,
    scales: Address,
    /// Like the output.
    expected: Address,
    /// An `f32` for each of its elements, if it is a sum of products.
    bounds: Address,
    /// What the output held, if the sum is added to it.
    earlier_output: Address,
    gelu_input: Address,
}

/// The GEMM whose products are summed. A bulk call's are not.
fn gemm_of<'a>(call: &'a Call) -> Option<&'a Pieces> {
    (call.gemm.as_ref()).filter(|_| call.problem.operation.sends_products())
}

fn cols_of(call: &Call) -> usize {
    call.problem.row_bytes / call.dtype.size()
}

fn output_of(call: &Call) -> Values {
    let output = &call.memory.output;
    Values::new(
        output.start,
        output.len() / call.sum_type.size(),
        call.sum_type,
    )
}

impl Places {
    pub fn new(call: &Call, layout: &mut Layout) -> Result<Self> {
        let (problem, output) = (&call.problem, output_of(call));
        let product = gemm_of(call).map(|gemm| Product::new(&gemm.all, None, layout));
        let product = product.transpose()?;
        let bound_bytes = product.as_ref().map_or(0, |_| BOUND_BYTES);
        let received_row_bytes = problem.row_bytes.max(cols_of(call) * bound_bytes);
        let gelu_input = call.activation.and_then(|gemm| gemm.epilogue_output());
        Ok(Self {
            part: match &product {
                Some(product) => product.expected,
                None => layout.take(problem.rows * problem.row_bytes)?,
            },
            product,
            received: layout.take(problem.slots().padded_rows() * received_row_bytes)?,
            scales: layout.take(problem.ranks * size_of::<f32>())?,
            expected: layout.take(output.bytes())?,
            bounds: layout.take(output.count * bound_bytes)?,
            earlier_output: layout.take(usize::from(problem.local.accumulate) * output.bytes())?,
            gelu_input: layout.take(gelu_input.map_or(0, |(_, it)| it.addresses().len()))?,
        })
    }

    /// The sum may replace the buffer, or the GEMM's inputs.
    pub unsafe fn before(&self, queue: &Queue) -> Result<()> {
        let (call, problem) = (queue.call, &queue.call.problem);
        // SAFETY: each place has room for what it gets.
        unsafe {
            if problem.local.accumulate {
                queue.copy(self.earlier_output, call.memory.output.clone())?;
            }
            match gemm_of(call).zip(self.product.as_ref()) {
                Some((gemm, product)) => {
                    product.queue(queue, gemm, gemm.all.readings()[1].usage.data)
                }
                None => {
                    let buffer = rows_at(call.buffers.own(), 0..problem.rows, problem.row_bytes);
                    queue.await_filled_buffer()?;
                    queue.copy(self.part, buffer)
                }
            }
        }
    }

    pub unsafe fn after(&self, queue: &Queue) -> Result<()> {
        let (call, problem) = (queue.call, &queue.call.problem);
        let (cols, output) = (cols_of(call), output_of(call));
        let named = Named::computed("the sum", cols);
        let (slots, ranks) = (problem.slots(), problem.ranks);
        // SAFETY: each place has room for what it gets.
        unsafe {
            if problem.scales_parts() {
                let (own, table) = (call.memory.scale.start, Slots::new(ranks, ranks));
                queue.all_gather(own, self.scales, table, size_of::<f32>())?;
            }
            let parts = Values::new(self.part, cols, call.dtype);
            self.reduce(queue, parts, self.expected, call.sum_type)?;
            let Some(product) = &self.product else {
                return queue.compare(named, output, self.expected, None);
            };
            let bounds = Values::new(product.bounds, cols, DType::F32);
            self.reduce(queue, bounds, self.bounds, DType::F32)?;
            if problem.operation == Operation::GemmAllReduce {
                for (all, size) in [
                    (self.expected, output.dtype.size()),
                    (self.bounds, BOUND_BYTES),
                ] {
                    let own = all + problem.own_slot().start * cols * size;
                    queue.all_gather(own, all, slots, cols * size)?;
                }
            }
            if output.count == 0 {
                return Ok(());
            }
            self.finish(queue, output.at(self.expected))?;
            queue.compare(named, output, self.expected, Some(self.bounds))
        }
    }

    /// Sums this rank's rows of all ranks' matrices, whose first row is like `row`, into its rows of `total`.
    unsafe fn reduce(
        &self,
        queue: &Queue,
        row: Values,
        total: Address,
        dtype: DType,
    ) -> Result<()> {
        let problem = &queue.call.problem;
        let (slots, own, row_bytes) = (problem.slots(), problem.own_slot(), row.bytes());
        let send = |owner| rows_at(row.start, slots.of(owner), row_bytes);
        let block = |rank| slots.in_block(rank, &(0..own.len()));
        let rows_before = match problem.operation {
            Operation::GemmAllReduce => own.start,
            _ => 0,
        };
        let output = total + rows_before * row.count * dtype.size();
        let first = Values::new(self.received, own.len() * row.count, row.dtype);
        let has_scales = row.dtype.is_fp8() && problem.scales_parts();
        let sum = Sum {
            scales: if has_scales { self.scales } else { 0 },
            invert_scales: problem.operation.sends_products(),
            ..sum_of(
                first,
                problem.ranks,
                slots.block() * row_bytes,
                output,
                dtype,
            )
        };
        // SAFETY: the caller vouches for both matrices, and `received` has a block for each rank.
        unsafe {
            queue.all_to_all(send, |rank| rows_at(self.received, block(rank), row_bytes))?;
            if own.is_empty() {
                Ok(())
            } else {
                queue.launch(&sum)
            }
        }
    }

    /// Takes the `expected` sum through its rounding, and through what the call applies to it.
    unsafe fn finish(&self, queue: &Queue, expected: Values) -> Result<()> {
        let (call, rounding) = (queue.call, rounding::to(expected.dtype));
        // SAFETY: all places are like the output, and the GEMM is the call's, moved to them.
        unsafe {
            queue.widen(expected, self.bounds, rounding)?;
            if call.problem.local.accumulate {
                queue.launch(&Sum {
                    others: self.earlier_output,
                    ..sum_of(expected, 2, 0, expected.start, expected.dtype)
                })?;
                queue.widen(expected, self.bounds, rounding)?;
            }
            let Some(activation) = call.activation else {
                return Ok(());
            };
            let mut gemm = with_epilogue_output_at(activation, self.gelu_input);
            gemm.d = queue.moved(&activation.d, expected.start);
            product::run(queue, &gemm)?;
            queue.widen(expected, self.bounds, rounding::through_gelu(rounding))
        }
    }
}
