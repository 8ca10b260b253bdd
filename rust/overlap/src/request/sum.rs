//! Checks a GEMM that feeds a sum over ranks.

use te_overlap_device::{Address, Result, ensure};
use te_overlap_gemm::{RawOperands, RawTensor, Shape, scalar_extent};
use te_overlap_plan::{Operation, Scales};

use super::context::{Context, UNPLACED, check_sizes};
use super::{Call, GemmSum, Pieces, PrivateBytes};
use crate::capacity::BufferShape;

/// The contracted width of a GEMM on zeros. Such a GEMM applies an epilogue alone, with the same bits
/// as the library gives it in any other.
const ZERO_WIDTH: usize = 16;

impl<'a> Context<'_, 'a> {
    pub(super) fn gemm_sum(&self, work: &GemmSum) -> Result<Option<Call<'a>>> {
        let (names, given) = (self.names, work.operands.raw_on(self.device, self.names)?);
        given.a.check_cuttable(names.a)?;
        given.b.check_cuttable(names.b)?;
        let shape @ Shape { m, n, k } = given.shape();
        check_sizes(shape)?;
        let (operation, summed_rows) = match work.is_all_reduce {
            true => (Operation::GemmAllReduce, n),
            false => (Operation::GemmScatter, self.own_slot(n).len()),
        };
        let mut product = given;
        (product.gelu, product.accumulate) = (None, false);
        let (name, output) = match work.output {
            Some(output) => {
                ensure!(
                    !given.accumulate,
                    "accumulate does not work with reduce-scatter"
                );
                ensure!(
                    given.gelu.is_none(),
                    "GELU (pre_gelu_out) does not work with reduce-scatter"
                );
                ensure!(k > 0, "A is {}, which is empty", given.a);
                ("rs_output", output.raw_on(self.device, "rs_output")?)
            }
            None => {
                product.d = RawTensor::new(0, n, m, given.d.dtype);
                (names.d, given.d)
            }
        };
        product.d.rowwise.data = UNPLACED;
        product.check(names)?;
        let travels = BufferShape::new(n, m, product.d.dtype);
        if work.output.is_some() {
            let capacity = &self.buffers.capacity;
            capacity.check("the product of A and B", &travels)?;
        }
        self.check_sum_output(name, &output, (summed_rows, m))?;
        ensure!(
            !work.is_all_reduce || output.dtype == travels.dtype,
            "an all-reduce of {} cannot give {}",
            travels.dtype,
            output.dtype
        );
        self.check_gemm_outside(&product, &travels)?;
        self.check_outside(name, &output, &travels)?;
        // GELU exists only as a GEMM's epilogue, so it gets a GEMM that adds nothing to the output.
        let activation = |zeros| {
            let mut gemm = gemm_on_zeros(zeros, output);
            (gemm.gelu, gemm.grad, gemm.accumulate) = (given.gelu, given.grad, true);
            (given.gelu.is_some() && output.count() > 0).then_some(gemm)
        };
        activation(UNPLACED).map_or(Ok(()), |gemm| gemm.check(names))?;
        if m * n == 0 {
            return Ok(None);
        }

        let element = travels.dtype.size();
        let private = PrivateBytes {
            // A rank cannot tell whether a peer has k = 0, and all must grow in the same calls.
            zeros: usize::from(work.output.is_none()) * m.max(n) * ZERO_WIDTH * element,
            addend: usize::from(given.accumulate) * output.count() * element,
        };
        let buffers = (self.reserve)(operation, &travels, private)?;
        let bias = product.bias.filter(|_| work.adds_bias);
        if k == 0 {
            product = gemm_on_zeros(buffers.zeros, product.d);
        }
        (product.bias, product.d.rowwise.data) = (bias, buffers.staging);
        let pieces = Pieces::new(product, n, buffers.room_for_scales());
        let (activation, addend) = (activation(buffers.zeros), buffers.addend);

        let mut call = self.call(operation, travels, buffers, Some(&product));
        let problem = &mut call.problem;
        (problem.grain, problem.tail_basis) =
            (pieces.grain(problem.slots().block()), work.tail_basis);
        (problem.local.accumulate, problem.local.activate) =
            (given.accumulate, activation.is_some());
        if product.d.dtype.is_fp8() && product.d.scale != 0 {
            (problem.scales, call.memory.scale) = (Scales::PerRank, scalar_extent(product.d.scale));
        }
        (call.gemm, call.activation) = (Some(pieces), activation);
        call.memory.addend = addend..addend + private.addend;
        // D's amax and a bias gradient come from this rank's product alone, so they are no results.
        call.sum_into(&output);
        let pre_gelu = activation.and_then(|gemm| gemm.epilogue_output());
        call.results
            .extend(pre_gelu.map(|(_, tensor)| tensor.addresses()));
        Ok(Some(call))
    }
}

fn gemm_on_zeros(zeros: Address, d: RawTensor) -> RawOperands {
    let input = |rows| RawTensor::new(zeros, rows, ZERO_WIDTH, d.dtype);
    RawOperands::new(input(d.cols), input(d.rows), d)
}
