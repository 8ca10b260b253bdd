//! One rank's fused GEMM. The test plays the streams and the peers, and multiplies by itself.

use std::sync::Arc;
use std::time::Duration;

use te_overlap_device::{Address, DType, Device, PitchedTransfer, Reach, Result, Stream};
use te_overlap_fused::{Epilogue, EpilogueKind, Form, FusedCall, FusedLaunch, Matrix, Pass};
use te_overlap_fused::{Generation, ProgressWords};
use te_overlap_plan::{Action, Fusable, FusedKernel, Hardware, Operation, Plan};
use te_overlap_plan::{Problem, Region, RowCopy, Scales, Schedule, Space, Step};

use crate::buffer::Buffer;

/// Bytes behind each result, which must stay as they are.
pub const GUARD: usize = 4096;
pub const SCALES: [f32; 2] = [0.5, 4.0];
/// What rows hold before they arrive. It is finite, so that a tile made of it shows among NaNs.
const STALE: f32 = 3.0;

/// An epilogue from outside the crate.
static ADD_TO_RESULT: EpilogueKind = EpilogueKind {
    suffix: " added to the result",
    source: include_str!("add_to_result.cuh"),
    twin: |epilogue, tile| {
        // SAFETY: the tile lies within the result.
        let old = unsafe { epilogue.result.read(&tile.rows, &tile.columns) };
        (tile.values.iter_mut().zip(old)).for_each(|(value, old)| *value += old);
    },
};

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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Plain,
    Bias,
    AddToResult,
    RowScales { has_bias: bool },
}

#[derive(Clone, Copy, Debug)]
pub struct Variant {
    form: Form,
    width: usize,
    /// Of X, W and D.
    types: [DType; 3],
    ending: Ending,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub variant: Variant,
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
pub fn variants(device: &dyn Device) -> Vec<Variant> {
    use DType::{Bf16, E4M3, E5M2, F16};
    use Form::{KMajor, MnMajor, SplitAccumulation};
    let (generation, mut variants) = (Generation::of(device.info()).unwrap(), Vec::new());
    for (form, types) in [
        (
            KMajor,
            &[[Bf16; 3], [F16; 3], [E4M3, E4M3, Bf16], [E5M2, E4M3, F16]][..],
        ),
        (MnMajor, &[[Bf16; 3], [F16; 3]]),
        (SplitAccumulation, &[[E5M2, E4M3, Bf16], [E4M3, E5M2, F16]]),
    ] {
        for (&(width, _), &types) in (generation.kernel)(form)
            .widths
            .iter()
            .zip(types.iter().cycle())
        {
            let ending = [Ending::Plain, Ending::Bias, Ending::AddToResult][variants.len() % 3];
            variants.push(Variant {
                form,
                width,
                types,
                ending,
            });
        }
    }
    for (form, has_bias) in [(KMajor, false), (SplitAccumulation, true), (KMajor, true)] {
        variants.push(Variant {
            form,
            width: (generation.kernel)(form).widths[0].0,
            types: [E4M3, E4M3, if has_bias { F16 } else { Bf16 }],
            ending: Ending::RowScales { has_bias },
        });
    }
    variants
}

/// The three ways to use a variant, on each of some shapes. Most are ragged in every dimension, and
/// `scale` times as large as the least that have all kinds of tile.
pub fn cases(variant: Variant, scale: usize) -> Vec<Case> {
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
        // The kernel takes row scales in whole vectors of four.
        let slot_rows = match variant.ending {
            Ending::RowScales { .. } => usize::next_multiple_of(slot_rows, 4),
            _ => slot_rows,
        };
        for (operation, sums) in uses {
            // The finest schedule sums on even ranks.
            let rank = match operation.gathers() {
                true => (cases.len() + 1) % ranks,
                false => (cases.len() % (ranks / 2) * 2 + usize::from(!sums)) % ranks,
            };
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
pub fn numbers(seed: u32, count: usize) -> Vec<f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9) | 1;
    let next = || {
        state ^= state << 13;
        state ^= state >> 17;
        state ^= state << 5;
        f32::from((state % 5) as u8) - 2.0
    };
    std::iter::repeat_with(next).take(count).collect()
}

/// Powers of two, of which neighbours differ, and so do most that are a tile or a slot apart.
fn row_scales(count: usize) -> Vec<f32> {
    let powers = [0.5, 2.0, 1.0, 0.25, -1.0, 4.0, -0.5];
    powers.into_iter().cycle().take(count).collect()
}

pub fn encode(dtype: DType, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; values.len() * dtype.size()];
    dtype.encode(values, &mut bytes);
    bytes
}

