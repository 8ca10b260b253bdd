//! What the planner knows of a fused GEMM's kernel. The crate that has the kernel fills this in.

use std::hash::{Hash, Hasher};

/// One kernel's tile, cluster, limits and costs. Its address identifies it, so it must be a `static`.
#[derive(Debug)]
pub struct FusedKernel {
    /// Rows of a tile, and so of a *row block*.
    pub tile_rows: usize,
    /// The kernel goes through the contracted width in *k blocks* of this many bytes.
    pub k_block_bytes: usize,
    /// SMs in a cluster. They make a *cluster tile* together: the same columns of so many row blocks.
    pub cluster_size: usize,
    /// The tile widths on offer, the widest first, each with a factor on the time of its MMAs.
    pub widths: &'static [(usize, f64)],
    /// The largest group.
    pub max_ranks: usize,
    /// How many ready flags it has for input chunks, and how many counters for tile groups.
    pub max_flags: usize,
    /// What its work costs.
    pub costs: KernelCosts,
}

/// The constants of a fused kernel's cost model. Times are in microseconds.
#[derive(Clone, Copy, Debug)]
pub struct KernelCosts {
    /// A tile's MMAs as a multiple of a library's time for a tile of the same size.
    pub mma_share: f64,
    /// From the start of the call to the first MMA.
    pub start_us: f64,
    /// From the last MMA to the kernel's end.
    pub end_us: f64,
    /// The retry launch, when it has no tile to make.
    pub retry_launch_us: f64,
    /// From a tile's last MMA until it is counted, if it is stored during the next tile's MMAs.
    pub store_us: f64,
    /// The same for a tile that is stored at once.
    pub urgent_store_us: f64,
    /// The [swizzle](crate::TileGroup::swizzle) at which a wave is about square, and reads the least.
    pub best_swizzle: usize,
    /// Factor on a tile's time where the clusters are no multiple of `best_swizzle`, so L2 serves less.
    pub out_of_step: f64,
    /// A weight of up to this size stays in L2.
    pub cached_bytes: usize,
    /// Fraction of a tile's memory time that is added to its MMA time, since both draw on one power limit.
    pub traffic_share: f64,
    /// Fraction of a reduction's time that counts. The idle tensor cores return the rest as power.
    pub sum_share: f64,
    /// Fraction of that cost which stays exposed when the reduction overlaps the next tile's MMAs.
    pub overlapped_sum_share: f64,
    /// The least time to add one rank's part of a tile, which memory latency sets.
    pub sum_part_us: f64,
    /// An overlapped reduction gets through this many columns during each k block of the next tile.
    pub sum_columns_per_k_block: usize,
}

impl PartialEq for FusedKernel {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for FusedKernel {}

impl Hash for FusedKernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self, state);
    }
}

/// Says that a fused kernel can run a call's GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fusable {
    /// The kernel for the call's GPU, layout and accumulation.
    pub kernel: &'static FusedKernel,
    /// The bytes that its epilogue writes for each element of the product.
    pub result_bytes: usize,
    /// The bytes for each element of the product that a further kernel must move behind library GEMMs.
    pub spared_bytes: usize,
    /// Take the kernel even where library GEMMs are expected to be faster.
    pub forced: bool,
}
