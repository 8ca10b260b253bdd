//! Test data that any rank can compute for any other, and the arithmetic of the reference.
//!
//! All values are small integers times powers of two. Their sums are exact in fp32 in any order,
//! so a result is right only if it equals the reference.

use std::ops::Range;

use te_overlap::DType;

/// Names an endless sequence of values.
#[derive(Clone, Copy)]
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

    /// A number below `limit`.
    pub fn below(self, limit: usize) -> usize {
        (self.0 >> 32) as usize % limit
    }

    /// Some rows of a matrix of integers from -3 to 3, which every type holds exactly.
    pub fn rows(self, rows: Range<usize>, cols: usize) -> Vec<f32> {
        let indices = rows.start * cols..rows.end * cols;
        indices
            .map(|it| self.and(it).below(7) as f32 - 3.0)
            .collect()
    }
}

/// The FP8 scale of a rank. Neighbours differ, so that using the wrong one shows.
pub fn scale_of(rank: usize) -> f32 {
    [2.0, 1.0, 0.5][rank % 3]
}

pub fn round(mut values: Vec<f32>, dtype: DType) -> Vec<f32> {
    let mut bytes = vec![0; values.len() * dtype.size()];
    dtype.encode(&values, &mut bytes);
    dtype.decode(&bytes, &mut values);
    values
}

/// The type of results from inputs of `dtype`.
pub fn widened(dtype: DType) -> DType {
    if dtype.is_fp8() { DType::Bf16 } else { dtype }
}

/// Adds every rank's part, which is stored as `dtype`, with the rank's scale if that is FP8.
pub fn sum(ranks: usize, dtype: DType, part: impl Fn(usize) -> Vec<f32>) -> Vec<f32> {
    let unscaled = |rank| {
        let scale = if dtype.is_fp8() { scale_of(rank) } else { 1.0 };
        part(rank).into_iter().map(move |it| it / scale)
    };
    let mut total: Vec<_> = unscaled(0).collect();
    for rank in 1..ranks {
        let pairs = total.iter_mut().zip(unscaled(rank));
        pairs.for_each(|(total, part)| *total += part);
    }
    round(total, widened(dtype))
}
