//! An engine whose memory grows to fit each call.

use std::sync::{Arc, Mutex};

use te_overlap_device::{DType, Device, Error, Result, Stream, ensure, lock};
use te_overlap_userbuffers::{Bootstrap, GrowingMemory, agree, refuse};

use super::{Engine, Label, Options, Reserved, Work};
use crate::capacity::{BufferShape, Buffers, Capacity};
use crate::group::Group;
use crate::process::bench_hooks;
use crate::settings::Settings;

/// Sizes are rounded up to this, so that calls of about one size grow the memory once.
pub(crate) const GROWTH_STEP: usize = 1 << 20;

pub(super) struct Growing {
    /// Its private areas are the staging space, the zeros and the addend.
    memory: GrowingMemory<3>,
    bootstrap: Box<dyn Bootstrap + Send>,
}

/// It depends on nothing but what travels, so all ranks lay out their buffers alike.
pub(super) fn capacity_for(travels: &BufferShape, ranks: usize) -> Result<Capacity> {
    let bytes = travels.bytes_to_hold(ranks);
    let rounded = bytes.checked_next_multiple_of(GROWTH_STEP).unwrap_or(bytes);
    let row_for_each_rank = BufferShape::new(ranks, rounded.div_ceil(ranks), DType::Byte);
    Capacity::new(row_for_each_rank, ranks)
}

impl Engine {
    /// An engine in a group of its own, made together with all other ranks. If one fails, all do.
    ///
    /// Its calls run one after another, whatever their streams. A call that needs more memory than any
    /// before it blocks until all ranks have made it, and uses `bootstrap` again.
    pub fn growing(
        device: &Arc<dyn Device>,
        mut settings: Settings,
        mut bootstrap: Box<dyn Bootstrap + Send>,
    ) -> Result<Self> {
        // A multicast object cannot grow.
        settings.multicast = false;
        let device = match bench_hooks() {
            Some(hooks) => hooks.surround(device.clone(), &mut settings)?,
            None => device.clone(),
        };
        let (rank, ranks) = (bootstrap.rank(), bootstrap.ranks());
        let group = Group::build(device, settings, (rank, ranks), false, bench_hooks());
        let group = group.map_err(|error| refuse(&mut *bootstrap, error))?;
        let (options, kind) = (Options::new(ranks, 1, DType::F32), "comm_gemm context");
        let mut engine = Self::fixed(&group, &mut *bootstrap, &options, kind, false)?;
        let memory = match GrowingMemory::new(&engine.window) {
            reserved if engine.window.has_real_peers() => agree(&mut *bootstrap, reserved, &[])?,
            reserved => reserved?,
        };
        engine.growing = Some(Mutex::new(Growing { memory, bootstrap }));
        Ok(engine)
    }

    /// Grows to hold `N` buffers of `shape`, each apart from the others. They share one staging space if
    /// there will be `sums`. The ranks must agree on `note`, here and in each call on the buffers.
    ///
    /// The engine orders only its calls. The caller must order its own use of the buffers with those of
    /// other streams.
    pub fn reserve<'a, const N: usize>(
        &'a self,
        shape: BufferShape,
        sums: bool,
        note: &'a str,
        stream: Stream,
    ) -> Result<[Reserved<'a>; N]> {
        self.guard(|| {
            let is_fixed = || Error::Invalid("the engine's buffer is fixed".into());
            let (growing, ranks) = (
                self.growing.as_ref().ok_or_else(is_fixed)?,
                self.group.ranks(),
            );
            self.window.check()?;
            let capture = self.group.device().capture_of(stream)?;
            let capacity = capacity_for(&shape, ranks)?;
            let stride = capacity.packed_scales().end.next_multiple_of(GROWTH_STEP);
            let together = match N {
                1 => capacity,
                _ => capacity_for(&BufferShape::new(N, stride, DType::Byte), 1)?,
            };
            let needs = (together, [usize::from(sums) * capacity.bytes, 0, 0]);
            let describe = || format!("a pass on {shape}{}", Label::Text(note));
            let all = self.grow_to_fit(&mut lock(growing), needs, describe, stream, capture)?;
            Ok(std::array::from_fn(|index| Reserved {
                engine: self,
                buffers: Buffers {
                    addresses: all.addresses.iter().map(|it| it + index * stride).collect(),
                    capacity,
                    ..all
                },
                note,
            }))
        })
    }

    /// `describe` puts the call in words, on which the ranks must agree before they allocate.
    pub(super) fn grow_to_fit(
        &self,
        Growing { memory, bootstrap }: &mut Growing,
        (capacity, private): (Capacity, [usize; 3]),
        describe: impl FnOnce() -> String,
        stream: Stream,
        capture: Option<u64>,
    ) -> Result<Buffers> {
        let (rank, shared) = (self.group.rank(), capacity.packed_scales().end);
        if memory.find(shared, private).is_none() {
            let bytes = private.into_iter().fold(shared, usize::saturating_add);
            check_may_grow(bytes, capture.is_some())?;
            if !memory.has_shared(shared) {
                self.meet(&describe(), stream)?;
            }
            memory.grow(&self.window, &mut **bootstrap, shared, private)?;
        }
        let (addresses, [staging, zeros, addend]) =
            memory.find(shared, private).expect("it has grown");
        if let Some(hooks) = self.group.bench_hooks {
            hooks.note_buffer(addresses[rank]..addresses[rank] + capacity.bytes);
        }
        Ok(Buffers {
            addresses,
            rank,
            capacity,
            staging,
            zeros,
            addend,
        })
    }

    /// Waits until all ranks are about to allocate for the same `call`. The watchdog bounds this wait
    /// and names a peer that does not come, which it could not do for a wait in the bootstrap.
    fn meet(&self, call: &str, stream: Stream) -> Result<()> {
        let request = Work::AllGather(None).labelled(Label::Growth(call));
        self.run(&request, None, stream)?;
        self.group.device().finish_stream(stream)?;
        self.window.check()
    }
}

/// Refuses to allocate `bytes` for a call that is being captured.
pub(crate) fn check_may_grow(bytes: usize, is_captured: bool) -> Result<()> {
    ensure!(
        !is_captured,
        "this call must allocate {bytes} bytes, which it cannot do while a CUDA graph is being \
         captured. Make the same call once before the capture"
    );
    Ok(())
}
