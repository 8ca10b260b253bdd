//! Makes a call's product again with the library's GEMM, and bounds its rounding.

use te_overlap_device::{Address, DType, Error, Magnitudes, Result, Values};
use te_overlap_gemm::{Gemm, RawOperands, RawTensor, Reading, Tensor, Usage};
use te_overlap_plan::Grain;

use super::queue::{Queue, values_of};
use super::rounding;
use super::scratch::Layout;
use crate::request::Pieces;

/// Where the check has a product, and what it needs to make it.
pub(super) struct Product {
    /// Like D.
    pub expected: Address,
    /// An `f32` for each of its elements.
    pub bounds: Address,
    /// What the epilogue writes besides D.
    epilogue_output: Address,
    /// Room for A and B without their signs.
    magnitudes: [Address; 2],
}

impl Product {
    /// `b` is the check's own copy of B, if it has one that may be overwritten.
    pub fn new(gemm: &RawOperands, b: Option<Address>, layout: &mut Layout) -> Result<Self> {
        let mut like = |tensor: &RawTensor| layout.take(tensor.count() * tensor.dtype.size());
        let epilogue_output = gemm.epilogue_output().map(|(_, tensor)| like(&tensor));
        Ok(Self {
            epilogue_output: epilogue_output.unwrap_or(Ok(0))?,
            magnitudes: [like(&gemm.a)?, b.map_or_else(|| like(&gemm.b), Ok)?],
            expected: like(&gemm.d)?,
            bounds: layout.take(gemm.d.count() * size_of::<f32>())?,
        })
    }

    /// Fills `expected` and `bounds`, with B's elements read at `b`. A GEMM that accumulates adds to
    /// what `expected` holds.
    ///
    /// # Safety
    /// It must have been made for the GEMM of `pieces`, and `b` have room for B.
    pub unsafe fn queue(&self, queue: &Queue, pieces: &Pieces, b: Address) -> Result<()> {
        let (library, given) = (library_of(queue)?, pieces.all);
        let [of_a, of_b] = given.readings();
        let mut gemm = with_epilogue_output_at(given, self.epilogue_output);
        gemm.b = read_at(&given.b, of_b, b);
        gemm.d = queue.moved(&given.d, self.expected);
        let (expected, [a_magnitudes, b_magnitudes]) = (values_of(&gemm.d), self.magnitudes);

        let mut unsigned = RawOperands::new(
            read_at(&given.a, of_a, a_magnitudes),
            read_at(&given.b, of_b, b_magnitudes),
            RawTensor::new(self.bounds, given.d.rows, given.d.cols, DType::F32),
        );
        (unsigned.transa, unsigned.transb) = (given.transa, given.transb);
        let magnitudes = |tensor: &RawTensor, start, to| Magnitudes {
            from: Values::new(start, tensor.count(), tensor.dtype),
            to,
        };
        // SAFETY: both GEMMs are the call's, with tensors of the same shapes in the check's memory.
        unsafe {
            multiply(queue, &pieces.with(gemm))?;
            if library.multiplies() {
                queue.launch(&magnitudes(&given.a, of_a.usage.data, a_magnitudes))?;
                queue.launch(&magnitudes(&given.b, b, b_magnitudes))?;
                multiply(queue, &pieces.with(unsigned))?;
            } else {
                queue.convert(expected, self.bounds, DType::F32)?;
            }
            let rounding = rounding::of_gemm(&given, library.fused_accumulation());
            queue.widen(expected, self.bounds, rounding)
        }
    }
}

/// `gemm` with any bias gradient or GELU's input going to `data`.
pub(super) fn with_epilogue_output_at(mut gemm: RawOperands, data: Address) -> RawOperands {
    let output = if gemm.grad {
        &mut gemm.bias
    } else {
        &mut gemm.gelu
    };
    if let Some(tensor) = output {
        tensor.rowwise.data = data;
    }
    gemm
}

/// The form of `tensor` that a GEMM reads, with its elements at `data`.
fn read_at(tensor: &RawTensor, reading: Reading, data: Address) -> RawTensor {
    let usage = Usage {
        data,
        ..reading.usage
    };
    tensor.only(reading.form, usage)
}

fn library_of<'a>(queue: &Queue<'a>) -> Result<&'a dyn Gemm> {
    (queue.execution.gemm).ok_or_else(|| Error::Invalid("the call has no GEMM".into()))
}

/// In one piece, unless the operands' format allows only a GEMM for each slot.
unsafe fn multiply(queue: &Queue, pieces: &Pieces) -> Result<()> {
    let problem = &queue.call.problem;
    let cuts = match problem.grain {
        Grain::Slots => Vec::from_iter(problem.slots().all().filter(|rows| !rows.is_empty())),
        _ => Vec::from([0..problem.rows; 1]),
    };
    cuts.iter().try_for_each(|rows| {
        let piece = pieces.rows(rows);
        // SAFETY: the caller vouches for the operands. Outside the call nothing else uses the room for
        // a piece's scales.
        unsafe {
            piece.scales.map_or(Ok(()), |it| queue.launch(&it))?;
            run(queue, &piece.operands)
        }
    })
}

/// Queues one GEMM on the library.
///
/// # Safety
/// The operands must be like those of a checked call, and lie in its tensors or the check's memory.
pub(super) unsafe fn run(queue: &Queue, gemm: &RawOperands) -> Result<()> {
    let (library, execution) = (library_of(queue)?, queue.execution);
    // SAFETY: the caller's promise is passed on.
    unsafe {
        let gemm = gemm.map(|tensor| Tensor::on_device(execution.device().info().id, tensor));
        library.run_checked(&gemm, execution.sms, queue.stream)
    }
}
