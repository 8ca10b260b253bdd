//! One rank's fused GEMM. The test plays the streams and the peers, and multiplies by itself.

use std::sync::Arc;
use std::time::Duration;

use te_overlap_device::{Address, DType, Device, FusedLaunch, FusedPass, FusedVariant};
use te_overlap_device::{PitchedTransfer, ProgressWords, Reach, Result, Stream, WithStartEvent};
use te_overlap_plan::{Action, Fusable, FusedForm, Hardware, Operation, Plan};
use te_overlap_plan::{Problem, Region, RowCopy, Schedule, Space};

use super::Buffer;

/// Bytes behind each result, which must stay as they are.
const GUARD: usize = 4096;
const SCALES: [f32; 2] = [0.5, 4.0];

/// When the peers' data comes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Peers {
    /// While the kernel waits. The first launch alone must then be right.
    Prompt,
    /// After the first launch has given up and ended.
    Late,
    /// Once the kernel's start event has come, as in a graph. The kernel may have given up by then if
    /// it `lacks_sms`.
    #[allow(dead_code, reason = "only a GPU has SMs to lack")]
    BehindStart { lacks_sms: bool },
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

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub variant: FusedVariant,
    pub operation: Operation,
    pub rank: usize,
    pub ranks: usize,
    pub slot_rows: usize,
    pub m: usize,
    pub k: usize,
    /// Whether a reduce-scatter's kernel sums.
    pub sums: bool,
}

/// A variant of each form, width, type and epilogue.
pub fn variants() -> Vec<FusedVariant> {
    use DType::{Bf16, E4M3, E5M2, F16};
    use FusedForm::{KMajor, MnMajor, SplitAccumulation};
    let mut variants = Vec::new();
    for (form, types) in [
        (
            KMajor,
            &[[Bf16; 3], [F16; 3], [E4M3, E4M3, Bf16], [E5M2, E4M3, F16]][..],
        ),
        (MnMajor, &[[Bf16; 3], [F16; 3]]),
        (SplitAccumulation, &[[E5M2, E4M3, Bf16], [E4M3, E5M2, F16]]),
    ] {
        for (&width, &[x_type, w_type, d_type]) in form.widths().iter().zip(types.iter().cycle()) {
            let has_bias = variants.len() % 3 == 1;
            variants.push(FusedVariant {
                form,
                width,
                x_type,
                w_type,
                d_type,
                has_bias,
            });
        }
    }
    variants
}

/// The three ways to use a variant, on each of some shapes. Most are ragged in every dimension, and
/// `scale` times as large as the least that have all kinds of tile.
pub fn cases(variant: FusedVariant, scale: usize) -> Vec<Case> {
    let shapes = [
        (2, 1, 8, 16),
        (3, 130 * scale, variant.width * scale + 40, 144),
        (8, 40 * scale, 2 * variant.width * scale, 1168),
    ];
    let uses = [
        (Operation::GatherGemm, false),
        (Operation::GemmScatter, false),
        (Operation::GemmScatter, true),
    ];
    let mut cases = Vec::new();
    for (ranks, slot_rows, m, k) in shapes {
        for (operation, sums) in uses {
            let rank = cases.len() % ranks;
            cases.push(Case {
                variant,
                operation,
                rank,
                ranks,
                slot_rows,
                m,
                k,
                sums,
            });
        }
    }
    cases
}

/// Integers from -2 to 2, which every type has, and whose sums FP8's accumulators keep exact.
fn numbers(seed: u32, count: usize) -> Vec<f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9) | 1;
    let next = || {
        state ^= state << 13;
        state ^= state >> 17;
        state ^= state << 5;
        f32::from((state % 5) as u8) - 2.0
    };
    std::iter::repeat_with(next).take(count).collect()
}

fn encode(dtype: DType, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; values.len() * dtype.size()];
    dtype.encode(values, &mut bytes);
    bytes
}

fn decode(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / dtype.size()];
    dtype.decode(bytes, &mut values);
    values
}

impl Case {
    /// Of the plans with the case's width and way, one with the most steps.
    fn plan(&self) -> Plan {
        let Self {
            variant,
            operation,
            rank,
            ranks,
            slot_rows,
            m,
            k,
            ..
        } = *self;
        let (form, size) = (variant.form, variant.x_type.size());
        let problem = Problem {
            fusable: Some(Fusable { form, forced: true }),
            operand_bytes: size,
            row_bytes: if operation.gathers() { k * size } else { 2 * m },
            ..Problem::bf16(operation, rank, ranks, ranks * slot_rows, m, k)
        };
        let schedule = Schedule::finest_fused(&problem, variant.width, self.sums);
        Plan::new(&problem, schedule, &Hardware::H100)
    }

