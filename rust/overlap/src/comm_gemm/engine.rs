//! The project's own plans, over shared buffers or NCCL's sends and receives.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use te_overlap_device::{Address, DType, Device, Result, Stream, ensure};
use te_overlap_plan::Transport;
use te_overlap_userbuffers::{Backend, Bootstrap, Group, GrowingMemory, Settings, agree, refuse};

use super::call::{Call, Pattern, Place};
use super::grow_only::{STEP, check_may_grow};
use crate::capacity::{BufferShape, Buffers, Capacity};
use crate::core::{Core, ObjectKind, Options};
use crate::gemm::{Gemm, Operands, Shape};
use crate::process::bench_hooks;
use crate::request::{Label, SpreadSum};
use crate::tensor::{RawTensor, Tensor};

/// The contracted width of a GEMM on zeros.
const ZERO_WIDTH: usize = 16;

/// A call's private memory, as sizes or as addresses: the staging space, zeros that are never
/// written, and room for a sum on its way to being added to D.
type Private = [usize; 3];

/// Runs calls one after another, whatever their streams. Its callers surround each with the core's
/// [guard](Core::guard).
pub(super) struct Engine<B> {
    /// Its own buffer serves only the ranks' meetings. Dropping it waits for the device, so it goes
    /// before the memory.
    core: Core,
    growing: Mutex<(GrowingMemory<3>, B)>,
}

/// This rank's checked operands, and the private memory that their call needs.
struct Prepared<'a> {
    local: Operands<'a>,
    /// Enough for both inputs of a GEMM of width [`ZERO_WIDTH`]; 0 if the call has no such GEMM.
    zeros: Address,
    /// Room for a sum that is to be added to D.
    addend: Option<Range<Address>>,
}

impl<B: Bootstrap> Engine<B> {
    /// Makes it together with all other ranks. If one fails, all do.
    pub fn new(device: &Arc<dyn Device>, mut settings: Settings, mut bootstrap: B) -> Result<Self> {
        // A multicast object cannot grow.
        settings.multicast = false;
        let device = match bench_hooks() {
            Some(hooks) => hooks.surround(device.clone(), &mut settings)?,
            None => device.clone(),
        };
        let group = Group::new(device, settings, bootstrap.rank(), bootstrap.ranks());
        let group = group.map_err(|error| refuse(&mut bootstrap, error))?;
        let mut options = Options::new(group.ranks(), 1, DType::F32);
        options.bench_hooks = bench_hooks();
        let kind = ObjectKind {
            name: "comm_gemm context",
            sums_over_ranks: false,
            is_serial: true,
        };
        let core = Core::new(&group, &mut bootstrap, &options, kind)?;
        let memory = match GrowingMemory::new(core.window()) {
            reserved if core.window().has_real_peers() => agree(&mut bootstrap, reserved, &[])?,
            reserved => reserved?,
        };
        Ok(Self {
            core,
            growing: Mutex::new((memory, bootstrap)),
        })
    }

    pub fn backend(&self) -> Backend {
        match self.core.path().transport {
            Transport::Messages => Backend::Nccl,
            _ => Backend::Userbuffers,
        }
    }

    pub fn core(&self) -> &Core {
        &self.core
    }

    pub fn place(&self) -> Place {
        Place {
            rank: self.core.group().rank(),
            ranks: self.core.group().ranks(),
        }
    }

    /// Lets `change` at the bootstrap, once no call is using it.
    pub fn change_bootstrap(&self, change: impl FnOnce(&mut B)) {
        change(
            &mut self
                .growing
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .1,
        );
    }

    /// Queues a call, which is being `captured` into a graph or not.
    pub fn run(&self, gemm: &dyn Gemm, call: &Call, captured: bool, stream: Stream) -> Result<()> {
        call.check_sizes()?;
        self.core.check()?;
        let (place, window) = (self.place(), self.core.window());
        let local = check(call, place, &**window.group().device())?;
        if call.is_empty() {
            // A peer whose call is not empty must not pair it with this rank's next.
            window.skip(1, "it was empty");
            return Ok(());
        }
        let travels = what_travels(call, place);
        let capacity = capacity_for(&travels, place)?;
        let (shared, private) = (
            capacity.scales().end,
            private_bytes(call, &local, capacity, place),
        );
        let label = call.note.map_or(Label::Sizes(call.shape), Label::Text);

        let (memory, bootstrap) = &mut *self.growing.lock().unwrap_or_else(PoisonError::into_inner);
        if memory.find(shared, private).is_none() {
            check_may_grow(
                private.into_iter().fold(shared, usize::saturating_add),
                captured,
            )?;
            if !memory.has_shared(shared) {
                self.meet(
                    &format!("{} of {travels}{label}", call.pattern.operation()),
                    stream,
                )?;
            }
            memory.grow(window, bootstrap, shared, private)?;
        }
        let (addresses, [staging, zeros, addend]) =
            memory.find(shared, private).expect("it has grown");
        if let Some(hooks) = bench_hooks() {
            hooks.note_buffer(addresses[place.rank]..addresses[place.rank] + capacity.bytes);
        }
        let buffers = Buffers {
            addresses,
            capacity,
            staging: Some(staging),
        };
        let context = self.core.call_context_in(buffers, &travels);
        if call.pattern == Pattern::AllGather {
            let gather = context.spread_gather(&local, call.gathered)?;
            return self
                .core
                .run(&gather.labelled(label), Some(gemm), &[], stream);
        }

        let addend =
            (local.accumulate).then(|| addend..addend + local.d.extent(local.d.rowwise).len());
        let prepared = Prepared {
            local,
            zeros,
            addend,
        };
        let (product, activation) = (prepared.product(call, place), prepared.activation());
        let sum = context.spread_sum(SpreadSum {
            operation: call.pattern.operation(),
            product: &product,
            k_bytes: match call.note {
                Some(_) => 0,
                None => place.shares(call.shape.k).block() * local.b.dtype.size(),
            },
            output: local.d,
            addend: prepared.addend.clone(),
            activation: activation.as_ref(),
        })?;
        self.core.run(&sum.labelled(label), Some(gemm), &[], stream)
    }

