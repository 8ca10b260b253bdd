//! A GEMM as the kernels take it, the GPU generations that have one, and its compiled variants.

use std::fmt;

use te_overlap_device::{Address, DType, Device, DeviceInfo, DeviceKind};
use te_overlap_device::{Program, Result, Source, Variant};
use te_overlap_plan::{Fusable, FusedKernel};

use super::matrix::Matrix;
use crate::GENERATIONS;
use crate::epilogue::{Epilogue, EpilogueKind};

/// The kernel of one GPU generation.
pub struct Generation {
    /// The compute capability that runs it, such as 90.
    pub(crate) capability: u32,
    /// Its one entry takes the `Arguments` of `arguments.cuh`.
    pub(crate) program: &'static Program,
    /// Threads in each block.
    pub(crate) threads: u32,
    /// How many warps count their own part of each tile as stored.
    pub(crate) storing_warps: usize,
    /// Whether it takes a call's types and result.
    pub(crate) takes: fn(&FusedCall) -> bool,
    /// What the planner is told of each form.
    pub kernel: fn(Form) -> &'static FusedKernel,
    /// The rows and columns of the TMA boxes in which it moves X, W and the result.
    pub(crate) boxes: fn(&FusedVariant) -> [[usize; 2]; 3],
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

/// How W lies in memory, and how products are accumulated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// W is `[m, k]` (TN).
    KMajor,
    /// W is `[k, m]` (NN).
    MnMajor,
    /// As `KMajor` in FP8, with each k block's products added to the total in fp32.
    SplitAccumulation,
}

/// One GEMM: the epilogue of X times W.
#[derive(Clone, Copy)]
pub struct FusedCall {
    /// The device's.
    pub generation: &'static Generation,
    /// How W lies, and how products are accumulated.
    pub form: Form,
    /// `[rows, k]`.
    pub x: Matrix,
    /// `[m, k]` or `[k, m]`, as the form says.
    pub w: Matrix,
    /// For FP8, the `f32`s by which X and W are multiplied.
    pub scales: [Address; 2],
    /// What becomes of the product.
    pub epilogue: Epilogue,
}

impl FusedCall {
    /// Columns of the product.
    pub(crate) fn m(&self) -> usize {
        match self.form {
            Form::MnMajor => self.w.columns,
            Form::KMajor | Form::SplitAccumulation => self.w.rows,
        }
    }

    /// What the planner needs to know of the kernel. `None` if that does not take these operands.
    pub fn fusable(&self, forced: bool) -> Option<Fusable> {
        let (result, operands) = (self.epilogue.result, self.epilogue.operands);
        let matrices = [self.x, self.w, result];
        let is_aligned = (matrices.iter().chain(operands.iter().flatten())).all(Matrix::is_aligned);
        let result_bytes = (result.columns * result.dtype.size()).checked_div(self.m())?;
        (is_aligned && (self.generation.takes)(self)).then(|| Fusable {
            kernel: (self.generation.kernel)(self.form),
            result_bytes,
            forced,
        })
    }

    /// The variant that runs it with tiles of `width` columns.
    pub fn variant(&self, width: usize) -> FusedVariant {
        FusedVariant {
            program: self.generation.program,
            kernel: (self.generation.kernel)(self.form),
            form: self.form,
            width,
            types: [self.x.dtype, self.w.dtype, self.epilogue.result.dtype],
            epilogue: self.epilogue.kind,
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
}

impl FusedVariant {
    /// Runs `work` on the program with this variant's macros, which `arguments.cuh` lists, and its epilogue.
    pub(crate) fn with_source<T>(&self, work: impl FnOnce(Variant) -> T) -> T {
        let [x_type, w_type, d_type] = self.types.map(|dtype| dtype as usize);
        let is = |form| usize::from(self.form == form);
        let defines = [
            ("WIDTH", self.width),
            ("TILE_ROWS", self.kernel.tile_rows),
            ("CLUSTER_SIZE", self.kernel.cluster_size),
            ("X_TYPE", x_type),
            ("W_TYPE", w_type),
            ("D_TYPE", d_type),
            ("W_MN_MAJOR", is(Form::MnMajor)),
            ("SPLIT_ACCUMULATION", is(Form::SplitAccumulation)),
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
            Form::SplitAccumulation => "TN with split accumulation",
        };
        write!(f, "{x} x {w} to {d}{epilogue}, {form}, {width} wide")
    }
}
