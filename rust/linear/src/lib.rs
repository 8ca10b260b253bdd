//! A linear layer under tensor and sequence parallelism, with each of its passes in one call.
//!
//! ```text
//! column-parallel    x --norm, cast--> all-gather --GEMM--> y
//! row-parallel       x --activation, cast--> GEMM --reduce-scatter--> y
//! ```
//!
//! Without sequence parallelism every rank has all tokens, and each reduce-scatter becomes an all-reduce.
//! Column-parallel layers with one input, such as q, k and v, are one layer with [`Sibling`]s.
//!
//! A [`Linear`] describes the layer, and a [`Call`] gives it memory. A [`Queue`] runs its passes on a
//! stream. The crate keeps no state and allocates nothing: the caller owns all tensors, and decides
//! which other layers' work may be moved into a backward pass. The [`schedule`] says whether that pays.
//!
//! This crate serves te-overlap's Python, and may change.

mod backward;
mod call;
mod collectives;
mod forward;
mod gemm;
mod kernels;
mod layout;
mod linear;
mod operand;
pub mod schedule;
mod swiglu;

pub use backward::Neighbours;
pub use call::{Buffer, Call, Queue, Sibling, Tensors};
pub use gemm::Gemms;
pub use kernels::{HostKernels, Kernel, Kernels, NoKernels, NormTensors};
pub use layout::Sizes;
pub use linear::{Activation, Cast, Fp8, Function, Linear, Norm, Parallelism, Prologue, Scaling};
