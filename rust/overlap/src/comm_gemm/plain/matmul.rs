//! A product in the terms of `matmul.h`, its checks, and the same in TE's terms.

use std::fmt;
use std::ops::Range;

use te_overlap_device::{Address, ensure};

use crate::comm_gemm::call::{Call, Pattern, Place};
use crate::{DType, Operands, RawTensor, Result, Shape, Tensor};

/// What cuBLASLt's FP8 kernels need of widths and addresses.
const FP8_MULTIPLE: usize = 16;

/// Which dimension of a matrix lies along memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// Its rows.
    RowMajor,
    /// Its columns.
    ColumnMajor,
}

/// A matrix with the rows and columns that it has in the product, however it is stored.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    /// With at most a row-wise `scale_inv`.
    pub tensor: Tensor<'a>,
    /// How it is stored.
    pub layout: Layout,
}

/// `d = a x b`, on this rank's own matrices.
#[derive(Clone, Copy)]
pub struct Matmul<'a> {
    /// The collective.
    pub pattern: Pattern,
    /// The activation, which is TE's B.
    pub a: Matrix<'a>,
    /// The weight, which is TE's A.
    pub b: Matrix<'a>,
    /// The result.
    pub d: Matrix<'a>,
    /// Where an all-gather leaves all ranks' `a`.
    pub gathered: Option<Matrix<'a>>,
    /// One row, which this rank adds to each row of its product.
    pub bias: Option<Matrix<'a>>,
    /// What else the ranks must agree on, for a caller whose rows stand for more dimensions.
    pub note: &'a str,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Input,
    Output,
}

impl fmt::Display for Matrix<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.tensor.raw.fmt(f)
    }
}

impl Matrix<'_> {
    fn extent(&self) -> Range<Address> {
        self.tensor.extent(self.tensor.rowwise)
    }

    fn check_shape(&self, name: &str, [rows, cols]: [usize; 2], place: Place) -> Result<()> {
        let Place { rank, ranks } = place;
        ensure!(
            [self.tensor.rows, self.tensor.cols] == [rows, cols],
            "{name} is {self}, and must be [{rows}, {cols}] on rank {rank} of {ranks}"
        );
        Ok(())
    }
}

