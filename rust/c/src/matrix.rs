//! `NVTEOverlapMatrix`.

use std::ffi::{c_int, c_void};
use std::fmt;

use te_overlap::engine::MAX_SIZE;
use te_overlap::{DType, Error, RawTensor, Result, Scaling, Tensor};

/// Its enums are integers here, as C lets them have any value.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CMatrix {
    data: *mut c_void,
    rows: i64,
    cols: i64,
    dtype: c_int,
    layout: c_int,
    scale: *const f32,
}

/// Which of a product's matrices one is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    A,
    B,
    D,
    Gathered,
    Bias,
}

impl Role {
    /// The parameter's name in the header.
    pub fn name(self) -> &'static str {
        match self {
            Self::A => "a",
            Self::B => "b",
            Self::D => "d",
            Self::Gathered => "gathered",
            Self::Bias => "bias",
        }
    }

    pub fn is_output(self) -> bool {
        matches!(self, Self::D | Self::Gathered)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The type that has this number in the header.
pub fn dtype_numbered(number: c_int) -> Option<DType> {
    match number {
        1 => Some(DType::F32),
        2 => Some(DType::F16),
        3 => Some(DType::Bf16),
        4 => Some(DType::E4M3),
        5 => Some(DType::E5M2),
        _ => None,
    }
}

impl CMatrix {
    /// The same matrix in other memory. It is left out if it has the type 0, or elements and no address.
    pub fn at(self, data: usize, scale: usize) -> Option<Self> {
        let is_empty = self.rows == 0 || self.cols == 0;
        (self.dtype != 0 && (data != 0 || is_empty)).then_some(Self {
            data: data as *mut c_void,
            scale: scale as *const f32,
            ..self
        })
    }

    pub fn is_column_major(&self) -> bool {
        self.layout == 1
    }

    /// With `has_row_scales` an FP8 matrix has a scale for each row, or as `b` for each column.
    ///
    /// # Safety
    /// As [`Tensor::from_raw`].
    pub unsafe fn read<'a>(&self, role: Role, has_row_scales: bool) -> Result<Tensor<'a>> {
        let invalid = |problem: String| Error::Invalid(format!("{role} has {problem}"));
        let unknown = || invalid(format!("the unknown type {}", self.dtype));
        let dtype = dtype_numbered(self.dtype).ok_or_else(unknown)?;
        match self.layout {
            0 => {}
            1 if role == Role::B => {}
            1 => return Err(Error::Invalid(format!("{role} must be row-major"))),
            other => return Err(invalid(format!("the unknown layout {other}"))),
        }
        let size = |size: i64| match usize::try_from(size) {
            Ok(size @ ..=MAX_SIZE) => Ok(size),
            Ok(_) => Err(invalid(format!(
                "the size {size}, and no size may be over {MAX_SIZE}"
            ))),
            Err(_) => Err(invalid(format!("the negative size {size}"))),
        };
        let (rows, cols) = (size(self.rows)?, size(self.cols)?);
        let mut raw = RawTensor::new(self.data as usize, rows, cols, dtype);
        raw.rowwise.scale_inv = self.scale as usize;
        raw.rowwise.scales = usize::from(!self.scale.is_null());
        let is_plain = role == Role::Gathered && self.scale.is_null();
        if has_row_scales && dtype.is_fp8() && !is_plain {
            raw.scaling = Scaling::PerRow;
            raw.rowwise.scales = if role == Role::B { cols } else { rows };
        }
        // SAFETY: the caller's promise is passed on.
        Ok(unsafe { Tensor::from_raw(raw) })
    }
}
