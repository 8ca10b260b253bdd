//! How long each kind of work takes on a GPU and its link.

use super::fitted::{Fit, Overheads};

/// What the cost model knows of a GPU and its link.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Hardware {
    /// SMs that a GEMM may use.
    pub sms: usize,
    /// Sustained dense bf16 GFLOP/s of one SM.
    pub sm_gflops: f64,
    /// Sustained memory bandwidth in GB/s.
    pub memory_gbps: f64,
    /// Copy-engine bandwidth to a peer in GB/s, one way. Where transfers share a link, it is what
    /// they get over all distances in turn.
    pub link_gbps: f64,
    /// The same to the rank behind, if all-gathers go round the neighbour ring.
    pub ring_gbps: Option<f64>,
    /// What work costs beyond those rates.
    pub overheads: Overheads,
}

/// The tiles among which a GEMM library picks: each height, and the widths on offer for it.
const TILES: [(usize, &[usize]); 6] = [
    (64, &[64, 96, 112, 128]),
    (96, &[128]),
    (
        128,
        &[64, 80, 96, 112, 128, 144, 168, 176, 192, 224, 256, 320],
    ),
    (160, &[128, 256]),
    (192, &[128, 192]),
    (256, &[128]),
];
/// A library's GEMM is fastest if its rows are a multiple of this, as two tiles then share each load.
const PAIR_ROWS: usize = 256;

/// The time of work that is bound by the longer of two resources, and slows down as they get close.
/// It takes only correctly rounded operations, so that all ranks get the same bits.
pub(super) fn smooth_max(a_us: f64, b_us: f64) -> f64 {
    let fourth = |x: f64| (x * x) * (x * x);
    (fourth(a_us) + fourth(b_us)).sqrt().sqrt()
}

/// A tile's work, in output elements of a 128 x 256 tile. Smaller tiles load more for each element.
pub(super) fn tile_work(height: usize, width: usize, edge_cost: f64) -> f64 {
    let cost = |height, width| (height * width) as f64 + edge_cost * (height + width) as f64;
    cost(height, width) * (128.0 * 256.0) / cost(128, 256)
}

impl Hardware {
    /// An H100 SXM on NVLink 4.
    pub const H100: Self = Self {
        sms: 132,
        sm_gflops: Fit::H100.sm_gflops,
        memory_gbps: Fit::H100.memory_gbps,
        link_gbps: 370.0,
        ring_gbps: None,
        overheads: Fit::H100.overheads,
    };

    /// What the host device plans for: a slow GPU on a slow link.
    pub fn host(sms: usize) -> Self {
        Self {
            sms,
            sm_gflops: 60.0,
            memory_gbps: 10.0,
            link_gbps: 1.0,
            ..Self::H100
        }
    }

    /// The same GPU on a link of another speed.
    pub fn with_link_gbps(self, link_gbps: f64) -> Self {
        Self {
            link_gbps,
            ring_gbps: self.ring_gbps.map(|_| link_gbps),
            ..self
        }
    }

    /// The same GPU where the flags are in GPU memory and not on a signal page, as between hosts.
    ///
    /// On the page, signalling a peer takes about two stream operations, and one operation lowers two
    /// flags. Here each step takes one more operation, to write the value that it sends. Each peer
    /// takes a copy of that value too, and each flag is lowered by itself.
    pub fn signalling_by_copies(mut self) -> Self {
        let overheads = &mut self.overheads;
        overheads.signal_step_us += overheads.signal_peer_us / 2.0;
        overheads.signal_peer_us += overheads.copy_us;
        overheads.lower_us *= 2.0;
        self
    }

    /// The link's speeds, as a noun phrase.
    pub fn describe_link(&self) -> String {
        let rounded = |gbps: f64| (gbps * 100.0).round() / 100.0;
        let link = format!("a link of {} GB/s", rounded(self.link_gbps));
        match self.ring_gbps {
            Some(gbps) => format!("{link}, or {} round the neighbour ring", rounded(gbps)),
            None => link,
        }
    }

