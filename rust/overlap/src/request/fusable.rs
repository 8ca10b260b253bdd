//! Whether the fused GEMM can take a call's operands.

use te_overlap_device::{Address, DType, FusedVariant};
use te_overlap_gemm::{Accumulation, RawOperands, Scaling, overlap};
use te_overlap_plan::FusedForm;

use super::Call;

/// The tensor memory accelerator needs each matrix and each row to start on a multiple of this.
const ALIGNMENT: usize = 16;

/// A call's GEMM, as the fused one takes it.
#[derive(Clone, Copy)]
pub(crate) struct FusedOperands {
    /// With no width yet.
    variant: FusedVariant,
    pub x: Address,
    pub w: Address,
    pub d: Address,
    pub bias: Address,
    pub scales: [Address; 2],
}

impl FusedOperands {
    pub fn form(&self) -> FusedForm {
        self.variant.form
    }

    pub fn variant(&self, width: usize) -> FusedVariant {
        FusedVariant {
            width,
            ..self.variant
        }
    }
}

impl Call<'_> {
    /// `None` if the GEMM has a type, layout, epilogue or place that only a library serves.
    pub fn fused_operands(&self, accumulation: Accumulation) -> Option<FusedOperands> {
        let all = &self.gemm.as_ref()?.all;
        let RawOperands { a, b, d, bias, .. } = all;
        let ([w, x], problem) = (all.readings(), &self.problem);
        let form = match (a.dtype.is_fp8(), w.k_inner, accumulation) {
            (true, true, Accumulation::Split) => FusedForm::SplitAccumulation,
            (true, true, Accumulation::Fast) | (false, true, _) => FusedForm::KMajor,
            (false, false, _) => FusedForm::MnMajor,
            (true, false, _) => return None,
        };
        let inputs_fit = match a.dtype.is_fp8() {
            // cuBLAS refuses two E5M2 inputs, and what is refused must not depend on the sizes.
            true => [a.dtype, b.dtype].contains(&DType::E4M3),
            false => a.dtype == d.dtype,
        };
        let types_fit = inputs_fit
            && matches!(d.dtype, DType::Bf16 | DType::F16)
            && [a, b]
                .iter()
                .all(|input| input.scaling == Scaling::PerTensor)
            && (!problem.operation.sends_products() || self.sum_type == d.dtype);
        let epilogue_fits = !all.accumulate
            && all.gelu.is_none()
            && bias.is_none_or(|bias| !all.grad && bias.dtype == d.dtype);
        let operands = FusedOperands {
            variant: FusedVariant {
                form,
                width: 0,
                x_type: b.dtype,
                w_type: a.dtype,
                d_type: d.dtype,
                has_bias: bias.is_some(),
            },
            x: x.usage.data,
            w: w.usage.data,
            d: d.rowwise.data,
            bias: bias.map_or(0, |bias| bias.rowwise.data),
            scales: [x.usage.scale_inv, w.usage.scale_inv],
        };
        let memory = &self.memory;
        let private = [&memory.output, &memory.addend, &memory.copy].map(|range| range.start);
        let starts = [operands.x, operands.w, operands.d, operands.bias];
        let mut offsets = starts
            .into_iter()
            .chain(private)
            .chain([problem.k_bytes(), d.row_bytes()]);
        let is_aligned = offsets.all(|offset| offset.is_multiple_of(ALIGNMENT));
        // A library's sum follows all its GEMMs, and so may replace their inputs.
        let sums_apart = (all.extents().iter()).all(|(_, used)| !overlap(used, &memory.output));
        (x.k_inner && types_fit && epilogue_fits && is_aligned && sums_apart).then_some(operands)
    }
}
