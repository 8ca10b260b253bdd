//! What a known-answer call does, and the object that it is made on.

use std::ops::{Deref, Range};
use std::rc::Rc;
use std::sync::Arc;

use super::values::Key;
use crate::{Bootstrap, Collective, Core, DType, Direction, Group, Options, PointToPoint, Result};

/// A method of an overlap object, named as in TE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// [`PointToPoint::all_gather_gemm`].
    RingAg,
    /// [`Core::gemm_reduce_scatter`] on a [`PointToPoint`].
    RingRs,
    /// [`Core::gemm_reduce_scatter`] on a [`Collective`].
    PipelineRs,
    /// [`Collective::bulk_all_gather`].
    BulkAg,
    /// [`Collective::bulk_reduce_scatter`], or its FP8 form.
    BulkRs,
    /// [`Collective::all_gather`].
    ExternalAg,
}

/// The entries of a GEMM's weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weights {
    /// A few of ±1 in each row, and at least one in each column. The reference is then quick at any
    /// size.
    Sparse,
    /// All are ±1.
    Dense,
    /// The identity, for which a copy can stand in.
    Identity,
}

/// An operation with its sizes and options. All ranks give the same.
#[derive(Clone, Copy, Debug)]
pub struct Spec {
    /// The method that is called.
    pub operation: Operation,
    /// The buffer's rows, a multiple of the number of ranks.
    pub rows: usize,
    /// The buffer's columns.
    pub cols: usize,
    /// The weight's other dimension: `k` before a reduce-scatter, and otherwise `m`.
    pub width: usize,
    /// The rows of a bulk call's unrelated GEMM.
    pub bulk_rows: usize,
    /// The type of the buffer and of the GEMM's inputs.
    pub dtype: DType,
    /// The entries of the weight.
    pub weights: Weights,
    /// Seeds the weight and the bias.
    pub key: Key,
    /// As in [`Operands`](crate::Operands).
    pub transa: bool,
    /// As in [`Operands`](crate::Operands).
    pub transb: bool,
    /// Whether the GEMM adds a bias.
    pub bias: bool,
    /// Whether an all-gather's GEMM adds its product to D.
    pub accumulate: bool,
    /// Whether an all-gather + GEMM also copies out the gathered rows.
    pub copy: bool,
}

impl Spec {
    /// A linear layer with a sparse weight and a bias.
    pub fn new(operation: Operation, [rows, cols, width]: [usize; 3], dtype: DType) -> Self {
        Self {
            operation,
            rows,
            cols,
            width,
            bulk_rows: rows,
            dtype,
            weights: Weights::Sparse,
            key: Key(operation as u64),
            transa: true,
            transb: false,
            bias: true,
            accumulate: false,
            copy: true,
        }
    }

    /// The options of an object with just enough room.
    pub fn options(&self) -> Options {
        Options::new(self.rows, self.cols, self.dtype)
    }

    /// Some rows of the input that `key` seeds.
    pub fn values(&self, key: Key, rows: Range<usize>, cols: usize) -> Vec<f32> {
        // A wider range makes a stale element less likely to equal the right one.
        let max = match (self.weights, self.dtype) {
            (Weights::Identity, DType::F32) => 32767,
            (Weights::Identity, DType::Bf16) => 15,
            _ => 3,
        };
        key.matrix(rows, cols, max)
    }
}

/// An overlap object of either class.
pub enum Object {
    /// For the ring operations.
    PointToPoint(PointToPoint),
    /// For all others.
    Collective(Collective),
}

impl Object {
    /// Constructs an object that serves `operation`, together with all other ranks.
    pub fn new(
        group: &Arc<Group>,
        bootstrap: &mut dyn Bootstrap,
        operation: Operation,
        options: &Options,
    ) -> Result<Rc<Self>> {
        let mut ring = |direction| PointToPoint::new(group, bootstrap, options, direction);
        Ok(Rc::new(match operation {
            Operation::RingAg => Self::PointToPoint(ring(Direction::AllGather)?),
            Operation::RingRs => Self::PointToPoint(ring(Direction::ReduceScatter)?),
            _ => Self::Collective(Collective::new(group, bootstrap, options)?),
        }))
    }

    /// # Panics
    /// If it is of the other class.
    pub fn point_to_point(&self) -> &PointToPoint {
        match self {
            Self::PointToPoint(object) => object,
            Self::Collective(_) => panic!("this operation needs a PointToPoint"),
        }
    }

    /// # Panics
    /// If it is of the other class.
    pub fn collective(&self) -> &Collective {
        match self {
            Self::Collective(object) => object,
            Self::PointToPoint(_) => panic!("this operation needs a Collective"),
        }
    }
}

impl Deref for Object {
    type Target = Core;

    fn deref(&self) -> &Core {
        match self {
            Self::PointToPoint(object) => object,
            Self::Collective(object) => object,
        }
    }
}
