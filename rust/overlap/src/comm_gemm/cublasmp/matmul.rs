//! Describes one call to cuBLASMp.

use std::ffi::c_int;

use te_overlap_device::{Address, ensure};
use te_overlap_gemm::cublas::{COMPUTE_32F, Object, Raw, cuda_type};
use te_overlap_gemm::{RawOperands, Reading};
use te_overlap_plan::Slots;

use super::Grids;
use super::library::{Api, Attribute};
use crate::comm_gemm::call::{Call, Pattern, Place};
use crate::{DType, Result, Shape};

/// The bits of `cublasMpMatmulEpilogue_t`.
const ALL_REDUCE: c_int = 1;
const BIAS: c_int = 4;
const BIAS_GRADIENT_OF_D: c_int = 16;
const GELU: c_int = 32 | 128;
const GELU_GRADIENT: c_int = 64 | 128;
const BIAS_GRADIENT_OF_B: c_int = 512;

pub(super) fn int(size: usize) -> i64 {
    i64::try_from(size).unwrap_or(i64::MAX)
}

/// One dimension of a global matrix.
#[derive(Clone, Copy)]
struct Side {
    size: usize,
    block: usize,
    /// Whether each rank has one block, rather than all.
    spread: bool,
}

impl Side {
    fn local(self) -> usize {
        if self.spread { self.block } else { self.size }
    }
}

pub(super) struct Matmul<'a> {
    api: &'a Api,
    handle: Raw,
    descriptor: Object,
    sizes: [i64; 3],
    /// A, B and D.
    matrices: [(Address, Object); 3],
    accumulate: bool,
}

/// Calls a function that takes the GEMM's arguments and then the workspaces'.
macro_rules! with_matrices {
    ($this:ident.$function:ident($($rest:expr),+)) => {{
        let ([m, n, k], [a, b, d]) = ($this.sizes, &$this.matrices);
        let (beta, c) = if $this.accumulate { (1.0, (d.0, d.1.raw)) } else { (0.0, (0, 0)) };
        ($this.api.$function)(
            $this.handle, $this.descriptor.raw, m, n, k,
            &1.0, a.0, 1, 1, a.1.raw, b.0, 1, 1, b.1.raw,
            &beta, c.0, 1, 1, c.1, d.0, 1, 1, d.1.raw,
            $($rest),+
        )
    }};
}

impl<'a> Matmul<'a> {
    /// `local` is the call's operands, checked.
    pub fn new(
        grids: &'a Grids,
        handle: &'a Object,
        place: Place,
        call: &Call,
        local: RawOperands,
    ) -> Result<Self> {
        // FP8 that is read column-wise is stored as the transpose.
        let [a, b] = local.readings();
        ensure!(
            call.pattern != Pattern::AllReduce || (a.k_inner && b.k_inner),
            "cuBLASMp's all-reduce needs transa and not transb"
        );
        let [a_sides, b_sides, d_sides] = sides(call, place)?;
        let stored = |[outer, k]: [Side; 2], k_inner| if k_inner { [k, outer] } else { [outer, k] };
        let a_layout = describe(grids, stored(a_sides, a.k_inner), local.a.dtype)?;
        let b_layout = describe(grids, stored(b_sides, b.k_inner), local.b.dtype)?;
        let d_layout = describe(grids, d_sides, local.d.dtype)?;
        let matrices = [
            (a.usage.data, a_layout),
            (b.usage.data, b_layout),
            (local.d.rowwise.data, d_layout),
        ];
        let (api, Shape { m, n, k }) = (&grids.api, call.shape);
        // SAFETY: it is paired with what destroys it.
        let descriptor = unsafe {
            let create = |it| (api.cublasMpMatmulDescriptorCreate)(it, COMPUTE_32F);
            let destroy = api.cublasMpMatmulDescriptorDestroy;
            api.create("MatmulDescriptorCreate", create, destroy)?
        };
        let matmul = Self {
            api,
            handle: handle.raw,
            descriptor,
            sizes: [m, n, k].map(int),
            matrices,
            accumulate: local.accumulate,
        };
        matmul.configure(call, &local, a, b).map(|()| matmul)
    }

    /// # Safety
    /// `T` must be the attribute's type.
    unsafe fn set<T>(&self, attribute: Attribute, value: T) -> Result<()> {
        let set = self.api.cublasMpMatmulDescriptorSetAttribute;
        // SAFETY: it is a matmul descriptor.
        let status = unsafe { self.descriptor.set(set, attribute as c_int, value) };
        self.api.check("MatmulDescriptorSetAttribute", status)
    }

    fn set_number(&self, attribute: Attribute, value: c_int) -> Result<()> {
        // SAFETY: it is given only attributes that are enums or `int32_t`.
        unsafe { self.set(attribute, value) }
    }

    /// Sets a pointer or an `int64_t`, unless it is 0.
    fn set_wide(&self, attribute: Attribute, value: usize) -> Result<()> {
        match value {
            0 => Ok(()),
            // SAFETY: it is given only attributes of that size.
            _ => unsafe { self.set(attribute, value) },
        }
    }

