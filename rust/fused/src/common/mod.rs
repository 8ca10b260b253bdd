//! What the kernels of all GPU generations share.

mod arguments;
mod call;
mod flags;
mod launch;
mod matrix;
#[cfg(test)]
mod tests;
mod twin;

pub(crate) use arguments::narrow;
pub use call::{Form, FusedCall, FusedVariant, Generation};
pub use flags::ProgressWords;
pub use launch::{FusedLaunch, Pass};
pub use matrix::Matrix;
pub(crate) use matrix::round;
use te_overlap_device::{Source, source};

pub(crate) const TYPES: Source = source!("../common/types.cuh");

/// The largest group: the sum holds a vector from each rank in registers.
pub const MAX_RANKS: usize = 8;
/// Ready flags, and tile counters: a warp reads all of them at once, one in each lane.
pub(crate) const MAX_FLAGS: usize = 32;
