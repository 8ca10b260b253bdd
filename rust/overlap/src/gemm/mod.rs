//! The GEMM: its operands, and the implementations that come with the crate.

mod cpu;
pub(crate) mod cublas_types;
pub(crate) mod cublaslt;
mod operands;

pub use cpu::CpuGemm;
pub use cublaslt::{CublasLt, PlainGemms};
pub use operands::{Accumulation, Gemm, Operands, Shape};
pub(crate) use operands::{Reading, check_input, check_plain};
