//! The fused GEMM: one persistent kernel whose tiles wait for an all-gather's rows, or are sent and
//! summed by a reduce-scatter.
//!
//! A [`FusedCall`] describes a GEMM. If the GPU's [`Generation`] has a kernel for it,
//! [`fusable`](FusedCall::fusable) describes that kernel to the planner, and a [`FusedLaunch`] runs the
//! schedule that the planner makes. A [`WholeGemm`] runs the same kernel with no collective.
//!
//! | folder | holds |
//! |---|---|
//! | `common` | what all generations share: the arguments, the order of tiles, the flags and the host twin |
//! | `epilogue` | what becomes of a tile's sums |
//! | `swiglu` | the activation that may follow, in the kernel or by itself |
//! | `sm90` | Hopper's kernel, with its description, its costs and its rule for whole GEMMs |
//!
//! This crate serves `te-overlap`, which re-exports what programs may rely on.

mod common;
mod epilogue;
mod sm90;
mod swiglu;
mod whole;

pub use common::{Form, FusedCall, FusedLaunch, FusedVariant, Generation, MAX_RANKS};
pub use common::{Matrix, Pass, ProgressWords};
pub use epilogue::{Epilogue, EpilogueKind, Tile};
pub use sm90::SM90;
pub use swiglu::Swiglu;
pub use whole::{WholeGemm, WholeTiles};

/// Each GPU generation that has a kernel. The host device plans as the first does.
static GENERATIONS: &[&Generation] = &[&SM90];
