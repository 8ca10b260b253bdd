//! SwiGLU behind a GEMM, and its backward behind a dgrad.
//!
//! It starts from the rounded product. So the fused GEMM's storer warps, and the kernel that follows a
//! library's GEMM, give the same bits for the same product.

mod twin;

use te_overlap_device::{Address, Argument, Define, Grid, HostTwin, Kernel, Launcher, Program};
use te_overlap_device::{DType, Result, Source, ensure, source};
use te_overlap_gemm::RawTensor;

use crate::common::{Matrix, TYPES, narrow};

pub(crate) const HEADER: Source = source!("../swiglu/swiglu.cuh");

static ALONE: Program = Program {
    headers: &[TYPES, HEADER],
    ..Program::portable(source!("alone.cu"), &[c"te_overlap_swiglu"])
};

/// A warp takes a subtile of so many rows and columns.
pub(crate) const SUBTILE_SIDE: usize = 32;
/// Elements in a vector.
const VECTOR: usize = 8;
const WARPS_IN_A_BLOCK: usize = 8;

/// `silu(gate) * up`, or its backward, with its tensors. As a [`Kernel`] it runs by itself.
#[derive(Clone, Copy, Debug)]
pub struct Swiglu {
    /// Each row has gate in its first half, and up in its second.
    gate_up: Matrix,
    /// In the backward pass, the gradient of the forward pass's result.
    incoming: Option<Matrix>,
    result: RawTensor,
}

/// `swiglu.cuh` has the same struct.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct SwigluArguments {
    pub gate_up: Address,
    pub result: Address,
    pub transpose: Address,
    pub scale: Address,
    pub scale_inv: Address,
    pub amax: Address,
    pub rows: u32,
    pub vectors: u32,
}

impl Swiglu {
    /// `result` has half the columns of `gate_up`. Any `amax` that it has is raised to its largest magnitude.
    ///
    /// # Safety
    /// The tensors must be memory of the device that runs it, until it has run.
    pub unsafe fn forward(gate_up: RawTensor, result: RawTensor) -> Result<Self> {
        Self::checked(gate_up, None, result)
    }

    /// `result` gets the gradient of `gate_up`, and any amax as in the forward pass. In FP8 it is rounded to
    /// 16 bits and then multiplied by its `scale`, and gets its `scale_inv`, its amax and any transpose.
    ///
    /// # Safety
    /// The same.
    pub unsafe fn backward(
        gate_up: RawTensor,
        incoming: RawTensor,
        result: RawTensor,
    ) -> Result<Self> {
        Self::checked(gate_up, Some(incoming), result)
    }

    fn checked(gate_up: RawTensor, incoming: Option<RawTensor>, result: RawTensor) -> Result<Self> {
        let (rows, width, dtype) = (gate_up.rows, gate_up.cols / 2, gate_up.dtype);
        let is_half = |it: RawTensor| (it.rows, it.cols, it.dtype) == (rows, width, dtype);
        let has_scales = ![result.scale, result.rowwise.scale_inv, result.amax].contains(&0);
        let is_cast = result.dtype.is_fp8() && has_scales && rows.is_multiple_of(4);
        let fits = match incoming {
            None => is_half(result),
            Some(incoming) => {
                is_half(incoming)
                    && (result.rows, result.cols) == (rows, gate_up.cols)
                    && (result.dtype == dtype || is_cast)
            }
        };
        ensure!(
            fits && matches!(dtype, DType::Bf16 | DType::F16)
                && gate_up.cols.is_multiple_of(2 * VECTOR)
                && (1..u32::MAX as usize).contains(&(gate_up.count() / 4)),
            "SwiGLU cannot take {gate_up} to {result}"
        );
        let tensors = [gate_up, result].into_iter().chain(incoming);
        let mut addresses = tensors.flat_map(|it| [it.rowwise.data, it.columnwise.data]);
        ensure!(
            addresses.all(|address| address.is_multiple_of(16)),
            "SwiGLU's tensors must start on multiples of 16 bytes"
        );
        Ok(Self {
            gate_up: gate_up.into(),
            incoming: incoming.map(Matrix::from),
            result,
        })
    }

