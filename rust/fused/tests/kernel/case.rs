//! One rank's fused GEMM. The test multiplies by itself.

use std::sync::Arc;

use te_overlap_device::{Address, DType, Device, Result, Stream};
use te_overlap_fused::{Epilogue, EpilogueKind, Form, FusedCall, FusedLaunch, Matrix, Pass};
use te_overlap_fused::{Generation, ProgressWords};
use te_overlap_plan::{Fusable, FusedKernel, Hardware, Operation, Plan, Problem, Scales, Schedule};

use crate::buffer::Buffer;
use crate::numbers::{decode, encode, numbers};
use crate::streams::{Call, Peers, Streams};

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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Plain,
    Bias,
    AddToResult,
    RowScales { has_bias: bool },
}

#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub form: Form,
    pub width: usize,
    /// Of X, W and D.
    pub types: [DType; 3],
    pub ending: Ending,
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

/// Powers of two, of which neighbours differ, and so do most that are a tile or a slot apart.
fn row_scales(count: usize) -> Vec<f32> {
    let powers = [0.5, 2.0, 1.0, 0.25, -1.0, 4.0, -0.5];
    powers.into_iter().cycle().take(count).collect()
}

impl Case {
    fn has_row_scales(&self) -> bool {
        matches!(self.variant.ending, Ending::RowScales { .. })
    }

    /// Of the plans with the case's width and way, one with the most steps.
    pub fn plan(&self, generation: &Generation) -> Plan {
        let (variant, size) = (self.variant, self.variant.types[0].size());
        let kernel = (generation.kernel)(variant.form);
        let widths = vec![(variant.width, 1.0)].leak();
        let kernel = Box::leak(Box::new(FusedKernel { widths, ..*kernel }));
        let (rows, m, k) = (self.ranks * self.slot_rows, self.m, self.k);
        let problem = Problem {
            fusable: Some(Fusable {
                kernel,
                result_bytes: 2,
                spared_bytes: 0,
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
    pub fn call(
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
            w_slices: 1,
            swiglu: None,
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
    pub fn product(&self, x: &[f32], w: &[f32], mut d: Vec<f32>) -> Vec<f32> {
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

    /// X or its scales, while the peers' have yet to arrive if they `travel`.
    pub fn at_first(&self, values: &[f32], travel: bool) -> Vec<f32> {
        let mut first = values.to_vec();
        let slots = first.chunks_mut(values.len().div_ceil(self.ranks));
        let missing = (slots.enumerate()).filter(|(rank, _)| travel && *rank != self.rank);
        missing.for_each(|(_, slot)| slot.fill(STALE));
        first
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
        let mut give_ups_running = 0;
        let gathers = self.operation.gathers();
        let theirs = match gathers {
            true => encode(x_type, &x),
            false => encode(d_type, &parts),
        };
        let streams = Streams::new(
            device,
            &plan,
            &[&theirs[..], &encode(DType::F32, &x_scales)].concat(),
        )?;
        self.compile(&**device)?;

        for call in calls {
            let (clusters, peers) = (call.clusters, call.peers);
            let x_scales = self.at_first(&x_scales, plan.problem.gathers_scales());
            let x_scales = Buffer::of_f32(device, &x_scales);
            let (x, parts) = (
                upload(x_type, &self.at_first(&x, gathers)),
                guarded(&vec![STALE; rows * self.m]),
            );
            let (d, total) = (guarded(&first_d), guarded(&vec![f32::NAN; slot_size]));
            let starved = Buffer::new(device, &[0; 4]);
            let addresses = [&x, &w, &d, &bias].map(Buffer::address);
            let scales = [&x_scales, &w_scales].map(Buffer::address);
            let launch = FusedLaunch {
                starved: starved.address(),
                parts: parts.address(),
                total: total.address(),
                ..streams.launch(self.call(&**device, addresses, scales), call)
            };
            // SAFETY: every range has the problem's size, and the buffers wait for the device.
            unsafe { streams.run_first(&launch, call)? };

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
            unsafe { launch.queue(Pass::Retry, &**device, Stream::NULL)? };
            // With the epilogue that accumulates, this also shows that no tile was stored twice.
            check("D", &read(&d), &wanted_d);
            check("the sum", &read(&total), &wanted_total);

            let count = streams.progress.read()[ProgressWords(0).give_ups_running()];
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
                    peers.are_late() && (gathers || self.sums),
                    "{self:?}, {peers:?}"
                );
            }
            if !gathers {
                // What was sent is what had been stored when its wait ended.
                // SAFETY: D has that size, and waits for the device.
                unsafe { device.copy(d.address(), streams.outgoing, theirs.len(), Stream::NULL)? };
                let mut sent = read(&d);
                sent[own.clone()].copy_from_slice(&wanted_d[own.clone()]);
                check("what was sent", &sent, &wanted_d);
            }
        }
        Ok(())
    }
}
