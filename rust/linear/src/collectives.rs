//! A pass's collectives without its GEMMs, for a rank whose caller multiplies.
//!
//! Peers may run the whole pass, so this rank makes the same requests of the engine in the same order.
//! Its gather has a weight with no rows, and the "product" that it sums is a copy of the caller's rows.

use te_overlap::engine::{GatherGemm, Work};
use te_overlap_device::{Result, Stream, ensure};
use te_overlap_gemm::{Gemm, Operands, RawOperands, RawTensor};

use crate::call::Shaped;
use crate::schedule::{self, Moves, Step};
use crate::{Call, Queue};

impl Queue<'_> {
    /// Gathers or sums `x` into `y`, or in a backward pass `y` into `dx`. The layer must have as many
    /// outputs as inputs, and its weights are not read.
    ///
    /// # Safety
    /// See [`Queue`].
    pub unsafe fn collectives(&self, call: &Call, is_backward: bool) -> Result<()> {
        let (linear, tensors) = (call.linear, call.tensors);
        ensure!(
            linear.inputs == linear.outputs && linear.prologue.is_none() && linear.fp8.is_none(),
            "a pass without GEMMs keeps the width and the type of its rows"
        );
        let sums = is_backward == linear.is_column();
        ensure!(
            sums || !linear.has_all_tokens,
            "this pass has no collective"
        );
        let (rows, result) = match is_backward {
            true => (call.y(), call.like_x(tensors.dx)),
            false => (call.like_x(tensors.x), call.y()),
        };
        let copy = CopyRows { queue: self, rows };
        // SAFETY: both matrices are the call's.
        unsafe {
            match (sums, is_backward) {
                (false, _) => copy.gather(&call.shaped(call.gather, linear.dtype)?, result),
                (true, false) => copy.sum(call, &call.shaped(call.sum, linear.dtype)?, result),
                (true, true) => copy.column_backward(call, result),
            }
        }
    }
}

/// Stands in for a GEMM whose product is `rows`, which are a part of a call's memory.
///
/// The engine cuts a GEMM by the rows of B. It is given a B of one column at the address of `rows`, so
/// a piece's offset in elements is the index of its first row.
struct CopyRows<'a> {
    queue: &'a Queue<'a>,
    rows: RawTensor,
}

impl CopyRows<'_> {
    /// # Safety
    /// `all` must be a part of a call's memory.
    unsafe fn gather(&self, gather: &Shaped, all: RawTensor) -> Result<()> {
        let (queue, RawTensor { cols, dtype, .. }) = (self.queue, self.rows);
        let [no_weight, no_product] =
            [(0, cols), (all.rows, 0)].map(|(rows, cols)| RawTensor::new(0, rows, cols, dtype));
        // SAFETY: the caller vouches for `all`, and the operands are the rows and two empty matrices.
        let work = Work::GatherGemm(unsafe {
            GatherGemm {
                operands: queue.trust_all(RawOperands::new(no_weight, self.rows, no_product)),
                is_in_buffer: false,
                has_common_scale: false,
                gathered: Some(queue.trust(all)),
                swiglu: None,
            }
        });
        self.run_collective(gather, work)
    }

    /// # Safety
    /// `total` must be a part of the call's memory.
    unsafe fn sum(&self, call: &Call, sum: &Shaped, total: RawTensor) -> Result<()> {
        let rows = self.rows;
        let [a, b] = [rows.cols, rows.rows]
            .map(|length| RawTensor::new(rows.rowwise.data, length, 1, rows.dtype));
        let operands = RawOperands::new(a, b, sum.view.matrix());
        // SAFETY: A and B lie within the rows, and the caller vouches for `total`.
        unsafe { (self.queue).multiply_and_sum(call.linear, sum, operands, total, self) }
    }

    /// Follows the pass's schedule, with the rows as the sum of its dgrads.
    ///
    /// # Safety
    /// See [`Queue`].
    unsafe fn column_backward(&self, call: &Call, dx: RawTensor) -> Result<()> {
        let (queue, linear) = (self.queue, call.linear);
        let gather = call.shaped(call.gather, linear.dtype)?;
        let sum = call.shaped(call.sum, linear.dtype)?;
        let steps = schedule::steps(linear, Moves::default());
        let parts = sum.view.matrix().some_rows(&(0..linear.tokens));
        let total = match linear.has_all_tokens {
            true => parts,
            false => sum.view.own_slot(),
        };
        // SAFETY: all are the call's tensors, or of their size in a buffer that is this rank's between calls.
        unsafe {
            if steps.contains(&Step::DgradIntoSum) {
                return self.sum(call, &sum, dx);
            }
            if linear.gathers_input_again() {
                queue.copy(gather.view.own_slot(), call.tensors.x)?;
            }
            queue.copy(parts, self.rows.rowwise.data)?;
            for step in steps {
                match step {
                    Step::Gather { .. } => self.run_collective(&gather, Work::AllGather(None))?,
                    Step::Sum(_) => self.run_collective(&sum, Work::ReduceScatter(None, None))?,
                    Step::Run(_) | Step::GatherIntoDgrad | Step::DgradIntoSum => {}
                }
            }
            queue.copy(dx, total.rowwise.data)
        }
    }

    fn run_collective(&self, on: &Shaped, work: Work) -> Result<()> {
        on.view.run(work, self, self.queue.stream)
    }
}

impl Gemm for CopyRows<'_> {
    fn multiplies(&self) -> bool {
        false
    }

    fn run(&self, piece: &Operands, _sms: usize, stream: Stream) -> Result<()> {
        let first = (piece.b.rowwise.data - self.rows.rowwise.data) / self.rows.dtype.size();
        let from = self.rows.some_rows(&(first..first + piece.d.rows));
        // SAFETY: only the engine calls this, with pieces of the operands in `sum`. So D is valid, and has
        // the size of these rows.
        unsafe { self.queue.on(stream).copy(*piece.d, from.rowwise.data) }
    }
}
