//! Translates between TE's tensors and ours.

use te_overlap::process::guarded;
use te_overlap::{DType, Error, RawTensor, Result, Scaling, Stream, Tensor, Usage};
use te_overlap_device::ensure;

use crate::ffi::{self, Matrix};

/// `NVTEDType`. The shim asserts the numbers.
const TYPES: [(i32, DType); 6] = [
    (0, DType::Byte),
    (4, DType::F32),
    (5, DType::F16),
    (6, DType::Bf16),
    (7, DType::E4M3),
    (8, DType::E5M2),
];
/// `NVTEScalingMode`.
const PER_TENSOR: i32 = 0;
const MXFP8: i32 = 1;
const BLOCK_1D: i32 = 2;
const BLOCK_2D: i32 = 3;

pub(crate) fn dtype(name: &str, code: i32) -> Result<DType> {
    let known = TYPES.iter().find(|it| it.0 == code).map(|it| it.1);
    known.ok_or_else(|| {
        let what = match code {
            1 => "int16".into(),
            2 => "int32".into(),
            3 => "int64".into(),
            9 => "e8m0".into(),
            10 => "fp4 (NVFP4)".into(),
            _ => format!("number {code}"),
        };
        Error::Invalid(format!(
            "{name} has type {what}; overlap takes fp32, fp16, bf16 and FP8"
        ))
    })
}

pub(crate) fn stream<'a>(raw: usize) -> Stream<'a> {
    // SAFETY: TE's callers pass streams that outlive the call.
    unsafe { Stream::from_raw(raw) }
}

impl Matrix {
    /// `name` is for errors.
    pub(crate) fn tensor(&self, name: &str) -> Result<Tensor<'_>> {
        let usage = |it: ffi::Usage| Usage {
            data: it.data,
            scale_inv: it.scale_inv,
            scales: it.scale_rows.saturating_mul(it.scale_cols),
        };
        let mut raw = RawTensor::new(0, self.rows, self.cols, dtype(name, self.dtype)?);
        raw.scaling = match self.scaling {
            PER_TENSOR => Scaling::PerTensor,
            MXFP8 => Scaling::Mxfp8 {
                swizzled: self.swizzled,
            },
            BLOCK_1D => Scaling::Block1d,
            BLOCK_2D => Scaling::Block2d,
            4 => Scaling::Other("NVFP4 (NVTE_NVFP4_1D_SCALING)"),
            _ => Scaling::Other("an unknown format"),
        };
        (raw.rowwise, raw.columnwise) = (usage(self.rowwise), usage(self.columnwise));
        (raw.scale, raw.amax) = (self.scale, self.amax);
        // SAFETY: TE's callers keep their tensors until the stream has passed the call.
        Ok(unsafe { Tensor::from_raw(raw) })
    }

    /// As [`tensor`](Self::tensor) for an argument that is left out by giving it no data.
    pub(crate) fn optional(&self, name: &str) -> Result<Option<Tensor<'_>>> {
        let given = self.rowwise.data != 0 && self.rows != 0 && self.cols != 0;
        given.then(|| self.tensor(name)).transpose()
    }

    /// The part that starts at element `offset`. It may reach past the end.
    pub(crate) fn chunk(&self, offset: usize, [rows, cols]: [usize; 2]) -> Result<RawTensor> {
        self.tensor("the tensor")?.chunk(offset, rows, cols)
    }
}

/// For the formats that can be cut.
impl From<RawTensor> for Matrix {
    fn from(raw: RawTensor) -> Self {
        let usage = |it: Usage, columnwise| {
            let (scale_rows, scale_cols) = raw.scales_shape(columnwise);
            ffi::Usage {
                data: it.data,
                scale_inv: it.scale_inv,
                scale_rows,
                scale_cols,
            }
        };
        let known = TYPES.iter().find(|it| it.1 == raw.dtype);
        Self {
            is_callers: false,
            rows: raw.rows,
            cols: raw.cols,
            dtype: known.map_or(0, |it| it.0),
            scaling: match raw.scaling {
                Scaling::Mxfp8 { .. } => MXFP8,
                Scaling::Block1d => BLOCK_1D,
                Scaling::Block2d => BLOCK_2D,
                _ => PER_TENSOR,
            },
            swizzled: raw.scaling == Scaling::Mxfp8 { swizzled: true },
            rowwise: usage(raw.rowwise, false),
            columnwise: usage(raw.columnwise, true),
            scale: raw.scale,
            amax: raw.amax,
        }
    }
}

/// An argument that is left out has no data.
impl From<Option<Tensor<'_>>> for Matrix {
    fn from(tensor: Option<Tensor>) -> Self {
        tensor.map_or(Self::default(), |it| (*it).into())
    }
}

/// Checks that `whole` has room for `chunk` at element `offset`.
pub(crate) fn check_inside(whole: &RawTensor, chunk: &RawTensor, offset: usize) -> Result<()> {
    let (rows, cols) = (chunk.rows, chunk.cols);
    ensure!(
        chunk.count() > 0 && offset.saturating_add(chunk.count()) <= whole.count(),
        "{whole} has no chunk [{rows}, {cols}] at element {offset}"
    );
    Ok(())
}

pub(crate) fn tensor_chunk(source: &Matrix, offset: usize, size: [usize; 2]) -> Result<Matrix> {
    guarded(|| {
        let chunk = source.chunk(offset, size)?;
        check_inside(&*source.tensor("the tensor")?, &chunk, offset).map(|()| chunk.into())
    })
}
