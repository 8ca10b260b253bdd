//! A GEMM as the kernels take it, the GPU generations that have one, and its compiled variants.

use std::fmt;

use te_overlap_device::{Address, DType, Device, DeviceInfo, DeviceKind};
use te_overlap_device::{Program, Result, Source, Variant};
use te_overlap_gemm::Scaling::{PerRow, PerTensor};
use te_overlap_gemm::{Accumulation, RawOperands, Shape, swapped_if};
use te_overlap_plan::{Fusable, FusedKernel};

use super::matrix::Matrix;
use crate::epilogue::{Epilogue, EpilogueKind};
use crate::swiglu::{self, SwigluKind};
use crate::{GENERATIONS, Swiglu, WholeTiles};

/// The kernel of one GPU generation.
pub struct Generation {
    /// The compute capability that runs it, such as 90.
    pub(crate) capability: u32,
    /// Its one entry takes the `Arguments` of `arguments.cuh`.
    pub(crate) program: &'static Program,
    /// Threads in each block.
    pub(crate) threads: fn(&FusedVariant) -> u32,
    /// How many warps store a part of each tile, and count it.
    pub(crate) storing_warps: usize,
    /// Whether it takes a call's types and result.
    pub(crate) takes: fn(&FusedCall) -> bool,
    /// What the planner is told of each form.
    pub kernel: fn(Form) -> &'static FusedKernel,
    /// The same with a [`Swiglu`].
    pub(crate) swiglu_kernel: fn(Form) -> &'static FusedKernel,
    /// The rows and columns of the TMA boxes in which it moves X, W and the result.
    pub(crate) boxes: fn(&FusedVariant) -> [[usize; 2]; 3],
    /// The tile widths that it has for a GEMM that runs whole, the widest first.
    pub whole_widths: fn(&FusedCall) -> &'static [usize],
    /// How it makes a GEMM that runs whole on so many SMs; `None` if a library is expected to be faster.
    pub(crate) whole_tiles: fn(&FusedCall, usize) -> Option<WholeTiles>,
}

impl Generation {
    /// `None` if there is no kernel for the device.
    pub fn of(device: &DeviceInfo) -> Option<&'static Self> {
        let capability = device.gpu.as_ref().map(|gpu| gpu.capability);
        let runs =
            |it: &&Self| device.kind == DeviceKind::Host || Some(it.capability) == capability;
        GENERATIONS.iter().copied().find(runs)
    }
}

/// How the inputs lie in memory, and how products are accumulated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// W is `[m, k]` (TN).
    KMajor,
    /// W is `[k, m]` (NN).
    MnMajor,
    /// W is `[k, m]` and X is `[k, rows]` (NT).
    BothMnMajor,
    /// As `KMajor` in FP8, with each k block's products added to the total in fp32.
    SplitAccumulation,
}

impl Form {
    /// Whether the contracted dimension is the outer one of X, and of W.
    pub(crate) fn is_mn_major(self) -> [bool; 2] {
        match self {
            Self::KMajor | Self::SplitAccumulation => [false, false],
            Self::MnMajor => [false, true],
            Self::BothMnMajor => [true, true],
        }
    }
}

/// One GEMM: the epilogue of X times W.
#[derive(Clone, Copy)]
pub struct FusedCall {
    /// The device's.
    pub generation: &'static Generation,
    /// How the inputs lie, and how products are accumulated.
    pub form: Form,
    /// `[rows, k]` or `[k, rows]`, as the form says.
    pub x: Matrix,
    /// `[m, k]` or `[k, m]`, as the form says.
    pub w: Matrix,
    /// W is cut into so many slices of the contracted width, each stored as a matrix of its own. More
    /// than one needs a whole GEMM in FP8, and whole k blocks.
    pub w_slices: usize,
    /// For FP8, the `f32`s by which X and W are multiplied. Both are 0 if the epilogue scales them.
    pub scales: [Address; 2],
    /// What becomes of the product.
    pub epilogue: Epilogue,
    /// What is then made of the rounded product, in an all-gather. See [`then`](Self::then).
    pub swiglu: Option<Swiglu>,
}