    /// Waits until all ranks are about to allocate for the same `call`. The watchdog bounds this wait
    /// and names a peer that does not come, as nothing could for a wait in the caller's communicator.
    fn meet(&self, call: &str, stream: Stream) -> Result<()> {
        let meeting = self
            .core
            .call_context()
            .gather()
            .labelled(Label::Growth(call));
        self.core.run(&meeting, None, &[], stream)?;
        self.core.group().device().finish_stream(stream)?;
        self.core.check()
    }
}

/// It depends on nothing but what travels, so all ranks lay out their buffers alike.
fn capacity_for(travels: &BufferShape, place: Place) -> Result<Capacity> {
    let bytes = travels.bytes_to_hold(place.ranks);
    let rounded = bytes.checked_next_multiple_of(STEP).unwrap_or(bytes);
    let row_for_each_rank =
        BufferShape::new(place.ranks, rounded.div_ceil(place.ranks), DType::Byte);
    Capacity::new(row_for_each_rank, place.ranks)
}

fn private_bytes(call: &Call, local: &Operands, capacity: Capacity, place: Place) -> Private {
    if call.pattern == Pattern::AllGather {
        return [0; 3];
    }
    let (Shape { m, n, k }, element) = (call.shape, local.d.dtype.size());
    let multiplies_zeros = local.gelu.is_some() || place.shares(k).any_is_empty();
    [
        capacity.bytes,
        usize::from(multiplies_zeros) * m.max(n) * ZERO_WIDTH * element,
        usize::from(local.accumulate) * local.d.count() * element,
    ]
}

/// The shape that the buffer takes for `call`.
fn what_travels(call: &Call, place: Place) -> BufferShape {
    let (Shape { m, n, k }, Operands { b, d, .. }) = (call.shape, call.operands);
    if call.pattern != Pattern::AllGather {
        return BufferShape::new(n, m, d.dtype);
    }
    let layout = b.format().block_scales();
    BufferShape {
        scale_bytes: layout.map_or(0, |layout| layout.bytes(place.shares(n).block(), k)),
        ..BufferShape::new(n, k, b.dtype)
    }
}

/// Refuses, on all ranks alike, what the plans cannot do.
fn check<'a>(call: &Call<'a>, place: Place, device: &dyn Device) -> Result<Operands<'a>> {
    let local = call.local(place, device.info().id)?;
    if call.pattern == Pattern::AllGather {
        if let Some(layout) = local.b.format().block_scales().filter(|_| place.ranks > 1) {
            let multiple = local.b.format().cut_multiple();
            ensure!(
                call.shape.n.is_multiple_of(place.ranks * multiple),
                "{call}: B is in {layout}, so each of the {} ranks needs the same multiple of \
                 {multiple} rows",
                place.ranks
            );
        }
        // An empty part does not show whether the others are stored as their transposes.
        ensure!(
            !(local.b.dtype.is_fp8() && local.transb && place.shares(call.shape.n).any_is_empty()),
            "{call}: an FP8 B with transb needs a part on each of the {} ranks",
            place.ranks
        );
        ensure!(
            !(local.grad && local.bias.is_some() && place.shares(call.shape.m).any_is_empty()),
            "{call}: a bias gradient needs a part of A on each of the {} ranks",
            place.ranks
        );
        return Ok(local);
    }
    ensure!(
        !local.d.dtype.is_fp8(),
        "D is {}; only the cuBLASMp back end gives a sum over ranks in FP8",
        *local.d
    );
    ensure!(
        !(local.grad && local.bias.is_some()),
        "only the cuBLASMp back end gives a bias gradient with a sum over ranks"
    );
    Ok(local)
}

impl<'a> Prepared<'a> {
    /// This rank's part of a sum over ranks. A global product's bias is in rank 0's alone.
    fn product(&self, call: &Call, place: Place) -> Operands<'a> {
        let (local, global) = (self.local, call.shape);
        // It goes to the staging space, so it has no address of its own.
        let d = local
            .d
            .with(RawTensor::new(0, global.n, global.m, local.d.dtype));
        let bias = local
            .bias
            .filter(|_| place.rank == 0 || call.note.is_some());
        let product = match local.a.count() {
            0 => self.product_of_zeros(d),
            _ => Operands { d, ..local },
        };
        Operands {
            bias,
            gelu: None,
            accumulate: false,
            ..product
        }
    }

    /// GELU exists only as a GEMM's epilogue, so it gets a GEMM that adds nothing to D.
    fn activation(&self) -> Option<Operands<'a>> {
        let Operands { d, gelu, grad, .. } = self.local;
        (gelu.is_some() && d.count() > 0).then(|| Operands {
            gelu,
            grad,
            accumulate: true,
            ..self.product_of_zeros(d)
        })
    }

    fn product_of_zeros(&self, d: Tensor<'a>) -> Operands<'a> {
        let zeros = |rows| d.with(RawTensor::new(self.zeros, rows, ZERO_WIDTH, d.dtype));
        Operands::new(zeros(d.cols), zeros(d.rows), d)
    }
}