    fn product(&self, x: &[f32], w: &[f32], bias: &[f32]) -> Vec<f32> {
        let (m, k, variant) = (self.m, self.k, self.variant);
        let rows = x.len() / k;
        let mut d = match variant.has_bias {
            true => bias.repeat(rows),
            false => vec![0.0; rows * m],
        };
        let scale = if variant.x_type.is_fp8() {
            SCALES[0] * SCALES[1]
        } else {
            1.0
        };
        let [m_apart, k_apart] = [m, k].map(usize::cast_signed);
        let (down, along) = if variant.form == FusedForm::MnMajor {
            (m_apart, 1)
        } else {
            (1, k_apart)
        };
        // SAFETY: the three have these sizes and strides.
        unsafe {
            let (x, w, d) = (x.as_ptr(), w.as_ptr(), d.as_mut_ptr());
            matrixmultiply::sgemm(
                rows, k, m, scale, x, k_apart, 1, w, down, along, 1.0, d, m_apart, 1,
            );
        }
        decode(variant.d_type, &encode(variant.d_type, &d))
    }

    /// Makes one call after another, and checks every byte that they may write.
    pub fn check(&self, device: &Arc<dyn Device>, calls: &[Call]) -> Result<()> {
        let (plan, variant) = (self.plan(), self.variant);
        let (problem, d_type) = (plan.problem, variant.d_type);
        let (rows, slot_size) = (problem.rows, self.slot_rows * self.m);
        let (x, w) = (numbers(1, rows * self.k), numbers(2, self.m * self.k));
        let (bias, parts) = (numbers(3, self.m), numbers(4, rows * self.m));
        let mut wanted_d = self.product(&x, &w, &bias);
        let mut wanted_total = vec![0.0; slot_size];
        for rank in 0..self.ranks {
            let part = if rank == self.rank { &wanted_d } else { &parts };
            let values = &part[rank * slot_size..][..slot_size];
            (wanted_total.iter_mut().zip(values)).for_each(|(total, value)| *total += value);
        }
        let wanted_total = decode(d_type, &encode(d_type, &wanted_total));
        let own = self.rank * slot_size..(self.rank + 1) * slot_size;
        if self.sums {
            wanted_d[own.clone()].fill(f32::NAN);
        }

        let upload = |dtype, values: &[f32]| Buffer::new(device, &encode(dtype, values));
        let (w, bias) = (upload(variant.w_type, &w), upload(d_type, &bias));
        let (scales, progress) = (
            Buffer::of_f32(device, &SCALES),
            device.allocate(ProgressWords::BYTES)?,
        );
        let x = encode(variant.x_type, &x);
        let gathers = self.operation.gathers();
        // The peers' side is host memory, which a GPU's copy engines reach with no SM.
        let theirs = if gathers {
            x.clone()
        } else {
            encode(d_type, &parts)
        };
        let (_keep, outside) = device.allocate_host(2 * theirs.len())?;
        let (incoming, outgoing) = (outside.address(), outside.address() + theirs.len());
        // SAFETY: both have that size, and outlive the wait.
        unsafe {
            device.copy(
                incoming,
                theirs.as_ptr() as Address,
                theirs.len(),
                Stream::NULL,
            )?
        };
        device.finish_all()?;
        variant.compile(&**device)?;

        for &Call {
            clusters,
            peers,
            around,
        } in calls
        {
            let nans = |bytes: usize| Buffer::new(device, &vec![0xff; bytes + GUARD]);
            let (d, total, parts) = (
                nans(2 * rows * self.m),
                nans(2 * slot_size),
                nans(2 * rows * self.m),
            );
            let starved = Buffer::new(device, &[0; 4]);
            let mut at_first = x.clone();
            let slots = at_first.chunks_mut(x.len() / self.ranks).enumerate();
            let missing = slots.filter(|(rank, _)| gathers && *rank != self.rank);
            missing.for_each(|(_, slot)| slot.fill(0xff));
            let x = Buffer::new(device, &at_first);
            let mut gemm = plan.schedule.fused_gemm().unwrap().clone();
            Arc::make_mut(&mut gemm).clusters = clusters;
            let is_captured = matches!(peers, Peers::BehindStart { .. });
            let launch = FusedLaunch {
                problem: Problem {
                    is_captured,
                    ..problem
                },
                gemm,
                variant,
                pass: FusedPass::First,
                patience: Duration::from_millis(if peers == Peers::Late { 1 } else { 20_000 }),
                starved: starved.address(),
                most_give_ups: 1,
                progress: ProgressWords(progress.address()),
                x: x.address(),
                w: w.address(),
                d: d.address(),
                bias: bias.address(),
                scales: [scales.address(), scales.address() + size_of::<f32>()],
                parts: parts.address(),
                total: total.address(),
            };
            let (main, side) = (device.create_stream(0)?, device.create_stream(0)?);
            let check = |what: &str, buffer: &Buffer, wanted: &[f32]| {
                let found = decode(d_type, &buffer.read());
                let wanted = wanted.iter().chain([&f32::NAN; GUARD / 2]);
                let same = |(a, b): (&f32, &f32)| a == b || (a.is_nan() && b.is_nan());
                let wrong = found.iter().zip(wanted).position(|pair| !same(pair));
                let place = wrong.map(|index| (index / self.m, index % self.m, found[index]));
                assert_eq!(
                    place, None,
                    "{what} of {self:?}, {peers:?}, {clusters} clusters"
                );
            };
            let check_results = || match self.sums {
                true => check("the sum", &total, &wanted_total),
                false => check("D", &d, &wanted_d),
            };
            // SAFETY: every range has the problem's size, and the buffers wait for the device.
            around(&|| unsafe {
                if is_captured {
                    let start = device.create_event()?;
                    device.launch(&WithStartEvent(&launch, &start), main.stream())?;
                    device.wait(side.stream(), &start, Reach::Local)?;
                } else {
                    device.launch(&launch, main.stream())?;
                }
                if peers == Peers::Late {
                    device.finish_stream(main.stream())?;
                }
                play_streams(
                    &**device,
                    &plan,
                    &launch,
                    [incoming, outgoing],
                    side.stream(),
                )?;
                device.finish_stream(side.stream())?;
                device.finish_stream(main.stream())
            })?;
            // SAFETY: the same.
            unsafe {
                if peers == Peers::Prompt {
                    check_results();
                }
                device.launch(
                    &FusedLaunch {
                        pass: FusedPass::Retry,
                        ..launch
                    },
                    main.stream(),
                )?;
                check_results();
                check("D", &d, &wanted_d);
                let gave_up = peers == Peers::Late && (gathers || self.sums);
                if peers != (Peers::BehindStart { lacks_sms: true }) {
                    assert_eq!(starved.read(), u32::from(gave_up).to_ne_bytes(), "{self:?}");
                }
                if !gathers {
                    // What was sent is what had been stored when its wait ended.
                    device.copy(d.address(), outgoing, theirs.len(), Stream::NULL)?;
                    device.copy(
                        d.address() + 2 * own.start,
                        parts.address() + 2 * own.start,
                        2 * own.len(),
                        Stream::NULL,
                    )?;
                    let mut sent = wanted_d.clone();
                    sent[own.clone()].fill(f32::NAN);
                    check("what was sent", &d, &sent);
                }
            }
        }
        Ok(())
    }
}

