//! A call's GEMM as the fused GEMM takes it.

use te_overlap_device::DType;
use te_overlap_fused::{Epilogue, Form, FusedCall, Generation, Matrix};
use te_overlap_gemm::{Accumulation, RawOperands, Scaling, overlap};

use super::Call;

/// The kernel may also read or write the call's other memory, in vectors of this many bytes.
const ALIGNMENT: usize = 16;

impl Call<'_> {
    /// `None` if the GEMM has a scaling, layout, epilogue or place that only a library serves. The
    /// kernel itself [decides](FusedCall::fusable) on the types and the matrices' alignment.
    pub fn fused_call(
        &self,
        generation: &'static Generation,
        accumulation: Accumulation,
    ) -> Option<FusedCall> {
        let all = &self.gemm.as_ref()?.all;
        let RawOperands { a, b, d, bias, .. } = all;
        let ([w, x], problem) = (all.readings(), &self.problem);
        let (rows, m, k) = (problem.rows, problem.m, problem.k);
        let matrix = |address, [rows, columns]: [usize; 2], dtype| Matrix {
            address,
            rows,
            columns,
            dtype,
        };
        let (form, w_shape) = match (w.k_inner, a.dtype.is_fp8(), accumulation) {
            (true, true, Accumulation::Split) => (Form::SplitAccumulation, [m, k]),
            (true, ..) => (Form::KMajor, [m, k]),
            (false, ..) => (Form::MnMajor, [k, m]),
        };
        let result = matrix(d.rowwise.data, [rows, m], d.dtype);
        let epilogue = match bias {
            _ if all.accumulate || all.gelu.is_some() => return None,
            None => Epilogue::plain(result),
            Some(_) if all.grad => return None,
            Some(bias) => Epilogue::bias(result, matrix(bias.rowwise.data, [1, m], bias.dtype))?,
        };
        // cuBLAS refuses two E5M2 inputs, and what is refused must not depend on the sizes.
        let types_fit = [a.dtype, b.dtype] != [DType::E5M2; 2]
            && [a.scaling, b.scaling] == [Scaling::PerTensor; 2]
            && (!problem.operation.sends_products() || self.sum_type == d.dtype);
        let memory = &self.memory;
        let private = [&memory.output, &memory.addend, &memory.copy];
        let is_aligned = private
            .iter()
            .all(|range| range.start.is_multiple_of(ALIGNMENT));
        // A library's sum follows all its GEMMs, and so may replace their inputs.
        let sums_apart = (all.extents().iter()).all(|(_, used)| !overlap(used, &memory.output));
        (x.k_inner && types_fit && is_aligned && sums_apart).then(|| FusedCall {
            generation,
            form,
            x: matrix(x.usage.data, [rows, k], b.dtype),
            w: matrix(w.usage.data, w_shape, a.dtype),
            scales: [x.usage.scale_inv, w.usage.scale_inv],
            epilogue,
        })
    }
}
