//! The GEMM, which the caller provides.

use te_overlap_device::{DeviceId, ensure};

use crate::format::Form;
use crate::{DType, DeviceKind, Error, RawTensor, Result, Stream, Tensor, Usage};

/// Something that multiplies matrices: TE's GEMM, cuBLASLt or [`CpuGemm`](crate::CpuGemm).
pub trait Gemm {
    /// Queues the GEMM on at most `sms` SMs, or on all if that is 0.
    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()>;

    /// `Some` if te-overlap's fused GEMM may take its place, as it does nothing but multiply.
    #[doc(hidden)]
    fn fused_accumulation(&self) -> Option<Accumulation> {
        None
    }
}

/// How a GEMM adds up FP8 products.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accumulation {
    /// In the tensor cores alone, which keep fewer bits than fp32.
    Fast,
    /// Every 128 products are added to a total in fp32.
    Split,
}

/// `D = op(B) x op(A)`, with the names and flags of TE's `nvte_cublas_gemm`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Operands<'a> {
    /// The weight: `[m, k]` with `transa`, otherwise `[k, m]`.
    pub a: Tensor<'a>,
    /// See `a`.
    pub transa: bool,
    /// The activation: `[k, n]` with `transb`, otherwise `[n, k]`.
    pub b: Tensor<'a>,
    /// See `b`.
    pub transb: bool,
    /// The result, `[n, m]`.
    pub d: Tensor<'a>,
    /// `m` values added to each row. With `grad` it is an output: the sums of `op(B)`'s rows, or with
    /// `gelu` too those of D's columns.
    pub bias: Option<Tensor<'a>>,
    /// Applies GELU, and keeps its `[n, m]` input here. With `grad` it is read, and the product is
    /// multiplied by GELU's derivative there.
    pub gelu: Option<Tensor<'a>>,
    /// See `bias` and `gelu`.
    pub grad: bool,
    /// Adds the product to what D holds.
    pub accumulate: bool,
}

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
pub(crate) struct Reading {
    pub columnwise: bool,
    pub usage: Usage,
    /// The contracted dimension is the inner one in memory.
    pub k_inner: bool,
}

impl Reading {
    /// `k_last` says that the contracted dimension is the tensor's last.
    pub fn of(tensor: &RawTensor, k_last: bool) -> Self {
        let has = |usage: Usage| usage.data != 0;
        let transposes = tensor.format().columnwise_is_transposed();
        // Block scales must run along k. FP8 GEMMs want k innermost, in whichever form has it so.
        let columnwise = match tensor.format().block_scales() {
            Some(_) => !k_last,
            None => transposes && has(tensor.columnwise) && !(k_last && has(tensor.rowwise)),
        };
        Self {
            columnwise,
            usage: if columnwise {
                tensor.columnwise
            } else {
                tensor.rowwise
            },
            k_inner: k_last != (columnwise && transposes),
        }
    }

    pub fn form(&self) -> Form {
        if self.columnwise {
            Form::Columnwise
        } else {
            Form::Rowwise
        }
    }
}