/// Queues the plan's copies, waits and ready flags on one stream. Peers' rows come from `incoming`,
/// and go to `outgoing`, which are laid out like the tensor that travels.
///
/// # Safety
/// The launch's ranges, and those two, must have the problem's sizes.
unsafe fn play_streams(
    device: &dyn Device,
    plan: &Plan,
    launch: &FusedLaunch,
    [incoming, outgoing]: [Address; 2],
    stream: Stream,
) -> Result<()> {
    let (problem, pitch) = (&plan.problem, plan.problem.row_bytes);
    let transfer = |to: Address, from: Address, region: &Region| {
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
        Space::Staging => transfer(outgoing, launch.d, from),
        _ => transfer(launch.x, incoming, from),
    };
    for step in &plan.steps {
        // SAFETY: the caller's.
        unsafe {
            match &step.action {
                Action::Copy { from, .. } => device.copy_pitched(&[moved(from)], stream)?,
                Action::Batch { copies } => {
                    let transfers = copies.iter().map(|RowCopy { from, .. }| moved(from));
                    device.copy_pitched(&Vec::from_iter(transfers), stream)?;
                }
                Action::AwaitTiles { tile_group, tiles } => {
                    device.signal(&[launch.progress.await_tiles(*tile_group, *tiles)?], stream)?;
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
