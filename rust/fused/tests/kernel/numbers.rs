//! Values for the tests, and their bytes.

use te_overlap_device::DType;

/// Integers from -2 to 2, which every type has, and whose sums FP8's accumulators keep exact.
pub fn numbers(seed: u32, count: usize) -> Vec<f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9) | 1;
    let next = || {
        state ^= state << 13;
        state ^= state >> 17;
        state ^= state << 5;
        f32::from((state % 5) as u8) - 2.0
    };
    std::iter::repeat_with(next).take(count).collect()
}

pub fn encode(dtype: DType, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; values.len() * dtype.size()];
    dtype.encode(values, &mut bytes);
    bytes
}

pub fn decode(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / dtype.size()];
    dtype.decode(bytes, &mut values);
    values
}
