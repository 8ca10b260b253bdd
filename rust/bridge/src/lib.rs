//! Connects te-overlap to the functions in `cpp/shim` and `cpp/comm_gemm`. It is the only crate that
//! knows cxx. What their objects share is in `te_overlap::process`.

mod bootstrap;
mod comm_gemm;
mod construct;
mod ffi;
mod gemm;
mod kernels;
mod layer;
mod linear;
mod matrix;
mod object;

// The plain C entry goes into the same libraries.
use te_overlap_c as _;
