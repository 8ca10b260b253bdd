//! The description of a GEMM and its epilogue.

use std::ops::Range;

use te_overlap_device::{Address, DeviceId, Result};

use crate::{Form, Names, RawTensor, Tensor, Usage, scalar_extent, swapped_if};

/// `D = op(B) x op(A)`, with the names and flags of TE's `nvte_cublas_gemm`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct OperandsOf<T> {
    /// The weight: `[m, k]` with `transa`, otherwise `[k, m]`.
    pub a: T,
    /// See `a`.
    pub transa: bool,
    /// The activation: `[k, n]` with `transb`, otherwise `[n, k]`.
    pub b: T,
    /// See `b`.
    pub transb: bool,
    /// The result, `[n, m]`.
    pub d: T,
    /// `m` values added to each row. With `grad` it is an output: the sums of `op(B)`'s rows, or with
    /// `gelu` too those of D's columns.
    pub bias: Option<T>,
    /// Applies GELU, and keeps its `[n, m]` input here. With `grad` it is read, and the product is
    /// multiplied by GELU's derivative there.
    pub gelu: Option<T>,
    /// See `bias` and `gelu`.
    pub grad: bool,
    /// Adds the product to what D holds.
    pub accumulate: bool,
}

/// A GEMM on borrowed tensors.
pub type Operands<'a> = OperandsOf<Tensor<'a>>;

/// A GEMM by its addresses alone.
pub type RawOperands = OperandsOf<RawTensor>;

/// The sizes of a GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// D's columns.
    pub m: usize,
    /// D's rows.
    pub n: usize,
    /// The contracted width.
    pub k: usize,
}

/// The form of an input that a GEMM reads.
#[derive(Clone, Copy)]
pub struct Reading {
    /// Which of the tensor's forms it is.
    pub form: Form,
    /// Its addresses.
    pub usage: Usage,
    /// The contracted dimension is the inner one in memory.
    pub k_inner: bool,
}

impl Reading {
    /// `k_last` says that the contracted dimension is the tensor's last.
    #[inline]
    pub fn of(tensor: &RawTensor, k_last: bool) -> Self {
        let has = |usage: Usage| usage.data != 0;
        let transposes = tensor.columnwise_is_transposed();
        // Block scales must run along k. FP8 GEMMs want k innermost, in whichever form has it so.
        let columnwise = match tensor.block_scales() {
            Some(_) => !k_last,
            None => transposes && has(tensor.columnwise) && !(k_last && has(tensor.rowwise)),
        };
        let (form, usage) = match columnwise {
            true => (Form::Columnwise, tensor.columnwise),
            false => (Form::Rowwise, tensor.rowwise),
        };
        Self {
            form,
            usage,
            k_inner: k_last != (columnwise && transposes),
        }
    }
}

impl<T: Copy> OperandsOf<T> {
    /// A linear layer's forward GEMM: `d[n, m] = b[n, k] x transpose(a[m, k])`.
    pub fn new(a: T, b: T, d: T) -> Self {
        Self {
            a,
            transa: true,
            b,
            transb: false,
            d,
            bias: None,
            gelu: None,
            grad: false,
            accumulate: false,
        }
    }

    /// Whether the epilogue writes a bias gradient.
    pub fn has_bias_gradient(&self) -> bool {
        self.grad && self.bias.is_some()
    }

    /// The same GEMM with each tensor converted.
    pub fn map<U>(&self, convert: impl Fn(T) -> U) -> OperandsOf<U> {
        OperandsOf {
            a: convert(self.a),
            transa: self.transa,
            b: convert(self.b),
            transb: self.transb,
            d: convert(self.d),
            bias: self.bias.map(&convert),
            gelu: self.gelu.map(&convert),
            grad: self.grad,
            accumulate: self.accumulate,
        }
    }
}

impl Operands<'_> {
    /// The tensors' descriptions, or an error unless all are on `device`.
    pub fn raw_on(&self, device: DeviceId, names: &Names) -> Result<RawOperands> {
        self.a.raw_on(device, names.a)?;
        self.b.raw_on(device, names.b)?;
        self.d.raw_on(device, names.d)?;
        for (name, extra) in [("bias", self.bias), ("pre_gelu_out", self.gelu)] {
            extra.map(|extra| extra.raw_on(device, name)).transpose()?;
        }
        Ok(self.map(|tensor| *tensor))
    }
}

impl RawOperands {
    /// The sizes that A and B give. The contracted width is A's.
    #[inline]
    pub fn shape(&self) -> Shape {
        let (m, k) = swapped_if(!self.transa, (self.a.rows, self.a.cols));
        let (n, _) = swapped_if(self.transb, (self.b.rows, self.b.cols));
        Shape { m, n, k }
    }

    /// The forms of A and B that the GEMM reads.
    #[inline]
    pub fn readings(&self) -> [Reading; 2] {
        [
            Reading::of(&self.a, self.transa),
            Reading::of(&self.b, !self.transb),
        ]
    }

    /// What the epilogue writes besides D, by name: a bias gradient, or GELU's input.
    pub fn epilogue_output(&self) -> Option<(&'static str, RawTensor)> {
        match self.grad {
            true => self.bias.map(|bias| ("the bias gradient", bias)),
            false => self.gelu.map(|gelu| ("pre_gelu_out", gelu)),
        }
    }

    /// All the memory that the GEMM reads or writes, by TE's names. What it lacks is empty.
    pub fn extents(&self) -> [(&'static str, Range<Address>); 10] {
        let ([a, b], d) = (self.readings(), &self.d);
        let optional = |tensor: Option<RawTensor>| tensor.map_or(0..0, |tensor| tensor.addresses());
        [
            ("A", self.a.extent(a.usage)),
            ("B", self.b.extent(b.usage)),
            ("D", d.addresses()),
            ("bias", optional(self.bias)),
            ("pre_gelu_out", optional(self.gelu)),
            ("A's scale_inv", self.a.scales_extent(a.usage)),
            ("B's scale_inv", self.b.scales_extent(b.usage)),
            ("D's scale_inv", d.scales_extent(d.rowwise)),
            ("D's scale", scalar_extent(d.scale)),
            ("D's amax", scalar_extent(d.amax)),
        ]
    }
}