    fn configure(&self, call: &Call, local: &RawOperands, a: Reading, b: Reading) -> Result<()> {
        use Attribute::*;
        self.set_number(TransA, a.k_inner.into())?;
        self.set_number(TransB, (!b.k_inner).into())?;
        if call.comm_sms > 0 {
            self.set_number(CommunicationSms, call.comm_sms)?;
        }
        if call.pattern == Pattern::ReduceScatter {
            self.set_number(CommunicationType, cuda_type(local.d.dtype))?;
        }
        let if_fp8 = |dtype: DType, address| if dtype.is_fp8() { address } else { 0 };
        self.set_wide(AScale, if_fp8(local.a.dtype, a.usage.scale_inv))?;
        self.set_wide(BScale, if_fp8(local.b.dtype, b.usage.scale_inv))?;
        self.set_wide(DScale, if_fp8(local.d.dtype, local.d.scale))?;
        self.set_wide(DAmax, if_fp8(local.d.dtype, local.d.amax))?;
        if let Some(bias) = local.bias {
            self.set_number(BiasType, cuda_type(bias.dtype))?;
            self.set_wide(Bias, bias.rowwise.data)?;
        }
        if let Some(aux) = local.gelu {
            self.set_number(AuxType, cuda_type(aux.dtype))?;
            self.set_wide(Aux, aux.rowwise.data)?;
            self.set_wide(AuxStride, aux.cols)?;
            self.set_wide(AuxScale, if_fp8(aux.dtype, aux.scale))?;
            self.set_wide(AuxAmax, if_fp8(aux.dtype, aux.amax))?;
        }
        let (bias, gelu) = match (local.grad, local.gelu.is_some()) {
            (false, _) => (BIAS, GELU),
            (true, false) => (BIAS_GRADIENT_OF_B, 0),
            (true, true) => (BIAS_GRADIENT_OF_D, GELU_GRADIENT),
        };
        let all_reduce = (call.pattern == Pattern::AllReduce).then_some(ALL_REDUCE);
        let bits = [
            all_reduce,
            local.bias.map(|_| bias),
            local.gelu.map(|_| gelu),
        ];
        self.set_number(Epilogue, bits.into_iter().flatten().sum())
    }

    /// Chooses the algorithm and asks what workspaces it needs. Returns the library's status.
    pub fn measure(&self, algorithm: c_int, device: &mut usize, host: &mut usize) -> Result<c_int> {
        self.set_number(Attribute::Algorithm, algorithm)?;
        // SAFETY: the descriptors are alive, and the outputs are integers.
        Ok(unsafe { with_matrices!(self.cublasMpMatmul_bufferSize(device, host)) })
    }

    /// Returns the library's status.
    ///
    /// # Safety
    /// The workspaces must have the sizes that `measure` gave, until the work has run.
    pub unsafe fn queue(&self, workspace: Address, bytes: usize, host: &mut [u8]) -> c_int {
        let (host_bytes, host) = (host.len(), host.as_mut_ptr());
        // SAFETY: the tensors have been checked against the descriptors' sizes.
        unsafe { with_matrices!(self.cublasMpMatmul(workspace, bytes, host, host_bytes)) }
    }
}

/// A's sides `[m, k]`, B's `[n, k]` and D's `[m, n]`. The library tells the patterns apart by these.
fn sides(call: &Call, place: Place) -> Result<[[Side; 2]; 3]> {
    let (Shape { m, n, k }, ranks) = (call.shape, place.ranks);
    let side = |size, block, spread| Side {
        size,
        block,
        spread,
    };
    let whole = |size| side(size, size, false);
    let blocked = |size| side(size, Slots::new(size, ranks).block(), false);
    let spread = |size| side(size, Slots::new(size, ranks).block(), true);
    let sides = match call.pattern {
        Pattern::AllGather => [
            [spread(m), whole(k)],
            [spread(n), whole(k)],
            [spread(m), blocked(n)],
        ],
        Pattern::ReduceScatter => [
            [whole(m), spread(k)],
            [blocked(n), spread(k)],
            [whole(m), spread(n)],
        ],
        // Each rank's copy of D counts as one block of a wider matrix.
        Pattern::AllReduce => [
            [whole(m), spread(k)],
            [whole(n), spread(k)],
            [whole(m), spread(n * ranks)],
        ],
    };
    // With unequal parts the ranks could want unequal workspaces, which they allocate together.
    let is_even = |side: &Side| !side.spread || Slots::new(side.size, ranks).are_equal();
    ensure!(
        sides.as_flattened().iter().all(is_even),
        "{call}: the cuBLASMp back end needs equal parts on all {ranks} ranks; the others do not"
    );
    Ok(sides)
}

fn describe(grids: &Grids, [rows, cols]: [Side; 2], dtype: DType) -> Result<Object> {
    let api = &grids.api;
    let grid = match rows.spread {
        true => &grids.down,
        false => &grids.across,
    };
    let [m, n, mb, nb, stride] =
        [rows.size, cols.size, rows.block, cols.block, rows.local()].map(int);
    // SAFETY: it is paired with what destroys it, and the grid outlives the call.
    unsafe {
        let (new, dtype) = (api.cublasMpMatrixDescriptorCreate, cuda_type(dtype));
        let create = |it| new(m, n, mb, nb, 0, 0, stride, dtype, grid.raw, it);
        let destroy = api.cublasMpMatrixDescriptorDestroy;
        api.create("MatrixDescriptorCreate", create, destroy)
    }
}
