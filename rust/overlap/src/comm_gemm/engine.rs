//! The project's own plans, over shared buffers or NCCL's sends and receives.

use std::ops::Range;
use std::sync::Arc;

use te_overlap_device::{Address, DType, Device, Memory, Result, Stream, ensure};
use te_overlap_plan::{Operation, Transport};
use te_overlap_userbuffers::{Backend, Bootstrap, Group, Settings, refuse};

use super::call::{Call, Pattern, Place};
use super::grow_only::{GrowOnly, STEP};
use crate::capacity::BufferShape;
use crate::core::{Core, ObjectKind, Options};
use crate::gemm::{Gemm, Operands, Shape};
use crate::process::bench_hooks;
use crate::request::{CheckedCall, SpreadSum};
use crate::tensor::{RawTensor, Tensor};

/// The contracted width of a GEMM on zeros.
const ZERO_WIDTH: usize = 16;

pub(super) struct Engine {
    // Dropping a core waits for the device, so these go before the plain memory.
    gathers: GrowOnly<Core>,
    /// Apart from the others, as only sums need staging space.
    sums: GrowOnly<Core>,
    /// Never written.
    zeros: GrowOnly<Memory>,
    /// A sum on its way to being added to D.
    addend: GrowOnly<Memory>,
    group: Arc<Group>,
    transport: Transport,
    /// Calls that this rank has refused. Ranks must agree on it: one that has been refused alone is
    /// a call behind, and its next must not pass for the one that its peers are in.
    refusals: usize,
}

/// This rank's checked operands, and the private memory that their call needs.
struct Prepared<'a> {
    local: Operands<'a>,
    /// Enough for both inputs of a GEMM of width [`ZERO_WIDTH`]; 0 if the call has no such GEMM.
    zeros: Address,
    /// Room for a sum that is to be added to D.
    addend: Option<Range<Address>>,
}

impl Engine {
    /// Sets up a first small buffer, so that the ranks know at once how they reach each other.
    pub fn new(
        device: &Arc<dyn Device>,
        mut settings: Settings,
        bootstrap: &mut dyn Bootstrap,
    ) -> Result<Self> {
        let device = match bench_hooks() {
            Some(hooks) => hooks.surround(device.clone(), &mut settings)?,
            None => device.clone(),
        };
        let group = Group::new(device, settings, bootstrap.rank(), bootstrap.ranks());
        let group = group.map_err(|error| refuse(bootstrap, error))?;
        let mut gathers = GrowOnly::default();
        let first = |bytes| connect(&group, bootstrap, bytes, None);
        let transport = gathers.get(STEP, false, first)?.path().transport;
        Ok(Self {
            gathers,
            sums: GrowOnly::default(),
            zeros: GrowOnly::default(),
            addend: GrowOnly::default(),
            group,
            transport,
            refusals: 0,
        })
    }

