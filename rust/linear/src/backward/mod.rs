//! The backward pass: what it checks, and which work it moves.

mod operands;
mod steps;

use te_overlap_device::{Result, ensure};

use crate::schedule::{self, Moves, Owner};
use crate::{Call, Queue};
use operands::{Layer, Pass};

/// The other layers that a backward pass works for. All ranks must give the same.
#[derive(Clone, Copy, Default)]
pub struct Neighbours<'a> {
    /// The row-parallel layer that has held its wgrad back for this pass.
    pub later: Option<Call<'a>>,
    /// Whether a later layer's pass has gathered this layer's input, and the buffer still has it.
    pub is_gathered: bool,
    /// The layer that this pass may help. To hold a wgrad back for it takes only its description. To
    /// gather for it takes its buffer, and `saved` or `x`, whichever has its GEMM's input.
    pub earlier: Option<Call<'a>>,
    /// The column-parallel layer whose [`swiglu`](crate::Tensors::swiglu) is this layer's input. `dx` then
    /// gets the gradient of that layer's output. It takes the forward pass's `y`, and in FP8 the backward
    /// pass's `swiglu_word`, `scale` and `amax`.
    pub fc1: Option<Call<'a>>,
}

impl Queue<'_> {
    /// Writes the gradients, and returns whether the pass has helped the earlier layer. The caller must
    /// then keep the gather's buffer as it is: this layer's until its wgrad has run, or the earlier
    /// layer's until that layer's pass.
    ///
    /// # Safety
    /// See [`Queue`].
    pub unsafe fn backward(&self, call: &Call, neighbours: Neighbours) -> Result<bool> {
        let (linear, mut pass) = (call.linear, Pass::new(self, call)?);
        call.check_siblings()?;
        ensure!(
            !linear.has_all_tokens || linear.is_column(),
            "this layer's backward pass has no collective"
        );
        ensure!(
            call.tensors.dbias == 0
                || (linear.is_column()
                    && linear.is_trained
                    && !linear.fp8.is_some_and(|fp8| fp8.gradient.is_current())),
            "only a trained column-parallel layer without current scaling makes a bias gradient"
        );
        if let Some(later) = &neighbours.later {
            ensure!(
                !later.linear.is_column() && schedule::can_share(linear, later.linear),
                "the wgrad that was held back does not fit this layer"
            );
            pass.later = Some(Layer::new(later)?);
        }
        let sum = linear
            .is_column()
            .then(|| call.shaped(call.sum, linear.dtype));
        pass.sum = sum.transpose()?;
        ensure!(
            call.tensors.dbias == 0 || call.tensors.swiglu_word == 0,
            "a gradient that is handed over has no sums"
        );
        // SAFETY: the caller's promise is passed on, and the scratch block has room for the dgrad.
        let swiglu = |fc1| unsafe { call.swiglu_backward(fc1, pass.scratch.end) };
        pass.swiglu = neighbours.fc1.as_ref().map(swiglu).transpose()?;
        let mut moves = Moves {
            is_cast: call.cast_gradient(call.tensors.y).is_some(),
            takes_wgrad: neighbours.later.is_some(),
            is_gathered: neighbours.is_gathered,
            helps_earlier: false,
        };
        if let Some(earlier) = neighbours.earlier.as_ref().filter(|_| !moves.is_gathered) {
            let early = linear
                .is_column()
                .then(|| Layer::new(earlier))
                .transpose()?;
            let has_input = early.as_ref().is_none_or(|it| it.kept_input() != 0);
            // A replay of a graph could overwrite the buffer meanwhile, but none runs during a capture.
            let engine = early.as_ref().unwrap_or(&pass.own).gather.buffer.engine();
            let keeps_data =
                !engine.is_in_a_graph() || self.device.capture_of(self.stream)?.is_some();
            moves.helps_earlier = has_input
                && keeps_data
                && schedule::pays_to_help(linear, earlier.linear, engine.hardware());
            pass.earlier = early.filter(|_| moves.helps_earlier);
        }
        // SAFETY: the caller's promise is passed on.
        unsafe {
            if let Some(fc1) = &neighbours.fc1
                && fc1.cast_gradient(call.tensors.dx).is_none()
            {
                self.clear_amax(fc1.tensors.swiglu_word)?;
            }
            pass.fill_slots(moves)?;
            for step in schedule::steps(linear, moves) {
                pass.queue_step(&step)?;
            }
            pass.undo_prologue()?;
        }
        Ok(moves.helps_earlier)
    }

    /// Copies what a wgrad that is held back needs of the buffer to `gathered_copy`, and so frees the buffer.
    ///
    /// # Safety
    /// See [`Queue`].
    pub unsafe fn copy_gathered(&self, call: &Call) -> Result<()> {
        let layer = Layer::new(call)?;
        ensure!(
            call.tensors.gathered_copy != 0,
            "there is no room for the copy"
        );
        // SAFETY: the copy has the size of the buffer in this shape.
        unsafe { self.copy(layer.gathered(), layer.gather.view.matrix().rowwise.data) }
    }

    /// Runs a wgrad that was held back, and that no other pass has taken.
    ///
    /// # Safety
    /// See [`Queue`].
    pub unsafe fn wgrad(&self, call: &Call) -> Result<()> {
        let is_row = !call.linear.is_column();
        ensure!(
            is_row && call.linear.is_trained,
            "only a trained row-parallel layer holds a wgrad back"
        );
        // SAFETY: the caller's promise is passed on.
        unsafe {
            Pass::new(self, call)?.run(&schedule::wgrad(call.linear, Owner::Own), self.stream)
        }
    }
}
