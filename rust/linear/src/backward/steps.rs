//! Queues the steps of a backward pass's [`schedule`](crate::schedule).
//!
//! # Safety
//! Each function needs what [`Queue`] says.
#![allow(clippy::missing_safety_doc, reason = "the module states it once")]

use te_overlap::engine::{self, SideWork};
use te_overlap_device::{CopyColumns, Result, Stream};
use te_overlap_gemm::{Gemm, RawTensor};

use super::{Layer, Pass};
use crate::call::{Product, Shaped};
use crate::layout::Recast;
use crate::operand::Operand;
use crate::schedule::{Moves, Owner, Step, Work};
use crate::{Kernel, Prologue, Queue, Sibling};

impl Pass<'_> {
    /// Puts this rank's rows into each buffer that the pass gathers in, and first casts any input again.
    pub unsafe fn fill_slots(&self, moves: Moves) -> Result<()> {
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

    pub unsafe fn queue_step(&self, step: &Step) -> Result<()> {
        let (queue, linear, gather) = (self.queue, self.own.call.linear, &self.own.gather);
        let gemm = queue.gemm(linear, Product::Dgrad);
        let run_beside = |buffer: &Shaped, collective, work: &[Work], then_early| {
            let side_work = Beside {
                pass: self,
                work,
                then_early,
            };
            buffer.view.run_beside(collective, &side_work, queue.stream)
        };
        // SAFETY: the operands are parts of the call's memory.
        unsafe {
            match step {
                Step::Run(work) => self.run(work, queue.stream),
                Step::GatherIntoDgrad => queue.gather_and_multiply(
                    gather,
                    linear.fp8.map(|fp8| fp8.gradient),
                    self.dgrad(),
                    self.swiglu,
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

    pub unsafe fn run(&self, all: &[Work], stream: Stream) -> Result<()> {
        let (queue, sms) = (
            self.queue.on(stream),
            self.own.gather.buffer.engine().gemm_sms(),
        );
        let linear = self.own.call.linear;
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
                Work::Dgrad => {
                    multiply(&self.own, Product::Dgrad, self.dgrad())?;
                    (self.swiglu).map_or(Ok(()), |swiglu| queue.device.launch(&swiglu, stream))
                }
                Work::Transpose(owner) => {
                    queue.transpose(layer_of(owner).gathered(), self.scratch.transpose)
                }
                Work::Wgrad(Owner::Own) if linear.is_column() && linear.fp8.is_some() => {
                    self.wgrad_of_transposed_slots(&queue, sms)
                }
                Work::Wgrad(owner) => {
                    multiply(layer_of(owner), Product::Wgrad, self.wgrad(layer_of(owner)))
                }
                Work::SiblingDgrad(index) => {
                    let operands = self.sibling_dgrad(&self.own.call.siblings[index]);
                    multiply(&self.own, Product::Dgrad, operands)
                }
                Work::SiblingWgrad(index) => match &self.own.call.siblings[index] {
                    Sibling { dweight: 0, .. } => Ok(()),
                    sibling => multiply(&self.own, Product::Wgrad, self.sibling_wgrad(sibling)),
                },
            })
        }
    }

    /// te-overlap's kernel reads the slots as they are. For a library they are joined first.
    unsafe fn wgrad_of_transposed_slots(&self, queue: &Queue, sms: usize) -> Result<()> {
        let (linear, slots) = (self.own.call.linear, self.own.gathered().rowwise.data);
        let (gemm, joined) = (queue.gemm(linear, Product::Wgrad), self.wgrad(&self.own));
        let mut in_slots = joined;
        in_slots.a.columnwise.data = slots;
        let words = linear.tokens / size_of::<u32>();
        let join = CopyColumns {
            to: joined.a.columnwise.data,
            to_pitch: words,
            from: slots,
            block_columns: words / linear.ranks,
            first: 0,
            rows: linear.inputs,
            columns: words,
        };
        // SAFETY: the buffer and the scratch block's transpose both have the input of all tokens.
        unsafe {
            if gemm.run_whole(&queue.trust_all(in_slots), linear.ranks, sms, queue.stream)? {
                return Ok(());
            }
            queue.device.launch(&join, queue.stream)?;
            gemm.run(&queue.trust_all(joined), sms, queue.stream)
        }
    }

    /// Takes the dgrad to the input's gradient. The norm reads a sum where it has landed.
    pub unsafe fn undo_prologue(&self) -> Result<()> {
        let (call, tensors) = (self.own.call, self.own.call.tensors);
        let (dz, dx) = (self.dgrad_result(), call.like_x(tensors.dx));
        // SAFETY: all are the call's tensors, or this rank's slot.
        unsafe {
            match call.linear.prologue {
                None if dz == dx || self.swiglu.is_some() => Ok(()),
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
        earlier.gather.view.all_gather_after(transfers, stream)
    }
}
