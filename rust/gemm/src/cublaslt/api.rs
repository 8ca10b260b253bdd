//! The part of `cublasLt.h` that is used.

use std::ffi::{CStr, c_char, c_int, c_void};

use te_overlap_device::{Address, DType, Error, Library, Result, functions};

use crate::cublas::{COMPUTE_32F, Destroy, Object, Raw, cuda_type};

pub(super) const EPILOGUE_BIAS: u32 = 4;
/// `CUBLASLT_EPILOGUE_BGRADB`: the sums of B over the contracted dimension.
pub(super) const EPILOGUE_BIAS_GRADIENT: u32 = 512;
/// `CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F`: a scale for each outer index.
pub(super) const SCALE_OUTER_VECTOR: i32 = 3;

/// `cublasLtMatmulDescAttributes_t`.
pub(super) mod operation {
    pub const TRANSA: i32 = 3;
    pub const TRANSB: i32 = 4;
    pub const EPILOGUE: i32 = 7;
    pub const BIAS_POINTER: i32 = 8;
    pub const SM_COUNT_TARGET: i32 = 15;
    pub const A_SCALE_POINTER: i32 = 17;
    pub const B_SCALE_POINTER: i32 = 18;
    pub const D_SCALE_POINTER: i32 = 20;
    pub const AMAX_D_POINTER: i32 = 21;
    pub const FAST_ACCUM: i32 = 25;
    pub const BIAS_DATA_TYPE: i32 = 26;
    pub const A_SCALE_MODE: i32 = 31;
    pub const B_SCALE_MODE: i32 = 32;
}

/// The `cublasLtReductionScheme_t` that keeps the parts of a split contraction in fp32. The others
/// round each to the result's type.
const REDUCTION_IN_COMPUTE_TYPE: u32 = 2;

// `cublasLtMatmulPreferenceAttributes_t`.
const MAX_WORKSPACE_BYTES: i32 = 1;
const REDUCTION_SCHEME_MASK: i32 = 3;
/// For A, B, C and D.
const MIN_ALIGNMENT_BYTES: [i32; 4] = [5, 6, 7, 8];

/// `cublasLtMatmulHeuristicResult_t`.
#[repr(C)]
#[derive(Default)]
pub(super) struct Heuristic {
    pub algorithm: [u64; 8],
    workspace_bytes: usize,
    state: c_int,
    waves: f32,
    reserved: [c_int; 4],
}

const _: () = assert!(size_of::<Heuristic>() == 96);

functions! {
    pub(super) struct Api {
        fn cublasLtGetStatusString(c_int) -> *const c_char;
        fn cublasLtGetVersion() -> usize;
        fn cublasLtCreate(*mut Raw) -> c_int;
        fn cublasLtDestroy(Raw) -> c_int;
        fn cublasLtMatrixLayoutCreate(*mut Raw, c_int, usize, usize, usize) -> c_int;
        fn cublasLtMatrixLayoutDestroy(Raw) -> c_int;
        fn cublasLtMatmulDescCreate(*mut Raw, c_int, c_int) -> c_int;
        fn cublasLtMatmulDescSetAttribute(Raw, c_int, *const c_void, usize) -> c_int;
        fn cublasLtMatmulDescDestroy(Raw) -> c_int;
        fn cublasLtMatmulPreferenceCreate(*mut Raw) -> c_int;
        fn cublasLtMatmulPreferenceSetAttribute(Raw, c_int, *const c_void, usize) -> c_int;
        fn cublasLtMatmulPreferenceDestroy(Raw) -> c_int;
        fn cublasLtMatmulAlgoGetHeuristic(
            Raw, Raw, Raw, Raw, Raw, Raw, Raw, c_int, *mut Heuristic, *mut c_int,
        ) -> c_int;
        fn cublasLtMatmul(
            Raw, Raw, *const f32, Address, Raw, Address, Raw, *const f32, Address, Raw, Address, Raw,
            *const [u64; 8], Address, usize, usize,
        ) -> c_int;
    }
}

impl Api {
    /// The cuBLASLt that TE uses, or else the process's own, or else the first of `files`.
    pub fn find(files: &[&str]) -> Result<Self> {
        let (name, probe) = ("cuBLASLt", "cublasLtMatmul");
        let library = Library::linked_by("libtransformer_engine.so", name, probe)
            .map_or_else(|| Library::find(name, probe, files, "nvidia-cublas"), Ok);
        Self::bind(&library?)
    }

    pub fn check(&self, doing: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the library returns a static string for any status.
        let text = unsafe { CStr::from_ptr((self.cublasLtGetStatusString)(status)) };
        let text = text.to_string_lossy();
        Err(Error::System(format!("cuBLASLt failed {doing}: {text}")))
    }

    fn create(&self, create: impl FnOnce(*mut Raw) -> c_int, destroy: Destroy) -> Result<Object> {
        let create = |it| self.check("to create an object", create(it));
        // SAFETY: each caller gives a pair.
        unsafe { Object::new(create, destroy) }
    }

    pub fn handle(&self) -> Result<Object> {
        // SAFETY: the output is a pointer.
        let create = |it| unsafe { (self.cublasLtCreate)(it) };
        self.create(create, self.cublasLtDestroy)
    }

    /// A dense matrix whose `inner` dimension lies along memory.
    pub fn layout(&self, dtype: DType, inner: usize, outer: usize) -> Result<Object> {
        let code = cuda_type(dtype);
        // SAFETY: the output is a pointer.
        let create =
            |it| unsafe { (self.cublasLtMatrixLayoutCreate)(it, code, inner, outer, inner) };
        self.create(create, self.cublasLtMatrixLayoutDestroy)
    }

    /// A product that is accumulated and scaled in fp32.
    pub fn operation(&self) -> Result<Object> {
        let scale_type = cuda_type(DType::F32);
        // SAFETY: the output is a pointer.
        let create = |it| unsafe { (self.cublasLtMatmulDescCreate)(it, COMPUTE_32F, scale_type) };
        self.create(create, self.cublasLtMatmulDescDestroy)
    }

    /// Asks for a kernel that needs no more than this workspace and these alignments of A, B, C and D.
    pub fn preference(&self, workspace_bytes: usize, alignments: [u32; 4]) -> Result<Object> {
        // SAFETY: the output is a pointer.
        let create = |it| unsafe { (self.cublasLtMatmulPreferenceCreate)(it) };
        let wishes = self.create(create, self.cublasLtMatmulPreferenceDestroy)?;
        self.prefer(&wishes, MAX_WORKSPACE_BYTES, workspace_bytes)?;
        self.prefer(&wishes, REDUCTION_SCHEME_MASK, REDUCTION_IN_COMPUTE_TYPE)?;
        for (attribute, alignment) in MIN_ALIGNMENT_BYTES.into_iter().zip(alignments) {
            self.prefer(&wishes, attribute, alignment)?;
        }
        Ok(wishes)
    }

    /// Sets an attribute of what [`operation`](Self::operation) made.
    pub fn describe<T>(&self, of: &Object, attribute: i32, value: T) -> Result<()> {
        // SAFETY: the library checks the size.
        let status = unsafe { of.set(self.cublasLtMatmulDescSetAttribute, attribute, value) };
        self.check("to describe a GEMM", status)
    }

    fn prefer<T>(&self, of: &Object, attribute: i32, value: T) -> Result<()> {
        // SAFETY: the library checks the size.
        let status = unsafe { of.set(self.cublasLtMatmulPreferenceSetAttribute, attribute, value) };
        self.check("to set a preference", status)
    }
}
