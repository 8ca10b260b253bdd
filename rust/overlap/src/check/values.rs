//! Seeded values, and the reference's arithmetic on them.

use std::ops::Range;

use crate::DType;

/// The seed of an endless sequence of values.
#[derive(Clone, Copy, Debug)]
pub struct Key(pub u64);

impl Key {
    /// An unrelated key for each `index`: a step of SplitMix64.
    pub fn and(self, index: usize) -> Self {
        let step = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut bits = self.0.wrapping_add(step);
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(bits ^ (bits >> 31))
    }

    /// A number below `limit`, which must be at most 2^32.
    pub fn below(self, limit: usize) -> usize {
        ((self.0 >> 32) as usize * limit) >> 32
    }

    /// Some rows of a matrix of integers from `-max` to `max`, which must be below 2^15.
    pub(super) fn matrix(self, rows: Range<usize>, cols: usize, max: u16) -> Vec<f32> {
        // Converting from u16 is much quicker than from usize.
        #[allow(clippy::cast_possible_truncation, reason = "it is at most 2 * max")]
        let draw = |index| self.and(index).below(2 * usize::from(max) + 1) as u16;
        let value = |index| f32::from(draw(index)) - f32::from(max);
        (rows.start * cols..rows.end * cols).map(value).collect()
    }
}

/// The FP8 scale of a rank. Neighbours differ, so that using the wrong one shows.
pub(super) fn scale_of(rank: usize) -> f32 {
    [2.0, 1.0, 0.5][rank % 3]
}

/// The type of results from inputs of `dtype`.
pub(super) fn widened(dtype: DType) -> DType {
    if dtype.is_fp8() { DType::Bf16 } else { dtype }
}

pub(super) fn rounded(mut values: Vec<f32>, dtype: DType) -> Vec<f32> {
    if dtype != DType::F32 {
        let mut bytes = vec![0; values.len() * dtype.size()];
        dtype.encode(&values, &mut bytes);
        dtype.decode(&bytes, &mut values);
    }
    values
}

/// A row-major matrix of `cols` columns, transposed if `transpose`.
pub(super) fn transposed_if(transpose: bool, values: Vec<f32>, cols: usize) -> Vec<f32> {
    if !transpose {
        return values;
    }
    let column = |col| values.iter().skip(col).step_by(cols).copied();
    (0..cols).flat_map(column).collect()
}

pub(super) fn add(totals: &mut [f32], values: impl IntoIterator<Item = f32>) {
    for (total, value) in totals.iter_mut().zip(values) {
        *total += value;
    }
}

/// Adds all ranks' parts in fp32 and rounds once. FP8 parts are divided by their rank's scale.
pub fn sum_over_ranks(ranks: usize, dtype: DType, part: impl Fn(usize) -> Vec<f32>) -> Vec<f32> {
    let unscaled = |rank| {
        let scale = if dtype.is_fp8() { scale_of(rank) } else { 1.0 };
        part(rank).into_iter().map(move |value| value / scale)
    };
    let mut total = Vec::from_iter(unscaled(0));
    (1..ranks).for_each(|rank| add(&mut total, unscaled(rank)));
    rounded(total, widened(dtype))
}
