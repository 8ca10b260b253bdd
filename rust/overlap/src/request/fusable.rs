//! A call's GEMM as the fused GEMM takes it.

use te_overlap_fused::{FusedCall, Generation};
use te_overlap_gemm::{Accumulation, overlap};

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
        let sum_fits = !self.problem.operation.sends_products() || self.sum_type == all.d.dtype;
        let memory = &self.memory;
        let private = [&memory.output, &memory.addend, &memory.copy];
        let is_aligned = private
            .iter()
            .all(|range| range.start.is_multiple_of(ALIGNMENT));
        // A library's sum follows all its GEMMs, and so may replace their inputs.
        let sums_apart = (all.extents().iter()).all(|(_, used)| !overlap(used, &memory.output));
        let call = FusedCall::of(generation, all, accumulation)
            .filter(|_| sum_fits && is_aligned && sums_apart)?;
        match self.swiglu {
            Some(swiglu) => call.then(swiglu, self.problem.slots().block()),
            None => Some(call),
        }
    }
}
