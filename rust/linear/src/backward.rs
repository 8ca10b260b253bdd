//! The backward pass, which queues the steps of its [`schedule`].

use te_overlap::engine::{self, SideWork};
use te_overlap_device::{DType, Result, Stream, ensure};
use te_overlap_gemm::{Gemm, RawOperands, RawTensor};

use crate::call::{Product, Shaped, scaled, transposed};
use crate::layout::{BackwardScratch, Recast};
use crate::operand::Operand;
use crate::schedule::{self, Moves, Owner, Step, Work};
use crate::{Call, Kernel, Prologue, Queue, Sibling};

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
        let mut moves = Moves {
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

/// A layer with the buffer in which its backward pass gathers.
struct Layer<'a> {
    call: &'a Call<'a>,
    gather: Shaped<'a>,
}

impl<'a> Layer<'a> {
    fn new(call: &'a Call<'a>) -> Result<Self> {
        let linear = call.linear;
        let dtype = if linear.is_column() {
            linear.input_type()
        } else {
            linear.gradient_type()
        };
        Ok(Self {
            call,
            gather: call.shaped(call.gather, dtype)?,
        })
    }

    /// The rows of all ranks: a column-parallel layer's input, or a row-parallel layer's gradient.
    fn gathered(&self) -> RawTensor {
        if self.call.linear.has_all_tokens {
            return self.call.like_x(self.call.tensors.x);
        }
        let (mut all, saved) = (self.gather.view.matrix(), self.call.saved());
        if self.call.tensors.gathered_copy != 0 {
            all.rowwise.data = self.call.tensors.gathered_copy;
        }
        let scales = if self.call.linear.is_column() {
            saved.input_scales
        } else {
            saved.gradient_scales
        };
        scaled(all, scales.scale_inv)
    }

    /// Where this rank's part of the forward GEMM's input is, as the wgrad needs it. 0 if it is not there.
    fn kept_input(&self) -> usize {
        let (linear, tensors) = (self.call.linear, self.call.tensors);
        match self.call.saved().input {
            _ if linear.recasts_input() && linear.is_column() => tensors.recast,
            _ if linear.recasts_input() => Recast::at(linear, tensors.recast).transpose,
            0 => tensors.x,
            saved => saved,
        }
    }
}

/// One backward pass. Each of its `unsafe` methods needs what [`Queue`] says.
struct Pass<'a> {
    queue: &'a Queue<'a>,
    scratch: BackwardScratch,
    own: Layer<'a>,
    /// A column-parallel layer's buffer for its dgrad.
    sum: Option<Shaped<'a>>,
    later: Option<Layer<'a>>,
    /// The layer whose input is gathered early.
    earlier: Option<Layer<'a>>,
}

#[allow(clippy::missing_safety_doc, reason = "the struct states it once")]
impl<'a> Pass<'a> {
    fn new(queue: &'a Queue<'a>, call: &'a Call<'a>) -> Result<Self> {
        Ok(Self {
            queue,
            scratch: BackwardScratch::at(call.linear, queue.scratch),
            own: Layer::new(call)?,
            sum: None,
            later: None,
            earlier: None,
        })
    }

    fn sums_in_buffer(&self) -> bool {
        self.own.call.linear.gathers_input_again() || self.own.call.linear.siblings > 0
    }