pub fn decode(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / dtype.size()];
    dtype.decode(bytes, &mut values);
    values
}

impl Case {
    fn has_row_scales(&self) -> bool {
        matches!(self.variant.ending, Ending::RowScales { .. })
    }

    /// Of the plans with the case's width and way, one with the most steps.
    fn plan(&self, generation: &Generation) -> Plan {
        let (variant, size) = (self.variant, self.variant.types[0].size());
        let kernel = (generation.kernel)(variant.form);
        let widths = vec![(variant.width, 1.0)].leak();
        let kernel = Box::leak(Box::new(FusedKernel { widths, ..*kernel }));
        let (rows, m, k) = (self.ranks * self.slot_rows, self.m, self.k);
        let problem = Problem {
            fusable: Some(Fusable {
                kernel,
                result_bytes: 2,
                forced: true,
            }),
            operand_bytes: size,
            scales: match self.has_row_scales() && self.operation.gathers() {
                true => Scales::Blocks(self.slot_rows * size_of::<f32>()),
                false => Scales::None,
            },
            row_bytes: if self.operation.gathers() {
                k * size
            } else {
                2 * m
            },
            ..Problem::bf16(self.operation, self.rank, self.ranks, rows, m, k)
        };
        let schedule = Schedule::finest(&problem, &Hardware::H100);
        assert_eq!(schedule.fused_gemm().unwrap().sums, self.sums);
        Plan::new(&problem, schedule, &Hardware::H100)
    }

    /// The call on matrices at the addresses of X, W, D and the bias, and of X's and W's scales.
    fn call(
        &self,
        device: &dyn Device,
        [x, w, d, bias]: [Address; 4],
        scales: [Address; 2],
    ) -> FusedCall {
        let (form, [x_type, w_type, d_type]) = (self.variant.form, self.variant.types);
        let (rows, m, k) = (self.ranks * self.slot_rows, self.m, self.k);
        let matrix = |address, rows, columns, dtype| Matrix {
            address,
            rows,
            columns,
            dtype,
        };
        let result = matrix(d, rows, m, d_type);
        let call = FusedCall {
            generation: Generation::of(device.info()).unwrap(),
            form,
            x: matrix(x, rows, k, x_type),
            w: match form == Form::MnMajor {
                true => matrix(w, k, m, w_type),
                false => matrix(w, m, k, w_type),
            },
            scales: if self.has_row_scales() {
                [0; 2]
            } else {
                scales
            },
            epilogue: match self.variant.ending {
                Ending::Plain => Epilogue::plain(result),
                Ending::Bias => Epilogue::bias(result, matrix(bias, 1, m, d_type)).unwrap(),
                Ending::AddToResult => Epilogue {
                    kind: &ADD_TO_RESULT,
                    operands: [Some(result), None, None],
                    ..Epilogue::plain(result)
                },
                Ending::RowScales { has_bias } => {
                    let bias = has_bias.then_some(matrix(bias, 1, m, d_type));
                    Epilogue::row_scales(result, scales, bias).unwrap()
                }
            },
        };
        assert!(call.fusable(true).is_some(), "{self:?}");
        call
    }

    pub fn compile(&self, device: &dyn Device) -> Result<()> {
        (self
            .call(device, [0; 4], [0; 2])
            .variant(self.variant.width))
        .compile(device)
    }

    /// Those of X and of W: one for each, or for each of their rows.
    fn scales(&self) -> [Vec<f32>; 2] {
        match self.variant.types[0].is_fp8() {
            _ if self.has_row_scales() => [self.ranks * self.slot_rows, self.m].map(row_scales),
            true => SCALES.map(|scale| vec![scale]),
            false => [vec![1.0], vec![1.0]],
        }
    }

    /// Adds the product to `d`, and rounds.
    fn product(&self, x: &[f32], w: &[f32], mut d: Vec<f32>) -> Vec<f32> {
        let (m, k, variant) = (self.m, self.k, self.variant);
        let rows = x.len() / k;
        let scaled = |values: &[f32], scales: &[f32]| {
            let rows = values.chunks(values.len() / scales.len()).zip(scales);
            Vec::from_iter(rows.flat_map(|(row, scale)| row.iter().map(move |it| it * scale)))
        };
        let [x_scales, w_scales] = self.scales();
        let (x, w) = (scaled(x, &x_scales), scaled(w, &w_scales));
        let [m_apart, k_apart] = [m, k].map(usize::cast_signed);
        let (down, along) = if variant.form == Form::MnMajor {
            (m_apart, 1)
        } else {
            (1, k_apart)
        };
        // SAFETY: the three have these sizes and strides.
        unsafe {
            let (x, w, d) = (x.as_ptr(), w.as_ptr(), d.as_mut_ptr());
            matrixmultiply::sgemm(
                rows, k, m, 1.0, x, k_apart, 1, w, down, along, 1.0, d, m_apart, 1,
            );
        }
        decode(variant.types[2], &encode(variant.types[2], &d))
    }