impl FusedCall {
    /// `None` if the GEMM has a scaling, layout or epilogue that only a library serves. The types and
    /// the matrices' alignment are not yet looked at.
    pub fn of(
        generation: &'static Generation,
        operands: &RawOperands,
        accumulation: Accumulation,
    ) -> Option<Self> {
        let RawOperands { a, b, d, bias, .. } = operands;
        let ([w, x], Shape { m, n, k }) = (operands.readings(), operands.shape());
        let form = match (w.k_inner, x.k_inner) {
            (true, true) if a.dtype.is_fp8() && accumulation == Accumulation::Split => {
                Form::SplitAccumulation
            }
            (true, true) => Form::KMajor,
            (false, true) => Form::MnMajor,
            (false, false) => Form::BothMnMajor,
            (true, false) => return None,
        };
        let matrix = |address, (rows, columns), dtype| Matrix {
            address,
            rows,
            columns,
            dtype,
        };
        let result = matrix(d.rowwise.data, (n, m), d.dtype);
        let bias = bias.map(|bias| matrix(bias.rowwise.data, (1, m), bias.dtype));
        let scales = [x.usage.scale_inv, w.usage.scale_inv];
        let (epilogue, scales) = match ([a.scaling, b.scaling], bias) {
            _ if operands.gelu.is_some() || operands.has_bias_gradient() => return None,
            ([PerTensor, PerTensor], None) => (Epilogue::plain(result), scales),
            ([PerTensor, PerTensor], Some(bias)) => (Epilogue::bias(result, bias)?, scales),
            ([PerRow, PerRow], _) => (Epilogue::row_scales(result, scales, bias)?, [0; 2]),
            _ => return None,
        };
        // cuBLAS refuses two E5M2 inputs, and what is refused must not depend on the sizes.
        let types_fit = [a.dtype, b.dtype] != [DType::E5M2; 2];
        types_fit.then_some(Self {
            generation,
            form,
            x: matrix(x.usage.data, swapped_if(!x.k_inner, (n, k)), b.dtype),
            w: matrix(w.usage.data, swapped_if(!w.k_inner, (m, k)), a.dtype),
            scales,
            epilogue: Epilogue {
                adds_to_result: operands.accumulate,
                ..epilogue
            },
            w_slices: 1,
            swiglu: None,
        })
    }

    /// The call with a SwiGLU behind it, for an all-gather whose slots have `slot_rows`. `None` if
    /// the kernel cannot apply that.
    pub fn then(self, swiglu: Swiglu, slot_rows: usize) -> Option<Self> {
        // A lane transposes four rows, which must be of one slot.
        let has_whole_words = swiglu.result().columnwise.data == 0 || slot_rows.is_multiple_of(4);
        let fits = swiglu.product() == self.epilogue.result
            && self.epilogue.is_plain()
            && has_whole_words
            && !(swiglu.is_forward() && self.form == Form::MnMajor);
        fits.then_some(Self {
            swiglu: Some(swiglu),
            ..self
        })
    }

    /// Whether W has the rows of gate and then those of up, and each tile takes some of both.
    pub(crate) fn has_gate_and_up(&self) -> bool {
        self.swiglu.is_some_and(|swiglu| swiglu.is_forward())
    }

    /// W with its slices one below the other.
    pub(crate) fn w_in_memory(&self) -> Matrix {
        Matrix {
            rows: self.w.rows * self.w_slices,
            columns: self.w.columns / self.w_slices,
            ..self.w
        }
    }

