//! Plays the streams and the peers of one rank's fused GEMM.

use std::sync::Arc;
use std::time::Duration;

use te_overlap_device::{Address, Device, Mapping, Memory, PitchedTransfer, Reach, Result, Stream};
use te_overlap_fused::{FusedCall, FusedLaunch, Pass, ProgressWords};
use te_overlap_plan::{Action, Plan, Problem, Region, RowCopy, Space, Step};

use crate::buffer::Buffer;

/// When the peers' data comes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Peers {
    /// While the kernel waits. The first launch alone must then be right.
    Prompt,
    /// After the first launch has given up and ended.
    Late,
    /// The first input chunks before the launch, and the others as `Late`.
    PartlyLate,
    /// While the kernel waits with a patience of so many microseconds, which may or may not suffice.
    Racing(u64),
    /// Once the kernel's start event has come, as in a graph. The kernel may have given up by then if
    /// it `lacks_sms`.
    BehindStart { lacks_sms: bool },
}

impl Peers {
    pub fn are_late(self) -> bool {
        matches!(self, Self::Late | Self::PartlyLate)
    }
}

pub type Work<'a> = &'a dyn Fn() -> Result<()>;

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub clusters: usize,
    pub peers: Peers,
    /// Runs the first launch and its streams, such as beside other work.
    pub around: &'a dyn Fn(Work) -> Result<()>,
}

impl Call<'_> {
    pub fn alone(clusters: usize, peers: Peers) -> Self {
        let around = &|work: Work| work();
        Self {
            clusters,
            peers,
            around,
        }
    }
}

pub struct Streams<'a> {
    device: &'a dyn Device,
    plan: &'a Plan,
    pub progress: Buffer,
    incoming: Address,
    /// Has the rows that were sent.
    pub outgoing: Address,
    /// The peers' side is host memory, which a GPU's copy engines reach with no SM.
    _outside: (Arc<Mapping>, Memory),
}

impl<'a> Streams<'a> {
    /// `theirs` is the tensor that travels, as the peers have it, and then any scales of its rows.
    pub fn new(device: &'a Arc<dyn Device>, plan: &'a Plan, theirs: &[u8]) -> Result<Self> {
        let outside = device.allocate_host(2 * theirs.len())?;
        let (incoming, bytes) = (outside.1.address(), theirs.len());
        // SAFETY: both have that size, and outlive the wait.
        unsafe { device.copy(incoming, theirs.as_ptr() as Address, bytes, Stream::NULL)? };
        device.finish_all()?;
        Ok(Self {
            device: &**device,
            plan,
            progress: Buffer::new(device, &[0; ProgressWords::BYTES]),
            incoming,
            outgoing: incoming + bytes,
            _outside: outside,
        })
    }

    /// With no sum. Two calls in a row that give up count as starved.
    pub fn launch(&self, fused: FusedCall, call: &Call) -> FusedLaunch {
        let mut gemm = self.plan.schedule.fused_gemm().unwrap().clone();
        Arc::make_mut(&mut gemm).clusters = call.clusters;
        FusedLaunch {
            call: fused,
            gemm,
            progress: ProgressWords(self.progress.address()),
            patience: Duration::from_micros(match call.peers {
                Peers::Late | Peers::PartlyLate => 1000,
                Peers::Racing(patience_us) => patience_us,
                Peers::Prompt | Peers::BehindStart { .. } => 20_000_000,
            }),
            starved: 0,
            max_give_ups: 2,
            parts: 0,
            total: 0,
        }
    }

    /// Runs the first launch and the streams to their end.
    ///
    /// # Safety
    /// The launch's ranges must have the problem's sizes.
    pub unsafe fn run_first(&self, launch: &FusedLaunch, call: &Call) -> Result<()> {
        let (device, plan, peers) = (self.device, self.plan, call.peers);
        let early_flags = match peers {
            Peers::PartlyLate => launch.gemm.input_chunks.len() / 2,
            _ => 0,
        };
        let flags = (1..)
            .zip(&plan.steps)
            .filter(|(_, step)| matches!(step.action, Action::SetReadyFlag { .. }));
        let early_steps = flags.take(early_flags).last().map_or(0, |(end, _)| end);
        let (early, rest) = plan.steps.split_at(early_steps);
        let (main, side) = (device.create_stream(0)?, device.create_stream(0)?);
        let (main, side) = (main.stream(), side.stream());
        // SAFETY: the caller's promise is passed on.
        (call.around)(&|| unsafe {
            let play = |steps| {
                let outside = [self.incoming, self.outgoing];
                play_streams(device, &plan.problem, steps, launch, outside, side)?;
                device.finish_stream(side)
            };
            play(early)?;
            let start = device.create_event()?;
            let start = matches!(peers, Peers::BehindStart { .. }).then_some(&start);
            launch.queue(Pass::First(start), device, main)?;
            if let Some(start) = start {
                device.wait(side, start, Reach::Local)?;
            }
            if peers.are_late() {
                device.finish_stream(main)?;
            }
            play(rest)?;
            device.finish_stream(main)
        })
    }
}

/// Queues the copies, waits and ready flags of `steps` on one stream. Peers' rows come from `incoming`,
/// and go to `outgoing`, which are laid out like the tensor that travels.
///
/// # Safety
/// The launch's ranges, and those two, must have the problem's sizes.
unsafe fn play_streams(
    device: &dyn Device,
    problem: &Problem,
    steps: &[Step],
    launch: &FusedLaunch,
    [incoming, outgoing]: [Address; 2],
    stream: Stream,
) -> Result<()> {
    let transfer = |to: Address, from: Address, region: &Region| {
        let pitch = match region.space.holds_scales() {
            true => problem.scale_row_bytes(),
            false => problem.row_bytes,
        };
        let columns = region.columns.clone().unwrap_or(0..pitch);
        let offset = region.rows.start * pitch + columns.start;
        PitchedTransfer {
            to: to + offset,
            to_pitch: pitch,
            from: from + offset,
            from_pitch: pitch,
            width: columns.len(),
            rows: region.rows.len(),
        }
    };
    let moved = |from: &Region| match from.space {
        Space::Staging => transfer(outgoing, launch.call.epilogue.result.address, from),
        Space::Scales => {
            let scales = launch.call.epilogue.operands[0].unwrap().address;
            transfer(scales, incoming + problem.rows * problem.row_bytes, from)
        }
        _ => transfer(launch.call.x.address, incoming, from),
    };
    for step in steps {
        // SAFETY: the caller's.
        unsafe {
            match &step.action {
                Action::Copy { copies } => {
                    let transfers = copies.iter().map(|RowCopy { from, .. }| moved(from));
                    device.copy_pitched(&Vec::from_iter(transfers), stream)?;
                }
                Action::AwaitTiles { tile_group, .. } => {
                    device.signal(&[launch.progress.await_tiles(*tile_group)], stream)?;
                }
                Action::SetReadyFlag { input_chunk } => {
                    let senders = (0..problem.ranks).filter(|&rank| rank != problem.rank);
                    let slots = senders.filter(|_| launch.gemm.sums).map(|rank| {
                        let slot = Region::new(rank, Space::Buffer, problem.slots().of(rank));
                        transfer(launch.parts, incoming, &slot)
                    });
                    device.copy_pitched(&Vec::from_iter(slots), stream)?;
                    device.signal(&[launch.progress.set_ready_flag(*input_chunk)], stream)?;
                }
                _ => {}
            }
        }
    }
    Ok(())
}
