//! Moves tensors in host memory to and from fp32.
//!
//! Every function needs its tensor to be valid host memory.
#![allow(clippy::missing_safety_doc, reason = "the module states it once")]

use te_overlap_device::{Address, host_memory};

use crate::{BlockScales, RawTensor, Reading, Usage, swapped_if};

unsafe fn read_bytes(from: Address, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    // SAFETY: the range is a tensor's.
    unsafe { host_memory::read(from, &mut bytes) };
    bytes
}

impl RawTensor {
    /// The row-wise elements of a tensor in host memory, without their scale.
    pub unsafe fn load(&self) -> Vec<f32> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.load_usage(self.rowwise) }
    }

    unsafe fn load_usage(&self, usage: Usage) -> Vec<f32> {
        let mut values = vec![0.0; self.count()];
        // SAFETY: the tensor is valid.
        let bytes = unsafe { read_bytes(usage.data, self.extent(usage).len()) };
        self.dtype.decode(&bytes, &mut values);
        values
    }

    /// Rounds `values` into the row-wise elements of a tensor in host memory.
    pub unsafe fn store(&self, values: &[f32]) {
        let extent = self.addresses();
        let mut bytes = vec![0; extent.len().min(values.len() * self.dtype.size())];
        self.dtype.encode(values, &mut bytes);
        // SAFETY: the tensor is valid, and at least as long.
        unsafe { host_memory::write(extent.start, &bytes) };
    }
}

/// An input of a GEMM. The *outer* dimension is the one that is not contracted.
pub(super) struct Input {
    pub values: Vec<f32>,
    pub outer_stride: usize,
    pub k_stride: usize,
    /// The scale that is still to be applied.
    pub factor: f32,
}

impl Input {
    pub unsafe fn load(tensor: &RawTensor, k_last: bool) -> Self {
        let Reading { usage, k_inner, .. } = Reading::of(tensor, k_last);
        let (outers, k) = swapped_if(!k_last, (tensor.rows, tensor.cols));
        let (outer_stride, k_stride) = if k_inner { (k, 1) } else { (1, outers) };
        let mut input = Self {
            // SAFETY: the tensor is valid.
            values: unsafe { tensor.load_usage(usage) },
            outer_stride,
            k_stride,
            factor: 1.0,
        };
        if let Some(layout) = tensor.block_scales() {
            // SAFETY: as are its scales.
            let scales = unsafe { read_bytes(usage.scale_inv, layout.bytes(outers, k)) };
            for (outer, inner) in (0..outers).flat_map(|outer| (0..k).map(move |it| (outer, it))) {
                let at = layout.index(outer, inner, outers, k) * layout.size();
                let scale = match layout {
                    BlockScales::Mxfp8 => power_of_two(scales[at]),
                    _ => f32::from_ne_bytes(std::array::from_fn(|byte| scales[at + byte])),
                };
                input.values[outer * outer_stride + inner * k_stride] *= scale;
            }
        } else if tensor.dtype.is_fp8() {
            // SAFETY: as is its scale.
            input.factor = unsafe { host_memory::read_f32(usage.scale_inv) };
        }
        input
    }

    pub fn at(&self, outer: usize, inner: usize) -> f32 {
        self.values[outer * self.outer_stride + inner * self.k_stride] * self.factor
    }
}

/// The value of an E8M0 scale.
fn power_of_two(exponent: u8) -> f32 {
    match exponent {
        0 => f32::MIN_POSITIVE / 2.0,
        u8::MAX => f32::NAN,
        _ => f32::from_bits(u32::from(exponent) << 23),
    }
}