    /// The GPU with the product `name` and compute capability `major`, on the NVLink of its generation.
    /// That speed is used where the [`Topology`](crate::Topology) is unknown.
    pub fn of_gpu(name: &str, major: u32, sms: usize, peak_memory_gbps: f64) -> Self {
        let is_h20 = name.split([' ', '-']).any(|word| word == "H20");
        let (sm_gflops, link_gbps) = match major {
            ..=8 => (2600.0, 250.0),
            // Its tensor cores are throttled, which no attribute shows: 78 SMs reach 142 TFLOP/s.
            9 if is_h20 => (1820.0, Self::H100.link_gbps),
            9 => (Self::H100.sm_gflops, Self::H100.link_gbps),
            10 | 11 => (11000.0, 750.0),
            // These have no NVLink.
            _ => (2400.0, 50.0),
        };
        Self {
            sms,
            sm_gflops,
            memory_gbps: Fit::MEMORY_SHARE * peak_memory_gbps,
            link_gbps,
            ..Self::H100
        }
    }

    /// A GEMM from `rows` x `k` to `rows` x `m`: waves of the best tile, or reading the operands if
    /// that takes longer.
    pub fn gemm_us(&self, rows: usize, m: usize, k: usize, operand_bytes: usize) -> f64 {
        let (k_bytes, sms) = ((k * operand_bytes) as f64, self.sms.max(1));
        let work = |height: usize, width: usize| {
            let tiles = rows.div_ceil(height) * m.div_ceil(width);
            let idle = tiles.next_multiple_of(sms) - tiles;
            (tiles as f64 + self.overheads.idle_loss * idle as f64)
                * tile_work(height, width, self.overheads.tile_edge)
        };
        let works = TILES
            .iter()
            .flat_map(|&(height, widths)| widths.iter().map(move |&width| work(height, width)));
        let mut compute = works.fold(f64::INFINITY, f64::min)
            * (k_bytes + self.overheads.tile_bytes)
            / (sms as f64 * self.sm_gflops * 1e3);
        if rows > PAIR_ROWS && !rows.is_multiple_of(PAIR_ROWS) {
            compute *= self.overheads.unpaired;
        }
        let memory = self.memory_us((m + rows) as f64 * k_bytes + 2.0 * m as f64 * rows as f64);
        self.overheads.kernel_us + smooth_max(compute, memory)
    }

    /// Whether a copy of only some columns is as fast as a plain one, which takes a link as fast as an
    /// NVLink. Over PCIe it has been measured at 4 to 20% of a plain copy's rate.
    pub(crate) fn has_fast_pitched_copies(&self) -> bool {
        self.link_gbps >= 100.0
    }

    /// Moving `bytes` over the link, without the cost of starting.
    pub fn link_us(&self, bytes: usize) -> f64 {
        bytes as f64 / (self.link_gbps * 1e3)
    }

    /// A kernel that reads `inputs` arrays of `bytes` and writes one.
    pub(crate) fn sum_us(&self, bytes: usize, inputs: usize) -> f64 {
        self.overheads.kernel_us + self.memory_us(bytes as f64 * (inputs + 1) as f64)
    }

    pub(crate) fn memory_us(&self, bytes: f64) -> f64 {
        bytes / (self.memory_gbps * 1e3)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_h20_is_no_h100_and_an_h200_is() {
        let tflops = |name, sms| {
            let us = Hardware::of_gpu(name, 9, sms, 4000.0).gemm_us(8192, 8192, 8192, 2);
            2.0 * 8192_f64.powi(3) / us / 1e6
        };
        for name in ["NVIDIA H20", "NVIDIA H20-3e"] {
            assert!((125.0..148.0).contains(&tflops(name, 78)), "{name}");
        }
        assert!(tflops("NVIDIA H200", 132) > 600.0);
    }
}
