//! Which whole GEMMs Hopper's kernel takes from the library, and in what tiles. The constants
//! were measured on an H100 SXM, against the first choice of cuBLASLt 13.1.

use te_overlap_device::DType;
use te_overlap_gemm::Shape;

use super::{CLUSTER_SIZE, K_BLOCK_BYTES, TILE_ROWS};
use crate::{Form, FusedCall, WholeTiles};

const CLUSTER_ROWS: usize = CLUSTER_SIZE * TILE_ROWS;
const WIDEST: usize = 256;

/// A tile of half the width reads half as much again from L2 for its products, and loses so much by it.
const NARROW_LOSS: f64 = 0.08;
/// Of the time for which SMs idle in the last wave, so much comes back as higher clocks.
const IDLE_RETURN: f64 = 0.3;
/// The last wave's stores take so many k blocks' time, for each byte that they move of an element.
const K_BLOCKS_PER_STORED_BYTE: f64 = 1.25;
/// With a smaller contracted width, adding to the result is bound by memory, and the library is faster.
const LEAST_K_TO_ADD: usize = 2048;

/// An MN-major W is loaded in boxes of 64 columns. Beside the sums of split accumulation, the
/// registers have no room for the late boxes of the widest fp32 tile.
pub(super) fn widths(call: &FusedCall) -> &'static [usize] {
    match (call.form, call.epilogue.result.dtype) {
        (Form::MnMajor | Form::BothMnMajor, _) => &[256, 192, 128],
        (Form::SplitAccumulation, DType::F32) => &[192, 160, 128],
        _ => &[256, 192, 160, 128],
    }
}

/// `None` if the library is expected to be faster, or has not been measured to be slower.
pub(super) fn tiles(call: &FusedCall, sms: usize) -> Option<WholeTiles> {
    // The library's time, as a multiple of that of the widest tiles in full waves.
    let library_factor = match call.form {
        Form::MnMajor | Form::BothMnMajor => 1.08,
        Form::SplitAccumulation => 1.12,
        Form::KMajor => return None,
    };
    let (Shape { m, n, k }, epilogue, clusters) = (call.shape(), call.epilogue, sms / CLUSTER_SIZE);
    let full_waves = m as f64 * n as f64 / (CLUSTER_ROWS * WIDEST * clusters) as f64;
    // In a single wave no store is hidden.
    if clusters == 0
        || full_waves <= 1.0
        || !epilogue.is_plain()
        || (epilogue.adds_to_result && k < LEAST_K_TO_ADD)
    {
        return None;
    }

    // Times are counted in those of one column of a tile over one k block.
    let k_blocks = (k * call.x.dtype.size()).div_ceil(K_BLOCK_BYTES) as f64;
    let stored_bytes = epilogue.result.dtype.size() * (1 + usize::from(epilogue.adds_to_result));
    let last_store = K_BLOCKS_PER_STORED_BYTE * stored_bytes as f64;
    let cluster_tiles = |width| n.div_ceil(CLUSTER_ROWS) * m.div_ceil(width);
    let time = |width: usize| {
        let waves = cluster_tiles(width) as f64 / clusters as f64;
        let waves = waves.ceil() - IDLE_RETURN * (waves.ceil() - waves);
        (waves * k_blocks + last_store) * (width as f64 + NARROW_LOSS * (WIDEST - width) as f64)
    };
    let widths = widths(call).iter().copied();
    let width = widths.min_by(|&a, &b| time(a).total_cmp(&time(b)))?;
    // The library's last tiles are half as wide as our widest.
    let library_time = library_factor * (full_waves * k_blocks + last_store / 2.0) * WIDEST as f64;
    (time(width) <= library_time).then(|| spread(width, cluster_tiles(width), clusters))
}

/// A wave reads the least if it is a rectangle, and about square. So it takes the fewest clusters that
/// add no wave and are a multiple of such a swizzle.
fn spread(width: usize, cluster_tiles: usize, most_clusters: usize) -> WholeTiles {
    let least_clusters = cluster_tiles.div_ceil(cluster_tiles.div_ceil(most_clusters));
    let rectangles = (8..=11).map(|swizzle| (least_clusters.next_multiple_of(swizzle), swizzle));
    let mut fitting = rectangles.filter(|&(clusters, _)| clusters <= most_clusters);
    let (clusters, swizzle) = fitting.next().unwrap_or((most_clusters, 8));
    WholeTiles {
        width,
        clusters,
        swizzle,
    }
}

#[cfg(test)]
mod tests {
    use te_overlap_gemm::{Accumulation, RawOperands, RawTensor};

    use super::*;
    use crate::SM90;

    /// The tiles for adding to a bf16 gradient of `[n, m]`.
    fn wgrad([n, m, tokens]: [usize; 3], sms: usize) -> Option<[usize; 3]> {
        let tensor = |rows, columns| RawTensor::new(256, rows, columns, DType::Bf16);
        let mut gemm = RawOperands::new(tensor(tokens, m), tensor(tokens, n), tensor(n, m));
        (gemm.transa, gemm.transb, gemm.accumulate) = (false, true, true);
        let tiles = tiles(&FusedCall::of(&SM90, &gemm, Accumulation::Split)?, sms)?;
        Some([tiles.width, tiles.clusters, tiles.swizzle])
    }

    #[test]
    fn waves_are_full_rectangles_within_the_sms() {
        assert_eq!(wgrad([8192, 2048, 4096], 132), Some([256, 64, 8]));
        assert_eq!(wgrad([1536, 4224, 4096], 132), Some([192, 66, 11]));
        for sms in 0..=132 {
            let clusters = wgrad([14336, 8192, 4096], sms).map_or(0, |[_, clusters, _]| clusters);
            assert!(2 * clusters <= sms && (clusters > 0 || sms < 2), "{sms}");
        }
    }

    #[test]
    fn one_wave_a_half_empty_one_or_few_tokens_go_to_the_library() {
        for sizes in [[4096, 1024, 4096], [1280, 8192, 4096], [8192, 2048, 1024]] {
            assert_eq!(wgrad(sizes, 132), None, "{sizes:?}");
        }
    }
}
