//! Overlaps tensor-parallel collectives with GEMMs.
//!
//! Each rank opens a [`Device`], takes its place in a [`Group`], and constructs objects together with
//! the other ranks: a [`PointToPoint`] for a GEMM that depends on an all-gather or feeds a
//! reduce-scatter, or a [`Collective`] for a collective beside an unrelated GEMM. Calls are checked
//! before anything is queued, and are asynchronous on the stream that they are given.
//!
//! Matrices are row-major, and a GEMM is `D = B x op(A)` as in Transformer Engine; see [`Operands`].

mod array;
pub mod comm_gemm;
mod core;
mod cpu_gemm;
mod cublas_types;
mod cublaslt;
mod executor;
mod gemm;
#[doc(hidden)]
pub mod harness;
mod objects;
mod request;
mod tensor;

pub use te_overlap_userbuffers::{Backend, Bootstrap, DType, Device, DeviceKind, Error, Group};
pub use te_overlap_userbuffers::{OnFailure, OwnedStream, Path, Result, Settings, Sharing};
pub use te_overlap_userbuffers::{SharingChoice, Stream, open_device};

pub use crate::core::{Core, Options};
pub use array::Array;
pub use cpu_gemm::CpuGemm;
pub use cublaslt::CublasLt;
#[doc(hidden)]
pub use cublaslt::PlainGemms;
pub use gemm::{Gemm, Operands, Shape};
pub use objects::{Collective, Direction, PointToPoint};
pub use tensor::{RawTensor, Scaling, Tensor, Usage};
