//! The two kinds of overlap object.

use std::ops::Deref;
use std::sync::Arc;

use te_overlap_device::{Result, Stream};
use te_overlap_userbuffers::{Bootstrap, Group};

use crate::core::{Core, ObjectKind, Options};
use crate::gemm::{Gemm, Operands};
use crate::tensor::Tensor;

/// What a [`PointToPoint`] is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// [`all_gather_gemm`](PointToPoint::all_gather_gemm).
    AllGather,
    /// [`gemm_reduce_scatter`](Core::gemm_reduce_scatter), which needs the group's staging space.
    ReduceScatter,
}

/// Overlaps a GEMM with the collective that it depends on or feeds. TE's `CommOverlapP2PBase`.
pub struct PointToPoint(Core);

/// Overlaps a collective on its buffer with other work. TE's `CommOverlapBase`.
pub struct Collective(Core);

impl Deref for PointToPoint {
    type Target = Core;

    fn deref(&self) -> &Core {
        &self.0
    }
}

impl Deref for Collective {
    type Target = Core;

    fn deref(&self) -> &Core {
        &self.0
    }
}

impl Core {
    /// Multiplies, sums the products of all ranks, and leaves this rank's rows of the sum in `output`.
    ///
    /// The product may have any shape that [fits](Self::set_shape) the buffer. Each rank rounds its own
    /// to D's type, with its bias and D's scale, and D is not written. The sum is taken in fp32 and
    /// rank order. The buffer keeps its shape, and loses its contents.
    pub fn gemm_reduce_scatter(
        &self,
        gemm: &dyn Gemm,
        operands: &Operands,
        output: Tensor,
        stream: Stream,
    ) -> Result<()> {
        self.call(Some(gemm), &[], stream, |context| {
            context
                .holding_product(operands)?
                .gemm_scatter(operands, output)
        })
    }
}

impl PointToPoint {
    /// Constructs it together with all other ranks. If one fails, all do.
    pub fn new(
        group: &Arc<Group>,
        bootstrap: &mut dyn Bootstrap,
        options: &Options,
        direction: Direction,
    ) -> Result<Self> {
        let kind = ObjectKind {
            name: match direction {
                Direction::AllGather => "point-to-point all-gather",
                Direction::ReduceScatter => "point-to-point reduce-scatter",
            },
            sums_over_ranks: direction == Direction::ReduceScatter,
            is_serial: false,
        };
        Core::new(group, bootstrap, options, kind).map(Self)
    }

    /// Gathers every rank's slot into the buffer, and multiplies the whole.
    ///
    /// The data comes from the buffer. B gives its type and scales, and has the present shape of
    /// either the buffer or a slot. If B is stored with its rows across memory, as with `transb`, each slot holds
    /// its own transpose. `copy` gets the gathered buffer too.
    ///
    /// Where the [shape](crate::BufferShape::scale_bytes) has scales, those are gathered too, and B's
    /// must be [`scales`](Core::scales) or this rank's row of them. Other block scales must cover all
    /// rows. A B with one scale must have the same on all ranks, or the group fails.
    pub fn all_gather_gemm(
        &self,
        gemm: &dyn Gemm,
        operands: &Operands,
        copy: Option<Tensor>,
        stream: Stream,
    ) -> Result<()> {
        self.call(Some(gemm), &[], stream, |context| {
            context.with_full_slots()?.gather_gemm(operands, copy)
        })
    }
}

impl Collective {
    /// Constructs it together with all other ranks. If one fails, all do.
    pub fn new(
        group: &Arc<Group>,
        bootstrap: &mut dyn Bootstrap,
        options: &Options,
    ) -> Result<Self> {
        let kind = ObjectKind {
            name: "collective",
            sums_over_ranks: true,
            is_serial: false,
        };
        Core::new(group, bootstrap, options, kind).map(Self)
    }

    /// Gathers every rank's slot into the buffer, beside a GEMM that must not depend on that.
    pub fn bulk_all_gather(
        &self,
        gemm: &dyn Gemm,
        operands: &Operands,
        stream: Stream,
    ) -> Result<()> {
        self.call(Some(gemm), &[], stream, |context| {
            context.with_full_slots()?.bulk_gather(operands)
        })
    }

    /// Sums all ranks' buffers, beside a GEMM that must not depend on that. This rank's rows of the
    /// sum replace its slot.
    pub fn bulk_reduce_scatter(
        &self,
        gemm: &dyn Gemm,
        operands: &Operands,
        stream: Stream,
    ) -> Result<()> {
        self.call(Some(gemm), &[], stream, |context| {
            context
                .with_full_slots()?
                .bulk_scatter(operands, self.buffer(), None)
        })
    }

    /// As [`bulk_reduce_scatter`](Self::bulk_reduce_scatter) for FP8, with the sum going to `output`.
    /// `parts` is the [`buffer`](Core::buffer) with its FP8 type and this rank's `scale_inv`.
    pub fn bulk_reduce_scatter_fp8(
        &self,
        gemm: &dyn Gemm,
        operands: &Operands,
        parts: Tensor,
        output: Tensor,
        stream: Stream,
    ) -> Result<()> {
        self.call(Some(gemm), &[], stream, |context| {
            context
                .with_full_slots()?
                .bulk_scatter(operands, parts, Some(output))
        })
    }

    /// Gathers every rank's slot into the buffer once the work on `after` has run, beside what is
    /// queued on `stream` already. Later work on `stream` follows it.
    pub fn all_gather(&self, after: &[Stream], stream: Stream) -> Result<()> {
        self.call(None, after, stream, |context| {
            Ok(context.with_full_slots()?.gather())
        })
    }
}