impl<'a> Matmul<'a> {
    /// The call on global matrices, if all ranks have parts like these.
    pub(super) fn to_call(self, place: Place) -> Result<Call<'a>> {
        let shape = self.check_shapes(place)?;
        self.check_types()?;
        let weight = self.b.tensor;
        let transa = self.b.layout == Layout::ColumnMajor;
        let (rows, cols) = match transa {
            true => (weight.cols, weight.rows),
            false => (weight.rows, weight.cols),
        };
        let stored = weight.with(RawTensor {
            rows,
            cols,
            ..*weight
        });
        let operands = Operands {
            transa,
            bias: self.bias.map(|bias| bias.tensor),
            ..Operands::new(stored, self.a.tensor, self.d.tensor)
        };
        let mut call = Call::new(self.pattern, shape, operands);
        call.gathered = self.gathered.map(|gathered| gathered.tensor);
        call.note = Some(self.note);
        call.check_sizes()?;
        self.check_memory()?;
        Ok(call)
    }

    fn matrices(&self) -> impl Iterator<Item = (&'static str, Role, &Matrix<'a>)> {
        let gathered = self.gathered.iter();
        [
            ("a", Role::Input, &self.a),
            ("b", Role::Input, &self.b),
            ("d", Role::Output, &self.d),
        ]
        .into_iter()
        .chain(gathered.map(|matrix| ("gathered", Role::Output, matrix)))
    }

    /// Returns the global sizes.
    fn check_shapes(&self, place: Place) -> Result<Shape> {
        let Self { a, b, d, .. } = self;
        let (k, m) = (b.tensor.rows, b.tensor.cols);
        ensure!(
            a.tensor.cols == k,
            "a is {a} and b is {b}, so they cannot be multiplied"
        );
        let gathers = self.pattern == Pattern::AllGather;
        let n = if gathers { d } else { a }.tensor.rows;
        let (a_rows, d_rows) = match self.pattern {
            Pattern::AllGather => (place.share(n), n),
            Pattern::ReduceScatter => (n, place.share(n)),
            Pattern::AllReduce => (n, n),
        };
        a.check_shape("a", [a_rows, k], place)?;
        d.check_shape("d", [d_rows, m], place)?;
        if let Some(gathered) = &self.gathered {
            gathered.check_shape("gathered", [n, k], place)?;
        }
        let of_all = |width: usize| width.saturating_mul(place.ranks);
        Ok(match gathers {
            true => Shape { m: of_all(m), n, k },
            false => Shape { m, n, k: of_all(k) },
        })
    }

    /// The rules are cuBLASLt's, which would give its verdict only after work has been queued.
    fn check_types(&self) -> Result<()> {
        let Self { a, b, d, .. } = self;
        let [a_type, b_type, d_type] = [a, b, d].map(|matrix| matrix.tensor.dtype);
        if let Some(gathered) = &self.gathered {
            let alike = gathered.tensor.dtype == a_type;
            ensure!(alike, "gathered is {gathered}, and must be {a_type} like a");
        }
        if !(a_type.is_fp8() && b_type.is_fp8()) {
            ensure!(
                a_type == b_type,
                "a is {a} and b is {b}; they must have one type, or both be FP8"
            );
            ensure!(
                [a_type, DType::F32].contains(&d_type),
                "d is {d}, and must be fp32 or have the type of a, which is {a_type}"
            );
            return Ok(());
        }
        ensure!(!d_type.is_fp8(), "d is {d}, and must be bf16, fp16 or fp32");
        ensure!(
            [a_type, b_type] != [DType::E5M2; 2],
            "a and b are both {a_type}, and at most one may be"
        );
        ensure!(
            b.layout == Layout::ColumnMajor,
            "b is FP8, and so must be column-major"
        );
        ensure!(
            (b.tensor.rows | b.tensor.cols).is_multiple_of(FP8_MULTIPLE),
            "b is {b}, and in FP8 both sizes must be multiples of {FP8_MULTIPLE}"
        );
        Ok(())
    }

    fn check_memory(&self) -> Result<()> {
        for (name, role, matrix) in self.matrices() {
            let RawTensor { dtype, rowwise, .. } = *matrix.tensor;
            ensure!(
                name == "b" || matrix.layout == Layout::RowMajor,
                "{name} must be row-major"
            );
            let scale = rowwise.scale_inv;
            match role == Role::Input && dtype.is_fp8() {
                true => ensure!(
                    scale != 0 && scale.is_multiple_of(size_of::<f32>()),
                    "{name} is {matrix}, and needs the address of its scale"
                ),
                false => ensure!(scale == 0, "{name} has a scale, and is no FP8 input"),
            }
            // A rank may have no rows, and then needs no memory. Its scale still serves its peers'.
            if matrix.tensor.count() == 0 {
                continue;
            }
            ensure!(
                rowwise.data != 0,
                "{name} is {matrix}, and its data is null"
            );
            let alignment = match self.a.tensor.dtype.is_fp8() {
                true => FP8_MULTIPLE,
                false => dtype.size(),
            };
            ensure!(
                rowwise.data.is_multiple_of(alignment),
                "the address of {name} must be a multiple of {alignment}"
            );
            if role == Role::Output {
                self.check_apart(name, &matrix.extent())?;
            }
        }
        Ok(())
    }

    /// Pieces of the product are written while others are still to be read.
    fn check_apart(&self, output: &str, written: &Range<Address>) -> Result<()> {
        for (name, _, matrix) in self.matrices().filter(|(name, ..)| *name != output) {
            let scale = matrix.tensor.scales_extent(matrix.tensor.rowwise);
            let apart = |other: &Range<Address>| {
                written.start.max(other.start) >= written.end.min(other.end)
            };
            ensure!(
                apart(&matrix.extent()) && apart(&scale),
                "{output} overlaps {name} in memory"
            );
        }
        Ok(())
    }
}