    fn sum(&self) -> &Shaped<'a> {
        self.sum
            .as_ref()
            .expect("only a column-parallel layer sums")
    }

    /// How the output's gradient becomes the GEMMs' operand, at `to`.
    fn gradient_at(&self, to: RawTensor) -> Operand<'a> {
        let call = self.own.call;
        Operand::new(
            call.y(),
            call.linear.fp8.map(|fp8| fp8.gradient),
            to,
            call.saved().gradient_scales,
        )
    }

    /// The same for a column-parallel layer, whose gradient has all tokens already.
    fn column_gradient(&self) -> Operand<'a> {
        let (call, scratch, mut to) = (self.own.call, &self.scratch, self.own.call.y());
        if call.linear.fp8.is_some() {
            (to.rowwise.data, to.dtype) = (scratch.gradient, call.linear.gradient_type());
        }
        let partial_sums = scratch.transpose..scratch.transpose + scratch.transpose_bytes;
        let sums = (call.tensors.dbias != 0)
            .then(|| (call.vector(call.tensors.dbias, to.cols), partial_sums));
        Operand {
            transpose: scratch.gradient_transpose,
            sums,
            ..self.gradient_at(to)
        }
    }

    /// This rank's rows of the gradient of the forward GEMM's input.
    fn dgrad_result(&self) -> RawTensor {
        let (linear, tensors) = (self.own.call.linear, self.own.call.tensors);
        let data = match self.scratch.dgrad {
            _ if !linear.has_all_tokens && self.sums_in_buffer() => {
                return self.sum().view.own_slot();
            }
            _ if self.sums_in_buffer() => return self.dgrad_in_buffer(),
            0 => tensors.dx,
            private => private,
        };
        RawTensor::new(data, linear.rows()[0], linear.inputs, linear.dtype)
    }

    /// This rank's part of a column-parallel layer's dgrad, or after an all-reduce the whole.
    fn dgrad_in_buffer(&self) -> RawTensor {
        let (mut all, tokens) = (self.sum().view.matrix(), self.own.call.linear.tokens);
        all.rows = tokens;
        all
    }

    fn sibling_dgrad(&self, sibling: &Sibling) -> RawOperands {
        let [weight, gradient] = self.own.call.sibling_matrices(sibling);
        let mut operands = RawOperands::new(weight, gradient, self.dgrad_in_buffer());
        (operands.transa, operands.accumulate) = (false, true);
        operands
    }

    fn sibling_wgrad(&self, sibling: &Sibling) -> RawOperands {
        let [mut dweight, gradient] = self.own.call.sibling_matrices(sibling);
        dweight.rowwise.data = sibling.dweight;
        let mut operands = RawOperands::new(self.own.gathered(), gradient, dweight);
        (operands.transa, operands.transb, operands.grad) = (false, true, true);
        operands
    }

    fn dgrad(&self) -> RawOperands {
        let (gradient, product) = match &self.sum {
            Some(_) => (self.column_gradient().to, self.dgrad_in_buffer()),
            None => (self.own.gathered(), self.dgrad_result()),
        };
        let mut operands =
            RawOperands::new(self.own.call.weight(Product::Dgrad), gradient, product);
        operands.transa = false;
        operands
    }

    /// Hopper's FP8 GEMMs want the tokens along memory, so both operands are transposes there.
    fn wgrad(&self, layer: &Layer) -> RawOperands {
        let (call, linear, tensors) = (layer.call, layer.call.linear, layer.call.tensors);
        let operand = |matrix: RawTensor, transpose| match matrix.dtype.is_fp8() {
            true => transposed(matrix, transpose, matrix.rowwise.scale_inv),
            false => matrix,
        };
        let gathered = operand(layer.gathered(), self.scratch.transpose);
        let (input, gradient) = if linear.is_column() {
            (
                gathered,
                operand(self.column_gradient().to, self.scratch.gradient_transpose),
            )
        } else {
            let input = RawTensor::new(
                layer.kept_input(),
                linear.tokens,
                linear.inputs,
                linear.input_type(),
            );
            (
                operand(
                    scaled(input, call.saved().input_scales.scale_inv),
                    layer.kept_input(),
                ),
                gathered,
            )
        };
        let dtype = if tensors.dweight_is_fp32 != 0 {
            DType::F32
        } else {
            linear.dtype
        };
        let dweight = RawTensor::new(tensors.dweight, linear.outputs, linear.inputs, dtype);
        let mut operands = RawOperands::new(input, gradient, dweight);
        (operands.transa, operands.transb, operands.grad) = (false, true, true);
        operands.accumulate = tensors.accumulates != 0;
        if tensors.dbias != 0 && linear.fp8.is_none() {
            operands.bias = Some(RawTensor::new(tensors.dbias, 1, linear.outputs, dtype));
        }
        operands
    }

    /// Puts this rank's rows into each buffer that the pass gathers in, and first casts any input again.
    unsafe fn fill_slots(&self, moves: Moves) -> Result<()> {
        let (call, gather) = (self.own.call, &self.own.gather);
        // SAFETY: a slot is this rank's between calls, and has the size of a kept input.
        unsafe {
            if call.linear.recasts_input() {
                let (linear, recast) = (call.linear, Recast::at(call.linear, call.tensors.recast));
                let to = RawTensor::new(
                    recast.input,
                    linear.rows()[0],
                    linear.inputs,
                    linear.input_type(),
                );
                let transpose = recast.transpose;
                self.queue.remake(&Operand {
                    transpose,
                    ..self.queue.input(call, to)
                })?;
            }
            if !call.linear.is_column() {
                let gatherer = Some(gather.buffer.engine());
                return (self.queue).make(
                    call,
                    &Operand {
                        gatherer,
                        ..self.gradient_at(gather.view.own_slot())
                    },
                );
            }
            let own =
                (call.linear.gathers_input_again() && !moves.is_gathered).then_some(&self.own);
            let mut layers = own.into_iter().chain(&self.earlier);
            layers.try_for_each(|layer| {
                self.queue
                    .copy(layer.gather.view.own_slot(), layer.kept_input())
            })
        }
    }

    unsafe fn queue_step(&self, step: &Step) -> Result<()> {
        let (queue, linear, gather) = (self.queue, self.own.call.linear, &self.own.gather);
        let gemm = queue.gemm(linear, Product::Dgrad);
        let run_beside = |buffer: &Shaped, collective, work: &[Work], then_early| {
            let side_work = Beside {
                pass: self,
                work,
                then_early,
            };
            buffer
                .view
                .run_beside(collective, &side_work, queue.stream)?;
            buffer.buffer.count_call(queue.stream)
        };
        // SAFETY: the operands are parts of the call's memory.
        unsafe {
            match step {
                Step::Run(work) => self.run(work, queue.stream),
                Step::GatherIntoDgrad => queue.gather_and_multiply(
                    gather,
                    linear.fp8.map(|fp8| fp8.gradient),
                    self.dgrad(),
                    &gemm,
                ),
                Step::DgradIntoSum => queue.multiply_and_sum(
                    linear,
                    self.sum(),
                    self.dgrad(),
                    self.dgrad_result(),
                    &gemm,
                ),
                Step::Gather { beside, then_early } => {
                    run_beside(gather, engine::Work::AllGather(None), beside, *then_early)
                }
                Step::Sum(beside) => run_beside(
                    self.sum(),
                    engine::Work::ReduceScatter(None, None),
                    beside,
                    false,
                ),
            }
        }
    }

    unsafe fn run(&self, all: &[Work], stream: Stream) -> Result<()> {
        let (queue, sms) = (
            self.queue.on(stream),
            self.own.gather.buffer.engine().gemm_sms(),
        );
        let layer_of = |owner| match owner {
            Owner::Own => &self.own,
            Owner::Later => self
                .later
                .as_ref()
                .expect("it takes a wgrad only from a later layer"),
        };
        // SAFETY: the operands are parts of the layers' memory. A later layer's transpose has the size
        // of this layer's, whose wgrad has been queued already or has not been started.
        unsafe {
            let multiply = |layer: &Layer, product, operands| {
                (queue.gemm(layer.call.linear, product)).run(
                    &queue.trust_all(operands),
                    sms,
                    stream,
                )
            };
            all.iter().try_for_each(|&work| match work {
                Work::Cast => queue.make(self.own.call, &self.column_gradient()),
                Work::Dgrad => multiply(&self.own, Product::Dgrad, self.dgrad()),
                Work::Transpose(owner) => {
                    queue.transpose(layer_of(owner).gathered(), self.scratch.transpose)
                }
                Work::Wgrad(owner) => {
                    multiply(layer_of(owner), Product::Wgrad, self.wgrad(layer_of(owner)))
                }
                Work::SiblingDgrad(index) => {
                    let operands = self.sibling_dgrad(&self.own.call.siblings[index]);
                    let operands = queue.trust_all(operands);
                    // The fused kernel is not known to add to a dgrad, so this goes to the library.
                    operands.check(queue.device.info().id)?;
                    (queue.gemm(self.own.call.linear, Product::Dgrad))
                        .run_checked(&operands, sms, stream)
                }
                Work::SiblingWgrad(index) => match &self.own.call.siblings[index] {
                    Sibling { dweight: 0, .. } => Ok(()),
                    sibling => multiply(&self.own, Product::Wgrad, self.sibling_wgrad(sibling)),
                },
            })
        }
    }

    /// Takes the dgrad to the input's gradient. The norm reads a sum where it has landed.
    unsafe fn undo_prologue(&self) -> Result<()> {
        let (call, tensors) = (self.own.call, self.own.call.tensors);
        let (dz, dx) = (self.dgrad_result(), call.like_x(tensors.dx));
        // SAFETY: all are the call's tensors, or this rank's slot.
        unsafe {
            match call.linear.prologue {
                None if dz == dx => Ok(()),
                None => self.queue.copy(dx, dz.rowwise.data),
                Some(Prologue::Activation(activation)) => {
                    self.queue.launch(Kernel::ActivateBackward {
                        activation,
                        x: call.like_x(tensors.x),
                        dz,
                        dx,
                    })
                }
                Some(Prologue::Norm(norm)) => {
                    let [dgamma, dbeta] =
                        [tensors.dgamma, tensors.dbeta].map(|data| call.vector(data, dx.cols));
                    let tensors = call.norm_tensors();
                    self.queue.launch(Kernel::NormBackward {
                        norm,
                        tensors,
                        dz,
                        dx,
                        dgamma,
                        dbeta,
                    })
                }
            }
        }
    }
}

/// Work of a pass that runs beside a collective. Only [`Pass::queue_step`] makes one, under its caller's promise.
struct Beside<'a> {
    pass: &'a Pass<'a>,
    work: &'a [Work],
    then_early: bool,
}

impl SideWork for Beside<'_> {
    fn queue_first(&self, stream: Stream) -> Result<()> {
        // SAFETY: see the struct.
        unsafe {
            self.pass
                .run(self.work.get(..1).unwrap_or_default(), stream)
        }
    }

    fn queue_rest(&self, stream: Stream, transfers: &[Stream]) -> Result<()> {
        // SAFETY: see the struct.
        unsafe {
            self.pass
                .run(self.work.get(1..).unwrap_or_default(), stream)?
        };
        let Some(earlier) = self.pass.earlier.as_ref().filter(|_| self.then_early) else {
            return Ok(());
        };
        earlier.gather.view.all_gather_after(transfers, stream)?;
        earlier.gather.buffer.count_call(stream)
    }
}