    /// Makes one call after another, and checks every byte that they may write.
    pub fn check(&self, device: &Arc<dyn Device>, calls: &[Call]) -> Result<()> {
        let generation = Generation::of(device.info()).unwrap();
        let (plan, [x_type, w_type, d_type]) = (self.plan(generation), self.variant.types);
        let (rows, slot_size) = (plan.problem.rows, self.slot_rows * self.m);
        let (x, w) = (numbers(1, rows * self.k), numbers(2, self.m * self.k));
        let (bias, parts) = (numbers(3, self.m), numbers(4, rows * self.m));
        let (first_d, addend) = match self.variant.ending {
            Ending::Plain | Ending::RowScales { has_bias: false } => {
                (vec![f32::NAN; rows * self.m], vec![0.0; rows * self.m])
            }
            Ending::Bias | Ending::RowScales { has_bias: true } => {
                (vec![f32::NAN; rows * self.m], bias.repeat(rows))
            }
            Ending::AddToResult => (numbers(5, rows * self.m), numbers(5, rows * self.m)),
        };
        let mut wanted_d = self.product(&x, &w, addend);
        let mut wanted_total = vec![0.0; slot_size];
        for rank in 0..self.ranks {
            let part = if rank == self.rank { &wanted_d } else { &parts };
            let values = &part[rank * slot_size..][..slot_size];
            (wanted_total.iter_mut().zip(values)).for_each(|(total, value)| *total += value);
        }
        let mut wanted_total = decode(d_type, &encode(d_type, &wanted_total));
        let own = self.rank * slot_size..(self.rank + 1) * slot_size;
        match self.sums {
            true => wanted_d[own.clone()].copy_from_slice(&first_d[own.clone()]),
            false => wanted_total.fill(f32::NAN),
        }

        let upload = |dtype, values: &[f32]| Buffer::new(device, &encode(dtype, values));
        let guarded = |values: &[f32]| upload(d_type, &[values, &[f32::NAN; GUARD / 2]].concat());
        let (w, bias) = (upload(w_type, &w), upload(d_type, &bias));
        let [x_scales, w_scales] = self.scales();
        let w_scales = Buffer::of_f32(device, &w_scales);
        let progress = Buffer::new(device, &[0; ProgressWords::BYTES]);
        let mut give_ups_running = 0;
        let gathers = self.operation.gathers();
        // The peers' side is host memory, which a GPU's copy engines reach with no SM.
        let theirs = match gathers {
            true => encode(x_type, &x),
            false => encode(d_type, &parts),
        };
        let with_scales = [&theirs[..], &encode(DType::F32, &x_scales)].concat();
        let (_keep, outside) = device.allocate_host(with_scales.len() + theirs.len())?;
        let (incoming, outgoing) = (outside.address(), outside.address() + with_scales.len());
        // SAFETY: both have that size, and outlive the wait.
        unsafe {
            device.copy(
                incoming,
                with_scales.as_ptr() as Address,
                with_scales.len(),
                Stream::NULL,
            )?
        };
        device.finish_all()?;
        self.compile(&**device)?;

        for &Call {
            clusters,
            peers,
            around,
        } in calls
        {
            let at_first = |values: &[f32], travel: bool| {
                let mut first = values.to_vec();
                let slots = first
                    .chunks_mut(values.len().div_ceil(self.ranks))
                    .enumerate();
                let missing = slots.filter(|(rank, _)| travel && *rank != self.rank);
                missing.for_each(|(_, slot)| slot.fill(STALE));
                first
            };
            let x_scales = at_first(&x_scales, plan.problem.gathers_scales());
            let x_scales = Buffer::of_f32(device, &x_scales);
            let (x, parts) = (
                upload(x_type, &at_first(&x, gathers)),
                guarded(&vec![STALE; rows * self.m]),
            );
            let (d, total) = (guarded(&first_d), guarded(&vec![f32::NAN; slot_size]));
            let starved = Buffer::new(device, &[0; 4]);
            let mut gemm = plan.schedule.fused_gemm().unwrap().clone();
            Arc::make_mut(&mut gemm).clusters = clusters;
            let is_late = matches!(peers, Peers::Late | Peers::PartlyLate);
            let launch = FusedLaunch {
                call: self.call(
                    &**device,
                    [&x, &w, &d, &bias].map(Buffer::address),
                    [&x_scales, &w_scales].map(Buffer::address),
                ),
                gemm,
                progress: ProgressWords(progress.address()),
                patience: Duration::from_micros(match peers {
                    Peers::Late | Peers::PartlyLate => 1000,
                    Peers::Racing(patience_us) => patience_us,
                    Peers::Prompt | Peers::BehindStart { .. } => 20_000_000,
                }),
                starved: starved.address(),
                max_give_ups: 2,
                parts: parts.address(),
                total: total.address(),
            };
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
            // SAFETY: every range has the problem's size, and the buffers wait for the device.
            around(&|| unsafe {
                let play = |steps| {
                    play_streams(
                        &**device,
                        &plan.problem,
                        steps,
                        &launch,
                        [incoming, outgoing],
                        side,
                    )?;
                    device.finish_stream(side)
                };
                play(early)?;
                let start = device.create_event()?;
                let start = matches!(peers, Peers::BehindStart { .. }).then_some(&start);
                launch.queue(Pass::First(start), &**device, main)?;
                if let Some(start) = start {
                    device.wait(side, start, Reach::Local)?;
                }
                if is_late {
                    device.finish_stream(main)?;
                }
                play(rest)?;
                device.finish_stream(main)
            })?;

            let read = |buffer: &Buffer| decode(d_type, &buffer.read());
            let same = |a: f32, b: f32| a == b || (a.is_nan() && b.is_nan());
            let check = |what: &str, found: &[f32], wanted: &[f32]| {
                let wanted = wanted.iter().chain([&f32::NAN; GUARD / 2]);
                let wrong = found.iter().zip(wanted).position(|(&a, &b)| !same(a, b));
                let place = wrong.map(|index| (index / self.m, index % self.m, found[index]));
                assert_eq!(
                    place, None,
                    "{what} of {self:?}, {peers:?}, {clusters} clusters"
                );
            };
            // Whatever the first launch has stored is final.
            let after_first = [read(&d), read(&total)];
            let mut is_complete = true;
            for (what, found, before, wanted) in [
                ("D", &after_first[0], &first_d[..], &wanted_d),
                (
                    "the sum",
                    &after_first[1],
                    &vec![f32::NAN; slot_size],
                    &wanted_total,
                ),
            ] {
                let either = |((&found, &before), &wanted)| {
                    is_complete &= same(found, wanted);
                    if same(found, before) { before } else { wanted }
                };
                let either = Vec::from_iter(found.iter().zip(before).zip(wanted).map(either));
                check(&format!("after the first launch, {what}"), found, &either);
            }
            // SAFETY: as for the first launch.
            unsafe { launch.queue(Pass::Retry, &**device, main)? };
            // With the epilogue that accumulates, this also shows that no tile was stored twice.
            check("D", &read(&d), &wanted_d);
            check("the sum", &read(&total), &wanted_total);

            let count = progress.read()[ProgressWords(0).give_ups_running()];
            let gave_up = count != 0;
            give_ups_running = if gave_up { give_ups_running + 1 } else { 0 };
            assert_eq!(
                (count, starved.read()[0]),
                (give_ups_running, (count == 2).into())
            );
            assert!(gave_up || is_complete, "{self:?}, {peers:?}");
            if !matches!(
                peers,
                Peers::Racing(_) | Peers::BehindStart { lacks_sms: true }
            ) {
                assert_eq!(
                    gave_up,
                    is_late && (gathers || self.sums),
                    "{self:?}, {peers:?}"
                );
            }
            if !gathers {
                // What was sent is what had been stored when its wait ended.
                // SAFETY: D has that size, and waits for the device.
                unsafe { device.copy(d.address(), outgoing, theirs.len(), Stream::NULL)? };
                let mut sent = read(&d);
                sent[own.clone()].copy_from_slice(&wanted_d[own.clone()]);
                check("what was sent", &sent, &wanted_d);
            }
        }
        Ok(())
    }
}

/// Queues the copies, waits and ready flags of `steps` on one stream. Peers' rows come from `incoming`,
/// and go to `outgoing`, which are laid out like the tensor that travels. Any scales follow the incoming rows.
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
