//! A linear layer on the device, and its reference on the CPU.

use std::sync::Arc;

use super::spec::{Operation, Spec, Weights};
use super::values::{Key, rounded, scale_of, transposed_if, widened};
use crate::{Array, DType, Device, Operands, Result, Tensor};

const WEIGHT_SCALE_INV: f32 = 0.5;

/// One rank's weight, bias and FP8 scales. Each differs from those of the other ranks.
pub struct Layer {
    spec: Spec,
    product_type: DType,
    weight: Array,
    bias: Array,
    weight_scale_inv: Array,
    input_scale_inv: Array,
    product_scale: Array,
    /// Receives the largest magnitude of an FP8 product.
    pub(super) amax: Array,
}

impl Spec {
    /// The GEMM's contracted width `k`, and the product's width `m`.
    fn k_and_m(&self) -> (usize, usize) {
        match self.operation {
            Operation::RingRs | Operation::PipelineRs => (self.width, self.cols),
            _ => (self.cols, self.width),
        }
    }

    /// The weight's non-zero entries as (column, value), equally many for each row in turn.
    fn weight_entries(&self, rank: usize) -> Vec<(usize, f32)> {
        let ((k, m), key) = (self.k_and_m(), self.key.and(rank));
        let per_row = match self.weights {
            Weights::Sparse => k.div_ceil(m).max(3).min(k),
            Weights::Dense => k,
            Weights::Identity => return (0..m).map(|col| (col, 1.0)).collect(),
        };
        let sign = |index| [-1.0, 1.0][key.and(index).below(2)];
        let entry = |index| ((key.below(k) + index) % k, sign(index));
        (0..m * per_row).map(entry).collect()
    }

    fn bias_values(&self, rank: usize) -> Vec<f32> {
        let max = if self.bias { 3 } else { 0 };
        Key(!self.key.and(rank).0).matrix(0..1, self.k_and_m().1, max)
    }

    /// An all-gather + GEMM needs one scale on all ranks.
    fn input_scale(&self, rank: usize) -> f32 {
        let is_shared = self.operation == Operation::RingAg;
        scale_of(if is_shared { 0 } else { rank })
    }
}

impl Layer {
    /// Uploads the operands of `rank`.
    pub fn new(
        device: &Arc<dyn Device>,
        rank: usize,
        spec: &Spec,
        product_type: DType,
    ) -> Result<Self> {
        let ((k, m), entries) = (spec.k_and_m(), spec.weight_entries(rank));
        let mut weight = vec![0.0; m * k];
        for (row, entries) in weight.chunks_mut(k).zip(entries.chunks(entries.len() / m)) {
            entries.iter().for_each(|&(col, value)| row[col] = value);
        }
        let weight = transposed_if(!spec.transa, weight, k);
        let (rows, cols) = if spec.transa { (m, k) } else { (k, m) };
        // No GEMM takes two e5m2 inputs.
        let is_fp8 = spec.dtype.is_fp8();
        let weight_type = if is_fp8 { DType::E4M3 } else { spec.dtype };
        let scalar = |value| Array::new(device, 1, 1, DType::F32, &[value]);
        Ok(Self {
            spec: *spec,
            product_type,
            weight: Array::new(device, rows, cols, weight_type, &weight)?,
            bias: Array::new(device, 1, m, widened(product_type), &spec.bias_values(rank))?,
            weight_scale_inv: scalar(WEIGHT_SCALE_INV)?,
            input_scale_inv: scalar(spec.input_scale(rank).recip())?,
            product_scale: scalar(scale_of(rank))?,
            amax: scalar(0.0)?,
        })
    }

    /// `input` with this rank's scale, which counts only in FP8.
    pub(super) fn scaled<'a>(&'a self, input: Tensor<'a>) -> Result<Tensor<'a>> {
        input.with_scale_inv(self.input_scale_inv.tensor())
    }

    /// The GEMM from `input` to `product`.
    pub fn operands<'a>(&'a self, input: Tensor<'a>, product: Tensor<'a>) -> Result<Operands<'a>> {
        let weight = (self.weight.tensor()).with_scale_inv(self.weight_scale_inv.tensor())?;
        let product =
            product.with_scale_and_amax(self.product_scale.tensor(), self.amax.tensor())?;
        let mut operands = Operands::new(weight, self.scaled(input)?, product);
        (operands.transa, operands.transb) = (self.spec.transa, self.spec.transb);
        operands.bias = self.spec.bias.then(|| self.bias.tensor());
        Ok(operands)
    }

    /// What `rank` computes from rows of `input`, before it scales and rounds the product.
    pub(super) fn exact_product(&self, rank: usize, input: Vec<f32>) -> Vec<f32> {
        let (spec, (k, m)) = (&self.spec, self.spec.k_and_m());
        if spec.weights == Weights::Identity {
            return input;
        }
        let (entries, bias) = (spec.weight_entries(rank), spec.bias_values(rank));
        let factor = match spec.dtype.is_fp8() {
            true => WEIGHT_SCALE_INV / spec.input_scale(rank),
            false => 1.0,
        };
        let mut product = Vec::with_capacity(input.len() / k * m);
        for row in input.chunks(k) {
            for (entries, bias) in entries.chunks(entries.len() / m).zip(&bias) {
                let dot: f32 = entries.iter().map(|&(col, value)| row[col] * value).sum();
                product.push(factor * dot + bias);
            }
        }
        product
    }

    /// What `rank` stores for an exact product.
    pub(super) fn stored(&self, rank: usize, mut exact: Vec<f32>) -> Vec<f32> {
        if self.product_type.is_fp8() {
            exact.iter_mut().for_each(|value| *value *= scale_of(rank));
        }
        rounded(exact, self.product_type)
    }

    /// What `rank` stores for rows of `input`.
    pub fn product(&self, rank: usize, input: Vec<f32>) -> Vec<f32> {
        self.stored(rank, self.exact_product(rank, input))
    }
}
