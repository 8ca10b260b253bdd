//! Overlaps tensor-parallel collectives with GEMMs.
//!
//! Each rank opens a [`Device`], takes its place in a [`Group`], and constructs objects together with
//! the other ranks: a [`PointToPoint`] for a GEMM that depends on an all-gather or feeds a
//! reduce-scatter, or a [`Collective`] for a collective beside an unrelated GEMM. Calls are checked
//! before anything is queued, and are asynchronous on the stream that they are given.
//!
//! Matrices are row-major, and a GEMM is `D = B x op(A)` as in Transformer Engine; see [`Operands`].

#[doc(hidden)]
pub mod bench_hooks;
mod capacity;
pub mod check;
pub mod comm_gemm;
#[doc(hidden)]
pub mod engine;
mod errors;
mod executor;
mod group;
mod objects;
#[doc(hidden)]
pub mod process;
mod request;
mod settings;
mod staging;

pub use log::LevelFilter;
pub use te_overlap_device::{DType, Device, DeviceKind, Error, OwnedStream, Result, Sharing};
pub use te_overlap_device::{Stream, open_device};
pub use te_overlap_gemm::{Accumulation, Array, CpuGemm, CublasLt, Gemm, Operands, OperandsOf};
pub use te_overlap_gemm::{RawTensor, Scaling, Shape, Tensor, Usage};
pub use te_overlap_plan::{AllGather, Transport};
pub use te_overlap_userbuffers::{
    Backend, Bootstrap, FirstContact, OnFailure, Path, SharingChoice,
};

pub use capacity::BufferShape;
pub use engine::{Options, Pending};
pub use group::Group;
pub use objects::{Collective, Core, Direction, PointToPoint};
pub use settings::{GemmChoice, Settings};
