//! Overlaps tensor-parallel collectives with GEMMs.
//!
//! Each rank opens a [`Device`], takes its place in a [`Group`], and constructs objects together with
//! the other ranks: a [`PointToPoint`] for a GEMM that depends on an all-gather or feeds a
//! reduce-scatter, or a [`Collective`] for a collective beside an unrelated GEMM. Calls are checked
//! before anything is queued, and are asynchronous on the stream that they are given.
//!
//! Matrices are row-major, and a GEMM is `D = B x op(A)` as in Transformer Engine; see [`Operands`].

mod array;
#[doc(hidden)]
pub mod bench_hooks;
mod capacity;
pub mod check;
pub mod comm_gemm;
mod core;
mod errors;
mod executor;
mod format;
mod gemm;
mod objects;
#[doc(hidden)]
pub mod process;
mod request;
mod tensor;

pub use te_overlap_device::{DType, Device, DeviceKind, Error, OwnedStream, Result, Sharing};
pub use te_overlap_device::{Stream, open_device};
pub use te_overlap_userbuffers::{
    Backend, Bootstrap, FirstContact, GemmChoice, Group, OnFailure, Path,
};
pub use te_overlap_userbuffers::{Settings, SharingChoice};

pub use crate::core::{Core, Options};
pub use array::Array;
pub use capacity::BufferShape;
pub use format::Scaling;
#[doc(hidden)]
pub use gemm::{Accumulation, PlainGemms};
pub use gemm::{CpuGemm, CublasLt, Gemm, Operands, Shape};
pub use objects::{Collective, Direction, PointToPoint};
pub use tensor::{RawTensor, Tensor, Usage};

/// The types that the methods and fields of [`Device`], [`Path`] and [`Settings`] name. Programs that
/// only make calls on objects need none of them.
pub mod low_level {
    pub use log::LevelFilter;
    pub use te_overlap_device::{Address, DeviceInfo, Event, Handle, Mapping, Memory};
    pub use te_overlap_device::{Multicast, Reach, SignalOp, Sum, Transfer};
    pub use te_overlap_plan::{AllGather, Hardware, Transport};
}