    pub(crate) fn kernel(&self) -> &'static FusedKernel {
        match self.swiglu {
            Some(_) => (self.generation.swiglu_kernel)(self.form),
            None => (self.generation.kernel)(self.form),
        }
    }

    /// The product is `[n, m]`.
    pub(crate) fn shape(&self) -> Shape {
        let [is_x_mn_major, is_w_mn_major] = self.form.is_mn_major();
        let (n, k) = swapped_if(is_x_mn_major, (self.x.rows, self.x.columns));
        let (m, _) = swapped_if(is_w_mn_major, (self.w.rows, self.w.columns));
        Shape { m, n, k }
    }

    /// Whether the kernel takes these operands.
    pub(crate) fn is_taken(&self) -> bool {
        let (matrices, operands) = (
            [self.x, self.w, self.epilogue.result],
            self.epilogue.operands,
        );
        let is_aligned = (matrices.iter().chain(operands.iter().flatten())).all(Matrix::is_aligned);
        let slice_bytes = self.w_slices * self.kernel().k_block_bytes;
        let has_whole_blocks = self.w.dtype.is_fp8() && self.w.columns.is_multiple_of(slice_bytes);
        is_aligned && (self.w_slices == 1 || has_whole_blocks) && (self.generation.takes)(self)
    }

    /// What the planner needs to know of the kernel. `None` if that does not take these operands in a
    /// collective, where X comes by rows and the result is written in 16 bits.
    pub fn fusable(&self, forced: bool) -> Option<Fusable> {
        let result = self.epilogue.result;
        let is_only_whole = self.form == Form::BothMnMajor
            || result.dtype == DType::F32
            || self.epilogue.adds_to_result
            || self.w_slices > 1;
        let result_bytes = (result.columns * result.dtype.size()).checked_div(self.shape().m)?;
        (!is_only_whole && self.is_taken()).then(|| Fusable {
            kernel: self.kernel(),
            result_bytes,
            spared_bytes: self.swiglu.map_or(0, |swiglu| swiglu.bytes()),
            forced,
        })
    }

    /// The variant that runs it whole, with tiles of `width` columns.
    pub fn whole_variant(&self, width: usize) -> FusedVariant {
        FusedVariant {
            is_whole: true,
            ..self.variant(width)
        }
    }

    /// The variant that runs it in a collective, with tiles of `width` columns.
    pub fn variant(&self, width: usize) -> FusedVariant {
        FusedVariant {
            program: self.generation.program,
            kernel: self.kernel(),
            form: self.form,
            width,
            types: [self.x.dtype, self.w.dtype, self.epilogue.result.dtype],
            epilogue: self.epilogue.kind,
            adds_to_result: self.epilogue.adds_to_result,
            swiglu: self.swiglu.map(|swiglu| swiglu.kind()),
            is_whole: false,
        }
    }
}

/// All that is fixed when the kernel is compiled.
#[derive(Clone, Copy, PartialEq)]
pub struct FusedVariant {
    program: &'static Program,
    kernel: &'static FusedKernel,
    pub(crate) form: Form,
    pub(crate) width: usize,
    /// Of X, W and the result.
    pub(crate) types: [DType; 3],
    epilogue: &'static EpilogueKind,
    adds_to_result: bool,
    pub(crate) swiglu: Option<SwigluKind>,
    is_whole: bool,
}

impl FusedVariant {
    /// Runs `work` on the program with this variant's macros, which `arguments.cuh` lists, and its epilogue.
    pub(crate) fn with_source<T>(&self, work: impl FnOnce(Variant) -> T) -> T {
        let [x_type, w_type, d_type] = self.types.map(|dtype| dtype as usize);
        let [x_mn_major, w_mn_major] = self.form.is_mn_major().map(usize::from);
        let splits = self.form == Form::SplitAccumulation;
        let [swiglu_pass, swiglu_type] = swiglu::defines(self.swiglu);
        let defines = [
            ("WIDTH", self.width),
            ("TILE_ROWS", self.kernel.tile_rows),
            ("CLUSTER_SIZE", self.kernel.cluster_size),
            ("X_TYPE", x_type),
            ("W_TYPE", w_type),
            ("D_TYPE", d_type),
            ("X_MN_MAJOR", x_mn_major),
            ("W_MN_MAJOR", w_mn_major),
            ("SPLIT_ACCUMULATION", splits.into()),
            ("ADDS_TO_RESULT", self.adds_to_result.into()),
            ("IS_WHOLE", self.is_whole.into()),
            swiglu_pass,
            swiglu_type,
        ];
        let (name, text) = ("epilogue.cuh", self.epilogue.source);
        work(Variant {
            header: Some(Source { name, text }),
            ..self.program.variant(&defines)
        })
    }

    /// See [`Device::compile`].
    pub fn compile(&self, device: &dyn Device) -> Result<()> {
        self.with_source(|source| device.compile(source))
    }
}

impl fmt::Display for FusedVariant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let ([x, w, d], epilogue, width) = (self.types, self.epilogue.suffix, self.width);
        let form = match self.form {
            Form::KMajor => "TN",
            Form::MnMajor => "NN",
            Form::BothMnMajor => "NT",
            Form::SplitAccumulation => "TN with split accumulation",
        };
        let to = if self.adds_to_result {
            "added to"
        } else {
            "to"
        };
        write!(f, "{x} x {w} {to} {d}{epilogue}")?;
        match self.swiglu {
            Some(kind) if kind.is_forward => write!(f, " and through SwiGLU")?,
            Some(kind) => write!(f, " and through SwiGLU's backward to {}", kind.result)?,
            None => {}
        }
        write!(f, ", {form}, {width} wide")
    }
}
