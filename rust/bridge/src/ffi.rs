//! All that crosses between Rust and C++. Addresses and streams cross as integers.
//!
//! The C++ side vouches for every one of them, as TE's callers do to it.

pub(crate) use bridge::*;

use crate::comm_gemm::{CommGemm, create_comm_gemm};
use crate::construct::construct;
use crate::layer::install_layer;
use crate::linear::{describe_linear, linear_fields, run_linear};
use crate::matrix::tensor_chunk;
use crate::object::Object;

/// A C++ callback returns the text of its error, or nothing.
pub(crate) fn callback_result(error: String) -> te_overlap::Result<()> {
    match error.is_empty() {
        true => Ok(()),
        false => Err(te_overlap::Error::System(error)),
    }
}

#[cxx::bridge(namespace = "te_overlap")]
mod bridge {
    /// The row-wise or the column-wise form of a tensor.
    #[derive(Clone, Copy, Default)]
    struct Usage {
        data: usize,
        scale_inv: usize,
        scale_rows: usize,
        scale_cols: usize,
    }

    /// A `TensorWrapper`, flattened to two dimensions, with TE's numbers for types and formats.
    #[derive(Clone, Copy, Default)]
    struct Matrix {
        /// It stands for the caller's own tensor, which TE gets in place of one made from this.
        is_callers: bool,
        rows: usize,
        cols: usize,
        dtype: i32,
        scaling: i32,
        swizzled: bool,
        rowwise: Usage,
        columnwise: Usage,
        scale: usize,
        amax: usize,
    }

    /// A call's GEMM as the caller gave it, or one of the GEMMs into which it is cut.
    struct GemmArguments {
        a: Matrix,
        b: Matrix,
        d: Matrix,
        bias: Matrix,
        gelu: Matrix,
        workspace: Matrix,
        transa: bool,
        transb: bool,
        grad: bool,
        accumulate: bool,
        split_accumulator: bool,
    }

    /// The parameters of one of TE's kernels, between its tensors and its stream.
    enum Signature {
        /// None, after two or three tensors.
        Plain,
        /// A workspace, after three tensors.
        WithWorkspace,
        RmsNorm,
        LayerNorm,
        RmsNormBackward,
        LayerNormBackward,
    }

    /// A call of one of the kernels in TE's C API.
    struct KernelArguments<'a> {
        function: &'a str,
        signature: Signature,
        /// In the function's order. One with a single row is given as a vector if `vectors` has its bit.
        tensors: &'a [Matrix],
        vectors: u32,
        epsilon: f32,
        sms: usize,
        zero_centered_gamma: bool,
        workspace: usize,
        workspace_bytes: usize,
    }

    enum Operation {
        GatherGemm,
        GemmScatter,
        BulkGather,
        BulkScatter,
    }

    enum Class {
        Collective,
        RingAllGather,
        RingReduceScatter,
    }

    /// A constructor's arguments, under TE's names.
    struct Construction {
        kind: Class,
        buffer_dtype: i32,
        myrank: i32,
        numranks: i32,
        mylocal: i32,
        numlocal: i32,
        tp_size: i32,
        num_splits: i32,
        num_max_streams: i32,
        comm_cga_size: i32,
        gemm_priority: i32,
        comm_priority: i32,
        num_comm_sm: i32,
        atomic_gemm: bool,
        aggregate: bool,
    }

    /// What TE's callers read from an object's members, and through `te_overlap.h`.
    struct Members {
        buffer: Matrix,
        slot_bytes: usize,
        signal_stream: usize,
        copy_stream: usize,
        spare_event: usize,
        gemm_sms: usize,
        scales: usize,
    }

    enum Pattern {
        AllGather,
        ReduceScatter,
        AllReduce,
    }

    /// What a call of `comm_gemm.h` has besides the GEMM's own arguments.
    struct Distribution {
        pattern: Pattern,
        m: i64,
        n: i64,
        k: i64,
        algorithm: i32,
        comm_sms: i32,
    }

    // Each returns the text of its error, or nothing.
    unsafe extern "C++" {
        include!("shim/callbacks.h");

        type AllGatherCallback;
        fn all_gather(
            self: Pin<&mut AllGatherCallback>,
            mine: &mut [u8],
            all: &mut [u8],
            world: bool,
        ) -> String;

        type GemmCallback;
        fn multiply(self: &GemmCallback, gemm: &GemmArguments, sms: usize, on: usize) -> String;

        type KernelCallback;
        fn launch(self: &KernelCallback, kernel: &KernelArguments, on: usize) -> String;
    }

    extern "Rust" {
        type Object;

        fn construct(
            arguments: &Construction,
            buffer_shape: &[usize],
            callback: Pin<&mut AllGatherCallback>,
        ) -> Result<Box<Object>>;
        fn members(self: &Object) -> Members;
        fn calls(self: &Object) -> u64;
        fn name_buffer(self: &Object, name: &[u8]);
        fn count_refused(self: &Object, reason: &[u8]);
        fn follow_job_timeout(self: &Object, milliseconds: u64);
        fn set_shape(
            self: &Object,
            rows: usize,
            cols: usize,
            dtype: i32,
            scales: usize,
        ) -> Result<()>;

        fn overlap(
            self: &Object,
            gemm: &GemmCallback,
            arguments: &GemmArguments,
            operation: Operation,
            extra: &Matrix,
            scale_inv: usize,
            stream: usize,
        ) -> Result<()>;
        fn external_gather(self: &Object, send: usize, receive: usize, main: usize) -> Result<()>;
        fn copy_in(
            self: &Object,
            source: &Matrix,
            local: bool,
            rowwise: bool,
            on: usize,
        ) -> Result<()>;

        fn tensor_chunk(source: &Matrix, offset: usize, size: [usize; 2]) -> Result<Matrix>;
        fn buffer_chunk(
            self: &Object,
            like: &Matrix,
            at: usize,
            size: [usize; 2],
        ) -> Result<Matrix>;
        fn slot_chunk(self: &Object, like: &Matrix, slot: usize) -> Result<Matrix>;

        fn install_layer() -> Result<()>;
    }

    // The Python layer's linears. `linear.rs` says what the addresses point to.
    extern "Rust" {
        fn linear_fields() -> String;
        unsafe fn describe_linear(json: &[u8], to: usize, room: usize) -> Result<()>;
        unsafe fn run_linear(pass: usize, kernels: &KernelCallback) -> Result<()>;
    }

    // A back end is an `NVTEOverlapBackend`.
    extern "Rust" {
        type CommGemm;

        fn create_comm_gemm(
            communicator: usize,
            ranks: i32,
            rank: i32,
            backend: i32,
        ) -> Result<Box<CommGemm>>;
        fn backend(self: &CommGemm) -> i32;
        fn count_refused(self: &CommGemm, reason: &[u8]);
        fn share(self: &CommGemm, size: i64) -> Result<i64>;
        fn run(
            self: &CommGemm,
            gemm: &GemmCallback,
            arguments: &GemmArguments,
            distribution: &Distribution,
            stream: usize,
        ) -> Result<()>;
    }
}
