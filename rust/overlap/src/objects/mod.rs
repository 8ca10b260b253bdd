//! The objects of the Rust API, which are TE's two classes. Each is an engine with a fixed buffer.

mod buffer;

use std::ops::Deref;
use std::sync::Arc;

use te_overlap_plan::TailBasis;

use crate::engine::{Engine, Fp8Sum, GatherGemm, GemmSum, Label, Work};
use crate::{Bootstrap, Gemm, Group, Operands, Options, Path, Pending, Result, Stream, Tensor};

/// The part that [`Collective`] and [`PointToPoint`] share.
///
/// All ranks must make the same calls on an object in the same order. A call that all refuse harms
/// nothing, and one that only some refuse fails the group. Between calls no peer touches
/// the buffer. Dropping the object waits for the device, and involves no other rank.
pub struct Core {
    pub(crate) engine: Arc<Engine>,
}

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
    /// The group that it belongs to.
    pub fn group(&self) -> &Arc<Group> {
        self.engine.group()
    }

    /// How the ranks reach each other.
    pub fn path(&self) -> &Path {
        self.engine.path()
    }

    /// [`Error::Failed`](crate::Error::Failed) once a peer has failed. Results are then NaN, not wrong.
    pub fn check(&self) -> Result<()> {
        self.engine.window.check()
    }

    /// The streams on which a call signals and copies. Every call forks both from its own stream,
    /// and follows what was queued on the first.
    pub fn streams(&self) -> [Stream<'_>; 2] {
        self.engine.lanes.for_transfers()
    }

    /// The SMs that a GEMM may use, or 0 for all.
    pub fn gemm_sms(&self) -> usize {
        self.engine.gemm_sms()
    }

    fn run(&self, work: Work, gemm: &dyn Gemm, stream: Stream) -> Result<()> {
        let request = work.labelled(Label::NONE);
        self.engine.run(&request, Some(gemm), stream).map(drop)
    }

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
        let work = Work::GemmSum(GemmSum {
            operands: *operands,
            output: Some(output),
            is_all_reduce: false,
            adds_bias: true,
            tail_basis: TailBasis::OwnGemm,
        });
        self.run(work, gemm, stream)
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
        let (kind, sums) = match direction {
            Direction::AllGather => ("point-to-point all-gather", false),
            Direction::ReduceScatter => ("point-to-point reduce-scatter", true),
        };
        let engine = Arc::new(Engine::fixed(group, bootstrap, options, kind, sums)?);
        Ok(Self(Core { engine }))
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
        let work = Work::GatherGemm(GatherGemm {
            operands: *operands,
            is_in_buffer: true,
            has_common_scale: false,
            swiglu: None,
            gathered: copy,
        });
        self.run(work, gemm, stream)
    }
}

impl Collective {
    /// Constructs it together with all other ranks. If one fails, all do.
    pub fn new(
        group: &Arc<Group>,
        bootstrap: &mut dyn Bootstrap,
        options: &Options,
    ) -> Result<Self> {
        let engine = Arc::new(Engine::fixed(
            group,
            bootstrap,
            options,
            "collective",
            true,
        )?);
        Ok(Self(Core { engine }))
    }

    /// Gathers every rank's slot into the buffer, beside a GEMM that must not depend on that.
    pub fn bulk_all_gather(
        &self,
        gemm: &dyn Gemm,
        operands: &Operands,
        stream: Stream,
    ) -> Result<()> {
        self.run(Work::AllGather(Some(*operands)), gemm, stream)
    }

    /// Sums all ranks' buffers, beside a GEMM that must not depend on that. This rank's rows of the
    /// sum replace its slot.
    pub fn bulk_reduce_scatter(
        &self,
        gemm: &dyn Gemm,
        operands: &Operands,
        stream: Stream,
    ) -> Result<()> {
        self.run(Work::ReduceScatter(Some(*operands), None), gemm, stream)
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
        let fp8 = Some(Fp8Sum { parts, output });
        self.run(Work::ReduceScatter(Some(*operands), fp8), gemm, stream)
    }

    /// Gathers every rank's slot into the buffer once the work on `after` has run, beside what is
    /// queued on `stream` already. Later work on `stream` follows it.
    pub fn all_gather(&self, after: &[Stream], stream: Stream) -> Result<()> {
        self.engine.whole_buffer().all_gather_after(after, stream)
    }

    /// Starts to gather every rank's slot into the buffer, after the work on `stream` so far.
    pub fn begin_all_gather<'a>(&self, stream: Stream<'a>) -> Result<Pending<'a>> {
        self.engine.begin(Work::AllGather(None), stream)
    }

    /// Starts to sum all ranks' buffers, after the work on `stream` so far. This rank's rows of the sum
    /// replace its slot.
    ///
    /// The first such call allocates a staging space of the buffer's size, and so cannot be captured.
    pub fn begin_reduce_scatter<'a>(&self, stream: Stream<'a>) -> Result<Pending<'a>> {
        self.engine.begin(Work::ReduceScatter(None, None), stream)
    }
}