    /// What the GEMM ahead of it makes. The fused GEMM does not store that in a backward pass.
    pub fn product(&self) -> Matrix {
        self.incoming.unwrap_or(self.gate_up)
    }

    /// What it writes.
    pub fn result(&self) -> &RawTensor {
        &self.result
    }

    /// The same pass on another `product`, into another `result`.
    ///
    /// # Safety
    /// As [`forward`](Self::forward), and `product` must be like this one's.
    pub unsafe fn on(&self, product: Address, result: RawTensor) -> Result<Self> {
        let raw = |it: Matrix, address| RawTensor::new(address, it.rows, it.columns, it.dtype);
        let gate_up = self.incoming.map_or(product, |_| self.gate_up.address);
        let incoming = self.incoming.map(|incoming| raw(incoming, product));
        Self::checked(raw(self.gate_up, gate_up), incoming, result)
    }

    /// False for the backward pass.
    pub fn is_forward(&self) -> bool {
        self.incoming.is_none()
    }

    /// The bytes that it moves by itself, for each element of the product. Forward it reads the product
    /// and writes half as much. Backward it also reads gate and up, and writes both their gradients.
    pub(crate) fn bytes(&self) -> usize {
        if self.is_forward() { 3 } else { 10 }
    }

    pub(crate) fn kind(&self) -> SwigluKind {
        SwigluKind {
            is_forward: self.is_forward(),
            result: self.result.dtype,
        }
    }

    pub(crate) fn arguments(&self) -> Result<SwigluArguments> {
        Ok(SwigluArguments {
            gate_up: self.gate_up.address,
            result: self.result.rowwise.data,
            transpose: self.result.columnwise.data,
            scale: self.result.scale,
            scale_inv: self.result.rowwise.scale_inv,
            amax: self.result.amax,
            rows: narrow(self.gate_up.rows)?,
            vectors: narrow(self.gate_up.columns / 2 / VECTOR)?,
        })
    }
}

/// What is fixed when a SwiGLU is compiled, besides the type of gate and up.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct SwigluKind {
    pub is_forward: bool,
    pub result: DType,
}

/// The macros that `swiglu.cuh` lists, but for `D_TYPE`.
pub(crate) fn defines(kind: Option<SwigluKind>) -> [Define; 2] {
    let pass = kind.map_or(0, |kind| if kind.is_forward { 1 } else { 2 });
    let result = kind.map_or(0, |kind| kind.result as usize);
    [("SWIGLU", pass), ("SWIGLU_TYPE", result)]
}

impl Kernel for Swiglu {
    unsafe fn launch(&self, gpu: &dyn Launcher) -> Result<()> {
        let Matrix { rows, columns, .. } = self.gate_up;
        let subtiles = rows.div_ceil(SUBTILE_SIDE) * (columns / 2).div_ceil(SUBTILE_SIDE);
        let blocks = narrow(subtiles.div_ceil(WARPS_IN_A_BLOCK))?;
        let grid = Grid::new(blocks, narrow(32 * WARPS_IN_A_BLOCK)?);
        let [pass, result] = defines(Some(self.kind()));
        let defines = [pass, result, ("D_TYPE", self.gate_up.dtype as usize)];
        let (arguments, product) = (self.arguments()?, self.product().address);
        let arguments = [Argument::of(&arguments), Argument::of(&product)];
        // SAFETY: these are the kernel's parameters, and the constructor's caller vouches for the tensors.
        unsafe { gpu.launch(ALONE.variant(&defines), 0, grid, &arguments) }
    }

    unsafe fn host_twin(&self) -> HostTwin {
        let it = *self;
        let (rows, columns) = (0..it.gate_up.rows, 0..it.gate_up.columns / 2);
        // SAFETY: the same, and that rectangle is the whole of gate.
        Box::new(move || unsafe {
            let incoming = it.incoming.map(|matrix| matrix.read(&rows, &columns));
            it.run_on_host(&rows, &columns, incoming.as_deref());
        })
    }
}