    pub fn backend(&self) -> Backend {
        match self.transport {
            Transport::Messages => Backend::Nccl,
            _ => Backend::Userbuffers,
        }
    }

    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }

    pub fn count_refusal(&mut self) {
        self.refusals += 1;
    }

    /// Queues a call, which is being `captured` into a graph or not.
    pub fn run(
        &mut self,
        bootstrap: &mut dyn Bootstrap,
        gemm: &dyn Gemm,
        call: &Call,
        captured: bool,
        stream: Stream,
    ) -> Result<()> {
        let mut accepted = false;
        let outcome = self.accept(bootstrap, call, captured, stream, |core, checked| {
            accepted = true;
            core.run(checked, Some(gemm), &[], stream)
        });
        if !accepted {
            self.count_refusal();
        }
        outcome
    }

    /// Checks a call and makes room for it. If both succeed it goes to `queue`.
    fn accept(
        &mut self,
        bootstrap: &mut dyn Bootstrap,
        call: &Call,
        captured: bool,
        stream: Stream,
        queue: impl FnOnce(&Core, &CheckedCall) -> Result<()>,
    ) -> Result<()> {
        call.check_sizes()?;
        self.group.check()?;
        let mut prepared = self.prepare(call, captured);
        let (place, Shape { m, n, k }) = (place_in(&self.group), call.shape);
        let travels = what_travels(call, place);
        let bytes = travels.bytes_to_hold(place.ranks);
        if !self.cores(call.pattern).fits(bytes) && !captured {
            self.meet(stream)?;
            // The other ranks are about to wait for this one in set-up, so they get its error.
            prepared = prepared.map_err(|error| refuse(bootstrap, error));
        }
        let (prepared, group) = (prepared?, self.group.clone());
        let terms = [m, n, k, self.refusals];
        let larger = |bytes| connect(&group, bootstrap, bytes, Some(call));
        let core = &*self.cores(call.pattern).get(bytes, captured, larger)?;

        let (context, local) = (core.call_context_as(&travels), &prepared.local);
        let operation = match call.pattern {
            Pattern::AllGather => {
                let gather =
                    context.spread_gather(local, place.shares(m), call.gathered, &terms)?;
                return queue(core, &gather);
            }
            Pattern::ReduceScatter => Operation::GemmScatter,
            Pattern::AllReduce => Operation::GemmAllReduce,
        };
        let (product, activation) = (prepared.product(call.shape, place), prepared.activation());
        let sum = SpreadSum {
            operation,
            product: &product,
            depth: place.shares(k).block() * local.b.dtype.size(),
            output: local.d,
            addend: prepared.addend.clone(),
            activation: activation.as_ref(),
        };
        queue(core, &context.spread_sum(sum, &terms)?)
    }

    fn cores(&mut self, pattern: Pattern) -> &mut GrowOnly<Core> {
        match pattern {
            Pattern::AllGather => &mut self.gathers,
            Pattern::ReduceScatter | Pattern::AllReduce => &mut self.sums,
        }
    }

    /// Waits until all ranks are about to set up a buffer. The watchdog bounds this wait and names a
    /// peer that does not come, as nothing could for a wait in the caller's communicator.
    fn meet(&self, stream: Stream) -> Result<()> {
        let core = self.gathers.latest().expect("a context starts with one");
        let meeting = core.call_context().meeting(&[self.refusals]);
        core.run(&meeting, None, &[], stream)?;
        self.group.device().finish_stream(stream)?;
        core.check()
    }

    /// All that this rank can check and allocate by itself.
    fn prepare<'a>(&mut self, call: &Call<'a>, captured: bool) -> Result<Prepared<'a>> {
        let (device, place) = (&**self.group.device(), place_in(&self.group));
        let local = check(call, place, device)?;
        let reserve = |room: &mut GrowOnly<Memory>, bytes| -> Result<Range<Address>> {
            // Queued work may still use the memory that this replaces.
            let larger = |bytes| device.finish_all().and(device.allocate(bytes));
            let start = room.get(bytes, captured, larger)?.address();
            Ok(start..start + bytes)
        };
        let (Shape { m, n, k }, element) = (call.shape, local.d.dtype.size());
        let sums = call.pattern != Pattern::AllGather;
        let zeros = match sums && (local.gelu.is_some() || place.shares(k).any_is_empty()) {
            true => reserve(&mut self.zeros, m.max(n) * ZERO_WIDTH * element)?.start,
            false => 0,
        };
        let addend = (sums && local.accumulate)
            .then(|| reserve(&mut self.addend, local.d.count() * element))
            .transpose()?;
        Ok(Prepared {
            local,
            zeros,
            addend,
        })
    }
}

fn place_in(group: &Group) -> Place {
    Place {
        rank: group.rank(),
        ranks: group.ranks(),
    }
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

/// A buffer of at least `bytes` on every rank, for `call`.
fn connect(
    group: &Arc<Group>,
    bootstrap: &mut dyn Bootstrap,
    bytes: usize,
    call: Option<&Call>,
) -> Result<Core> {
    let mut options = Options::new(group.ranks(), bytes.div_ceil(group.ranks()), DType::Byte);
    options.bench_hooks = bench_hooks();
    let kind = ObjectKind {
        name: &call.map_or("comm_gemm context".into(), Call::to_string),
        sums_over_ranks: call.is_some_and(|call| call.pattern != Pattern::AllGather),
    };
    Core::new(group, bootstrap, &options, kind)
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
    /// This rank's part of a sum over ranks. The bias is in rank 0's alone.
    fn product(&self, global: Shape, place: Place) -> Operands<'a> {
        let local = self.local;
        // It goes to the staging space, so it has no address of its own.
        let d = local
            .d
            .with(RawTensor::new(0, global.n, global.m, local.d.dtype));
        if local.a.count() == 0 {
            return self.product_of_zeros(d);
        }
        Operands {
            d,
            bias: local.bias.filter(|_| place.rank == 0),
            gelu: None,
            accumulate: false,
            ..local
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
