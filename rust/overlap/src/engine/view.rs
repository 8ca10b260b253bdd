//! Calls on a buffer in a shape of the caller's choice, whatever shape its object has.

use te_overlap_device::{DType, Result, Stream, lock};
use te_overlap_gemm::{Gemm, RawTensor};
use te_overlap_plan::Slots;

use super::{Beside, Engine, Label, SideWork, Work};
use crate::capacity::{BufferShape, Buffers};

/// A matrix in the memory that peers map, with a slot for each rank.
pub struct View<'a> {
    engine: &'a Engine,
    pub(super) buffers: &'a Buffers,
    pub(super) shape: BufferShape,
    /// There if it is a view of [`Reserved`] memory: what else the ranks must agree on.
    pub(super) reserved_for: Option<&'a str>,
}

/// A part of a growing engine's memory, which its caller fills and reads like a fixed buffer. It keeps
/// its contents until a call on any memory that was not [reserved](Engine::reserve) together with it.
pub struct Reserved<'a> {
    pub(super) engine: &'a Engine,
    pub(super) buffers: Buffers,
    pub(super) note: &'a str,
}

impl<'a> Reserved<'a> {
    /// The engine that it belongs to.
    pub fn engine(&self) -> &'a Engine {
        self.engine
    }

    /// It in `shape`, or an error if that does not fit.
    pub fn view(&self, shape: BufferShape) -> Result<View<'_>> {
        (self.engine).guard(|| self.buffers.capacity.check("the shape", &shape))?;
        Ok(View {
            reserved_for: Some(self.note),
            ..self.engine.view_of(&self.buffers, shape)
        })
    }
}

impl Engine {
    /// The buffer in `shape`, or an error if that does not fit.
    pub fn view(&self, shape: BufferShape) -> Result<View<'_>> {
        self.guard(|| self.buffers.capacity.check("the shape", &shape))?;
        Ok(self.view_of(&self.buffers, shape))
    }

    /// An `f32` for each rank, outside the buffer. It keeps its contents only until a call in FP8.
    pub fn scale_table(&self) -> View<'_> {
        let shape = BufferShape::new(self.group.ranks(), 1, DType::F32);
        self.view_of(&self.scale_table, shape)
    }

    /// Gathers the [`scale_table`](Self::scale_table).
    pub fn gather_scale_table(&self, stream: Stream) -> Result<()> {
        let (table, window) = (self.scale_table(), &self.window);
        if !window.can_exchange_words() {
            return table.queue(Work::AllGather(None), Beside::Nothing, None, stream);
        }
        self.guard(|| {
            window.check()?;
            let _one_call_at_a_time = lock(&self.state);
            self.check_idle()?;
            let capture = self.group.device().capture_of(stream)?;
            let call = window.begin(&[], capture, || "all-gather of FP8's amaxes".into());
            // SAFETY: the table is the window's own, and has a word for each rank.
            unsafe { window.exchange_words(call, table.matrix().rowwise.data, stream) }
                .map_err(|error| window.fail(format!("{}: {error}", window.name())))?;
            self.check_finished()
        })
    }

    /// The buffer in its object's present shape.
    pub(crate) fn whole_buffer(&self) -> View<'_> {
        self.view_of(&self.buffers, *lock(&self.shape))
    }

    fn view_of<'a>(&'a self, buffers: &'a Buffers, shape: BufferShape) -> View<'a> {
        let engine = self;
        View {
            engine,
            buffers,
            shape,
            reserved_for: None,
        }
    }
}

impl View<'_> {
    /// The rows of all ranks.
    pub fn matrix(&self) -> RawTensor {
        self.buffers.matrix(&self.shape)
    }

    /// This rank's rows.
    pub fn own_slot(&self) -> RawTensor {
        let slots = Slots::new(self.shape.rows, self.engine.group.ranks());
        self.matrix().some_rows(&slots.of(self.buffers.rank))
    }

    /// Queues a call that has a GEMM.
    pub fn run(&self, work: Work, gemm: &dyn Gemm, stream: Stream) -> Result<()> {
        self.queue(work, Beside::Nothing, Some(gemm), stream)
    }

    /// Queues a bulk collective that has no GEMM, and `side_work` beside it.
    pub fn run_beside(&self, work: Work, side_work: &dyn SideWork, stream: Stream) -> Result<()> {
        self.queue(work, Beside::Work(side_work), None, stream)
    }

    /// Gathers all slots once the work on `after` has run, beside what is queued on `stream` already.
    /// Later work on `stream` follows it.
    pub fn all_gather_after(&self, after: &[Stream], stream: Stream) -> Result<()> {
        self.queue(
            Work::AllGather(None),
            Beside::Queued { after },
            None,
            stream,
        )
    }

    fn queue(&self, work: Work, beside: Beside, gemm: Option<&dyn Gemm>, on: Stream) -> Result<()> {
        let request = work.labelled(self.reserved_for.map_or(Label::NONE, Label::Text));
        (self.engine.run_on(self, &request, beside, gemm, on)).map(drop)
    }
}
