//! The cost model's constants that come from timings.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Hardware;

/// What timings on one kind of GPU tell the cost model.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fit {
    /// Sustained dense bf16 GFLOP/s of one SM.
    pub sm_gflops: f64,
    /// Sustained memory bandwidth in GB/s.
    pub memory_gbps: f64,
    /// What work costs beyond those rates.
    pub overheads: Overheads,
}

/// What work costs beyond its FLOPs and its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Overheads {
    /// A tile's prologue and epilogue take as long as this many more bytes of contracted width.
    pub tile_bytes: f64,
    /// Loading operands costs a tile as much as this many output elements for each row and column.
    pub tile_edge: f64,
    /// The share of an idle SM's time that is lost. The rest comes back as power for the others.
    pub idle_loss: f64,
    /// Factor on a library GEMM's time if its tiles cannot all share their loads in pairs.
    pub unpaired: f64,
    /// Starting and draining a kernel.
    pub kernel_us: f64,
    /// Starting a copy while GEMMs run.
    pub copy_us: f64,
    /// Starting each further copy of a batch.
    pub batched_us: f64,
    /// From the end of a step to the start of one that waits for it on another lane.
    pub hop_us: f64,
    /// Starting a step that signals.
    pub signal_step_us: f64,
    /// Raising and awaiting the flag of one peer that keeps pace with this rank.
    pub signal_peer_us: f64,
    /// Lowering one flag.
    pub lower_us: f64,
}

impl Fit {
    /// An H100 SXM: what `te-overlap bench --from bench/data/h100-fit.jsonl` prints.
    pub const H100: Self = Self {
        sm_gflops: 6320.0,
        memory_gbps: 2710.0,
        overheads: Overheads {
            tile_bytes: 342.0,
            tile_edge: 14.2,
            idle_loss: 0.723,
            unpaired: 1.04,
            kernel_us: 3.41,
            copy_us: 3.1,
            batched_us: 0.1,
            hop_us: 2.73,
            signal_step_us: 0.237,
            signal_peer_us: 1.66,
            lower_us: 0.572,
        },
    };

    /// The share of its peak memory bandwidth that a GPU sustains, going by the H100's 3352 GB/s.
    pub(super) const MEMORY_SHARE: f64 = Self::H100.memory_gbps / 3352.0;

    /// `hardware` with these constants in place of its own.
    pub fn apply(&self, hardware: Hardware) -> Hardware {
        Hardware {
            sm_gflops: self.sm_gflops,
            memory_gbps: self.memory_gbps,
            overheads: self.overheads,
            ..hardware
        }
    }

    fn by_name(&mut self) -> [(&'static str, &mut f64); 13] {
        let overheads = &mut self.overheads;
        [
            ("sm_gflops", &mut self.sm_gflops),
            ("memory_gbps", &mut self.memory_gbps),
            ("tile_bytes", &mut overheads.tile_bytes),
            ("tile_edge", &mut overheads.tile_edge),
            ("idle_loss", &mut overheads.idle_loss),
            ("unpaired", &mut overheads.unpaired),
            ("kernel_us", &mut overheads.kernel_us),
            ("copy_us", &mut overheads.copy_us),
            ("batched_us", &mut overheads.batched_us),
            ("hop_us", &mut overheads.hop_us),
            ("signal_step_us", &mut overheads.signal_step_us),
            ("signal_peer_us", &mut overheads.signal_peer_us),
            ("lower_us", &mut overheads.lower_us),
        ]
    }
}

/// `name=value` for each constant, with commas between.
impl fmt::Display for Fit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fit = *self;
        let pairs = fit.by_name().map(|(name, value)| format!("{name}={value}"));
        f.write_str(&pairs.join(","))
    }
}

/// Reads what is displayed. A constant that is left out has the H100's value, so that a fit stays
/// valid when a release adds one.
impl FromStr for Fit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut fit = Self::H100;
        for pair in text.split(',').filter(|pair| !pair.trim().is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let name = name.trim().to_ascii_lowercase();
            let mut constants = fit.by_name().into_iter();
            let constant = constants.find(|(known, _)| *known == name);
            let (_, constant) = constant.ok_or_else(|| format!("`{name}` is no constant"))?;
            let number = value.trim().parse().ok();
            *constant = number
                .filter(|number| (0.001..=1e6).contains(number))
                .ok_or_else(|| format!("{name} must be a number from 0.001 to 1000000"))?;
        }
        Ok(fit)
    }
}

impl Overheads {
    /// Starting each further copy of a batch. Batching saves a pitched copy nothing.
    pub(crate) fn further_copy_us(&self, is_pitched: bool) -> f64 {
        if is_pitched {
            self.copy_us
        } else {
            self.batched_us
        }
    }

    /// A step that raises and awaits the flags of `peers` peers.
    pub fn signal_us(&self, peers: usize) -> f64 {
        self.signal_step_us + self.signal_peer_us * peers as f64
    }

    /// From a step on one lane, through a signal step for `peers` peers, to a step on another lane.
    pub(crate) fn signal_between_lanes_us(&self, peers: usize) -> f64 {
        self.signal_us(peers) + 2.0 * self.hop_us
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_constant_survives_being_written_and_read() {
        let mut fit = Fit::H100;
        for (index, (_, value)) in fit.by_name().into_iter().enumerate() {
            *value = 0.5 + index as f64;
        }
        assert_eq!(fit.to_string().parse(), Ok(fit));
        let retyped = fit.to_string().replace(',', " ,\r\n").to_uppercase() + ",";
        assert_eq!(retyped.parse(), Ok(fit));
    }

    #[test]
    fn a_bad_constant_is_named() {
        for (text, cause) in [
            ("copy=1", "`copy` is no constant"),
            ("hop_us=1,copy_us", "copy_us must be a number"),
            ("copy_us=nan", "copy_us must be a number"),
            ("sm_gflops=0", "sm_gflops must be a number"),
        ] {
            assert!(text.parse::<Fit>().unwrap_err().contains(cause), "{text}");
        }
    }
}
