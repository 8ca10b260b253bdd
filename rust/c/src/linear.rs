//! Runs the passes of `overlap_linears` in `te_overlap_linear`, on an engine that grows.

use te_overlap::engine::{Engine, Reserved, View};
use te_overlap::process::{CurrentDevice, Layer};
use te_overlap::{BufferShape, Error, Result, Settings, Stream};
use te_overlap_device::{Memory, Turns, ensure};
use te_overlap_gemm::{CUBLASLT_FILES, WORKSPACE_BYTES};
use te_overlap_linear::{Buffer, Call, Gemms, Linear, Neighbours, NoKernels, Parallelism};
use te_overlap_linear::{Queue, Sibling, Tensors};
use te_overlap_plan::TailBasis;

use crate::group::Context;
use crate::matrix::dtype_numbered;

/// One pass. `_passes.py` gives these words in this order, and then those of a [`Sibling`] for each weight.
/// If the first weight's address is 0, the pass runs its [collectives](Queue::collectives) alone.
#[repr(C)]
pub struct Pass {
    is_backward: usize,
    is_column: usize,
    /// See [`Linear`] for these three.
    has_all_tokens: usize,
    tokens: usize,
    inputs: usize,
    /// As in `matmul.h`.
    dtype: usize,
    /// A rank's share of the width that the first weight has on all ranks together, rounded up. All
    /// ranks give the same.
    full_share: usize,
    /// See [`Tensors`] for these two. A backward pass has an `x` only if a weight is trained.
    x: usize,
    dx: usize,
    /// In a backward pass, gets all ranks' rows of what it has gathered, unless it is 0.
    gathered_copy: usize,
    /// What the report counts the pass for.
    layer: Option<&'static Layer>,
    /// How many weights follow.
    pub weights: usize,
}

/// What a group's passes share.
pub struct Passes {
    /// They share the engine's memory and the workspace, so each follows the one before on any stream.
    turns: Turns,
    gemms: Gemms,
    /// All the scratch memory of a layer with no prologue or FP8.
    workspace: Memory,
}

impl Passes {
    pub fn new(current: &CurrentDevice, settings: &Settings) -> Result<Self> {
        // PyTorch keeps its cuBLASLt out of the process's global symbols.
        let gemms = Gemms::of(&current.device, current.whole_gemm, settings.gemm, || {
            current.cublaslt(&CUBLASLT_FILES)
        })?;
        Ok(Self {
            turns: Turns::new(current.device.clone())?,
            gemms,
            workspace: current.device.allocate_unzeroed(WORKSPACE_BYTES)?,
        })
    }
}

struct GrownBuffer<'a> {
    memory: Reserved<'a>,
    tail_basis: TailBasis,
}

impl Buffer for GrownBuffer<'_> {
    fn engine(&self) -> &Engine {
        self.memory.engine()
    }

    fn view(&self, shape: BufferShape) -> Result<View<'_>> {
        self.memory.view(shape)
    }

    fn tail_basis(&self) -> TailBasis {
        self.tail_basis
    }
}

impl Pass {
    /// The checked layer whose own weight is `own`.
    fn linear(&self, ranks: usize, own: &Sibling) -> Result<Linear> {
        let dtype = self.dtype.try_into().ok().and_then(dtype_numbered);
        let linear = Linear {
            parallelism: match self.is_column {
                0 => Parallelism::Row,
                _ => Parallelism::Column,
            },
            ranks,
            tokens: self.tokens,
            inputs: self.inputs,
            outputs: own.outputs,
            dtype: dtype.ok_or_else(|| Error::Invalid("the type is unknown".into()))?,
            prologue: None,
            fp8: None,
            is_trained: self.is_backward != 0 && self.x != 0,
            has_all_tokens: self.has_all_tokens != 0,
            siblings: self.weights - 1,
        };
        linear.check().map(|()| linear)
    }
}

/// Grows the engine for `pass` if need be, and queues it.
///
/// # Safety
/// See [`Queue`].
pub unsafe fn run(
    group: &Context,
    pass: &Pass,
    weights: &[Sibling],
    note: &str,
    stream: Stream,
) -> Result<()> {
    let (passes, engine) = (group.passes()?, &group.engine);
    let (device, is_backward) = (&**engine.group().device(), pass.is_backward != 0);
    ensure!(!weights.is_empty(), "the pass has no weight");
    let (own, siblings) = (&weights[0], &weights[1..]);
    let linear = pass.linear(engine.group().ranks(), own)?;
    // Autograd's thread may have no CUDA context yet, and any call on the device gives it the right one.
    let capture = device.capture_of(stream)?;

    let shape = linear.buffer_shape(linear.dtype);
    let sums = is_backward == (linear.parallelism == Parallelism::Column);
    let grown = |memory| GrownBuffer {
        memory,
        tail_basis: TailBasis::KBytes(pass.full_share * linear.dtype.size()),
    };
    let (gather, second) = if is_backward && linear.gathers_input_again() {
        let [gather, sum] = engine.reserve(shape, sums, note, stream)?.map(grown);
        (gather, Some(sum))
    } else {
        let [only] = engine.reserve(shape, sums, note, stream)?.map(grown);
        (only, None)
    };

    let tensors = Tensors {
        x: pass.x,
        dx: pass.dx,
        weight: own.weight,
        bias: own.bias,
        y: own.y,
        dweight: own.dweight,
        ..Tensors::default()
    };
    let call = Call {
        linear: &linear,
        tensors: &tensors,
        siblings,
        gather: Some(&gather),
        sum: Some(second.as_ref().unwrap_or(&gather)),
    };
    let queue = Queue {
        device,
        kernels: &NoKernels,
        gemms: &passes.gemms,
        scratch: passes.workspace.address(),
        stream,
    };
    // SAFETY: the caller vouches for the tensors, and the turn gives this stream the workspace.
    let queue_all = || unsafe {
        if own.weight == 0 {
            queue.collectives(&call, is_backward)?;
        } else if is_backward {
            queue.backward(&call, Neighbours::default())?;
        } else {
            queue.forward(&call)?;
        }
        if pass.gathered_copy == 0 {
            return Ok(());
        }
        let tensors = &Tensors {
            gathered_copy: pass.gathered_copy,
            ..tensors
        };
        queue.copy_gathered(&Call { tensors, ..call })
    };
    let turn = passes.turns.take(stream, capture)?;
    engine.account().set_layer(pass.layer);
    engine.account().set_runs_alone(own.weight == 0);
    queue_all().and(turn.end(stream))
}
