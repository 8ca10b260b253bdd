//! The operations that `selftest` runs, and what each needs.

use te_overlap::check::{Exercise, Operation, Spec};
use te_overlap::{DType, Result};

use crate::options::{Cuts, Type};
use crate::ranks::Peers;
use crate::rig::Rig;

/// A value of `--op`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Op {
    All,
    /// Ring all-gather and GEMM, then GEMM and ring reduce-scatter
    Mlp,
    RingAg,
    RingRs,
    PipelineRs,
    BulkAg,
    /// In place, and so in bf16 if the type is FP8
    BulkRs,
    /// In e4m3 unless the type is e5m2
    BulkRsFp8,
    ExternalAg,
}

/// A line of the table.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Case {
    pub op: Op,
    pub dtype: Type,
    /// `None` where no GEMM is cut.
    pub cuts: Option<Cuts>,
}

impl Case {
    /// Changes the type if the operation cannot take it.
    pub fn new(op: Op, dtype: Type, cuts: Cuts) -> Self {
        let dtype = match (op, DType::from(dtype).is_fp8()) {
            (Op::BulkRs, true) => Type::Bf16,
            (Op::BulkRsFp8, false) => Type::E4m3,
            _ => dtype,
        };
        let cuts = matches!(op, Op::Mlp | Op::RingAg | Op::RingRs | Op::PipelineRs).then_some(cuts);
        Self { op, dtype, cuts }
    }

    /// Constructs its objects, together with the other ranks. `sizes` are those of [`Spec::new`].
    pub fn exercise(&self, rig: &Rig, peers: &mut Peers, sizes: [usize; 3]) -> Result<Exercise> {
        let operation = match self.op {
            Op::All => unreachable!("each operation has a case of its own"),
            Op::Mlp | Op::RingAg => Operation::RingAg,
            Op::RingRs => Operation::RingRs,
            Op::PipelineRs => Operation::PipelineRs,
            Op::BulkAg => Operation::BulkAg,
            Op::BulkRs | Op::BulkRsFp8 => Operation::BulkRs,
            Op::ExternalAg => Operation::ExternalAg,
        };
        let spec = Spec::new(operation, sizes, self.dtype.into());
        let cuts = self.cuts.unwrap_or(Cuts::Auto);
        let mut object = |operation| rig.object(peers, cuts, operation, &spec.options());
        match self.op {
            Op::Mlp => Exercise::mlp(&object(operation)?, &object(Operation::RingRs)?, spec),
            _ => Exercise::new(&object(operation)?, spec),
        }
    }

    /// The host memory that a rank needs on any device, for `calls` calls at once. It errs low, so that
    /// nothing that would run is refused.
    pub fn min_host_bytes(&self, sizes: [usize; 3], ranks: usize, calls: usize) -> f64 {
        let [rows, cols, width] = sizes.map(|size| size as f64);
        // The elements that each call copies through pinned memory, and those of the weight.
        let (copied, weight) = match self.op {
            Op::ExternalAg => (rows * cols, 0.0),
            Op::RingRs | Op::PipelineRs => (rows * (width + cols / ranks as f64), cols * width),
            _ => (rows * (width + 2.0 * cols), cols * width),
        };
        // The weight is made in fp32, and then converted.
        let element = DType::from(self.dtype).size() as f64;
        (copied * calls as f64 * element).max(weight * (4.0 + element))
    }
}
