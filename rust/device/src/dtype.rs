//! Element types, and their values on the CPU.

use std::fmt;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

/// The type of a tensor's elements. Kernels know each by its place in this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// Bytes of no stated meaning. PyTorch's FP8 buffers have this type.
    Byte,
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// FP8 with four exponent bits.
    E4M3,
    /// FP8 with five exponent bits.
    E5M2,
}

impl DType {
    /// Bytes in an element.
    pub fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Byte | Self::E4M3 | Self::E5M2 => 1,
        }
    }

    /// Whether this is one of the two FP8 types.
    pub fn is_fp8(self) -> bool {
        matches!(self, Self::E4M3 | Self::E5M2)
    }

    /// Reads as many elements from `bytes` as both slices hold.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        fn each<const N: usize>(bytes: &[u8], values: &mut [f32], read: impl Fn([u8; N]) -> f32) {
            for (value, element) in values.iter_mut().zip(bytes.as_chunks().0) {
                *value = read(*element);
            }
        }
        match self {
            Self::Byte => each(bytes, values, |[it]| it.into()),
            Self::F32 => each(bytes, values, f32::from_ne_bytes),
            Self::F16 => each(bytes, values, |it| f16::from_ne_bytes(it).to_f32()),
            Self::Bf16 => each(bytes, values, |it| bf16::from_ne_bytes(it).to_f32()),
            Self::E4M3 => each(bytes, values, |[it]| F8E4M3::from_bits(it).to_f32()),
            Self::E5M2 => each(bytes, values, |[it]| F8E5M2::from_bits(it).to_f32()),
        }
    }

    /// Writes as many elements to `bytes` as both slices hold, rounded to nearest even. FP8
    /// saturates.
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        fn each<const N: usize>(values: &[f32], bytes: &mut [u8], write: impl Fn(f32) -> [u8; N]) {
            for (element, value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
                *element = write(*value);
            }
        }
        match self {
            #[allow(
                clippy::cast_possible_truncation,
                clippy::cast_sign_loss,
                reason = "saturates"
            )]
            Self::Byte => each(values, bytes, |it| [it.round_ties_even() as u8]),
            Self::F32 => each(values, bytes, f32::to_ne_bytes),
            Self::F16 => each(values, bytes, |it| f16::from_f32(it).to_ne_bytes()),
            Self::Bf16 => each(values, bytes, |it| bf16::from_f32(it).to_ne_bytes()),
            Self::E4M3 => each(values, bytes, |it| [F8E4M3::from_f32(it).to_bits()]),
            Self::E5M2 => each(values, bytes, |it| [F8E5M2::from_f32(it).to_bits()]),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Byte => "byte",
            Self::F32 => "fp32",
            Self::F16 => "fp16",
            Self::Bf16 => "bf16",
            Self::E4M3 => "e4m3",
            Self::E5M2 => "e5m2",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_finite_fp8_value_survives_and_all_ones_is_nan() {
        for dtype in [DType::E4M3, DType::E5M2] {
            let bytes: Vec<u8> = (0..=255).collect();
            let (mut values, mut again) = ([0.0; 256], [0; 256]);
            dtype.decode(&bytes, &mut values);
            dtype.encode(&values, &mut again);
            let finite: Vec<_> = (0..256).filter(|&it| values[it].is_finite()).collect();
            assert_eq!(finite.len(), if dtype == DType::E4M3 { 254 } else { 248 });
            assert!(finite.iter().all(|&it| again[it] == bytes[it]));
            assert!(values[255].is_nan());
        }
    }
}