impl<'a> Operands<'a> {
    /// A linear layer's forward GEMM: `d[n, m] = b[n, k] x transpose(a[m, k])`.
    pub fn new(a: Tensor<'a>, b: Tensor<'a>, d: Tensor<'a>) -> Self {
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

    /// Of A and B.
    pub(crate) fn readings(&self) -> [Reading; 2] {
        [
            Reading::of(&self.a, self.transa),
            Reading::of(&self.b, !self.transb),
        ]
    }

    /// The sizes that A and B give.
    pub(crate) fn shape(&self) -> Result<Shape> {
        let (a, b) = (&self.a, &self.b);
        let (m, k) = if self.transa {
            (a.rows, a.cols)
        } else {
            (a.cols, a.rows)
        };
        let (n, b_k) = if self.transb {
            (b.cols, b.rows)
        } else {
            (b.rows, b.cols)
        };
        ensure!(
            k == b_k,
            "A is {} with transa={} and B is {} with transb={}, so they contract {k} with {b_k}",
            a.raw,
            self.transa,
            b.raw,
            self.transb
        );
        Ok(Shape { m, n, k })
    }

    /// Checks that the operands make a GEMM on a device of `kind`, and returns its sizes.
    pub fn check(&self, kind: DeviceKind) -> Result<Shape> {
        self.each_tensor(|name, tensor| tensor.check_on(name, kind))?;
        self.check_shapes_and_formats(kind)
    }

    /// As [`check`](Self::check), for one device among those of its kind.
    pub(crate) fn check_for(&self, device: DeviceId) -> Result<Shape> {
        self.check_device(device)?;
        self.check_shapes_and_formats(device.kind())
    }

    /// An error unless every tensor is on `device`.
    pub(crate) fn check_device(&self, device: DeviceId) -> Result<()> {
        self.each_tensor(|name, tensor| tensor.check_device(name, device))
    }

    fn each_tensor(&self, check: impl Fn(&str, &Tensor) -> Result<()>) -> Result<()> {
        check("A", &self.a)?;
        check("B", &self.b)?;
        check("D", &self.d)?;
        self.bias.map_or(Ok(()), |bias| check("bias", &bias))?;
        self.gelu
            .map_or(Ok(()), |gelu| check("pre_gelu_out", &gelu))
    }

    fn check_shapes_and_formats(&self, kind: DeviceKind) -> Result<Shape> {
        let shape @ Shape { m, n, k } = self.shape()?;
        check_input("A", &self.a, self.transa)?;
        check_input("B", &self.b, !self.transb)?;
        let (a, b) = (self.a.dtype, self.b.dtype);
        ensure!(
            a == b || (a.is_fp8() && b.is_fp8()),
            "A is {a} and B is {b}; they must have one type, or both be FP8"
        );
        match (self.a.format(), self.b.format()) {
            (a, b) if a.is_opaque() || b.is_opaque() => {}
            (a, b) => match (a.block_scales(), b.block_scales()) {
                (None, None) => {}
                (Some(a), Some(b)) => {
                    ensure!(
                        a.go_with(b),
                        "A is {a} and B is {b}, which no GEMM takes together"
                    );
                }
                (Some(scales), None) | (None, Some(scales)) => {
                    return Err(Error::Invalid(format!("only one of A and B is {scales}")));
                }
            },
        }
        ensure!(
            k > 0 || m * n == 0 || kind == DeviceKind::Cuda,
            "the contracted width is 0"
        );

        check_plain("D", &self.d, (n, m))?;
        ensure!(
            !(self.accumulate && self.d.dtype.is_fp8()),
            "accumulate does not work on an FP8 D"
        );
        if let Some(gelu) = &self.gelu {
            check_plain("pre_gelu_out", gelu, (n, m))?;
        }
        if let Some(bias) = &self.bias {
            let length = if self.grad && self.gelu.is_none() {
                n
            } else {
                m
            };
            ensure!(
                bias.count() == length,
                "bias is {}, and must have {length} elements",
                bias.raw
            );
            check_plain("bias", bias, (bias.rows, bias.cols))?;
        }
        Ok(shape)
    }
}

pub(crate) fn check_input(name: &str, tensor: &Tensor, k_last: bool) -> Result<()> {
    ensure!(
        tensor.dtype != DType::Byte,
        "{name} is {}, which is no floating-point type",
        tensor.raw
    );
    let format = tensor.format();
    if tensor.count() == 0 || format.is_opaque() {
        return Ok(());
    }
    let reading = Reading::of(tensor, k_last);
    let (form, usage) = (reading.form(), reading.usage);
    ensure!(usage.data != 0, "{name} has no {form} data");
    ensure!(
        usage.data.is_multiple_of(tensor.dtype.size()),
        "{name} is not aligned to its elements"
    );
    ensure!(
        usage.scale_inv != 0 || !tensor.dtype.is_fp8(),
        "{name} is FP8 and has no {form} scale_inv"
    );
    ensure!(
        usage.scale_inv.is_multiple_of(format.scale_size()) || !tensor.dtype.is_fp8(),
        "{name}'s scale_inv is not aligned to its elements"
    );
    if let Some(scales) = format.block_scales() {
        let (scale_rows, scale_cols) = format.scales_shape(tensor.rows, tensor.cols, form);
        let needed = scale_rows * scale_cols;
        ensure!(
            tensor.dtype.is_fp8(),
            "{name} is {scales} with elements of {}",
            tensor.dtype
        );
        format.check_scale_order(name)?;
        ensure!(
            usage.scales >= needed,
            "{name} has {} {scales} scales, and {} needs {needed}",
            usage.scales,
            tensor.raw
        );
    }
    Ok(())
}

/// Checks a row-major tensor with at most one scale.
pub(crate) fn check_plain(name: &str, tensor: &Tensor, (rows, cols): (usize, usize)) -> Result<()> {
    ensure!(
        (tensor.rows, tensor.cols) == (rows, cols),
        "{name} is {}, and must be [{rows}, {cols}]",
        tensor.raw
    );
    ensure!(
        tensor.dtype != DType::Byte,
        "{name} is {}, which is no floating-point type",
        tensor.raw
    );
    tensor.format().check_cuttable(name)?;
    ensure!(
        tensor.format().has_one_scale(),
        "{name} is MXFP8 or block-scaled FP8, which a GEMM only reads"
    );
    ensure!(
        tensor.rowwise.data != 0 || tensor.count() == 0,
        "{name} has no row-wise data"
    );
    ensure!(
        tensor.rowwise.data.is_multiple_of(tensor.dtype.size()),
        "{name} is not aligned to its elements"
    );
    Ok(())
}
