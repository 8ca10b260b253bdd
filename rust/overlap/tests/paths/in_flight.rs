//! The check in flight finds one wrong element, and reports no right result.

use std::cell::Cell;
use std::num::NonZeroU64;
use std::sync::{Arc, Once};

use te_overlap::check::{Batch, Exercise, Key, Object, Operation, Spec};
use te_overlap::{Array, Bootstrap, CpuGemm, DType, Direction, Gemm, GemmChoice, Group, Operands};
use te_overlap::{Options, PointToPoint, Result, Stream};

use crate::quirky::{Quirk, Quirky};
use crate::{RANKS, construct, group_on, run_as_child, stand_in, threads};

const SIZES: [usize; 3] = [48, 64, 32];

fn checked_group(bootstrap: &dyn Bootstrap, quirk: Quirk, period: u64) -> Arc<Group> {
    static LOADED: Once = Once::new();
    LOADED.call_once(|| stand_in::load_nccl("paths"));
    group_on(Quirky::open(quirk), bootstrap, |settings| {
        (settings.check, settings.finest_cuts) = (NonZeroU64::new(period), true);
        settings.gemm = GemmChoice::Fused;
    })
}

/// Adds 8 to element `[0, 5]` of each piece of an overlapped GEMM that it is asked to spoil.
struct Spoiling<'a> {
    group: &'a Group,
    pieces_to_spoil: Cell<usize>,
}

impl Gemm for Spoiling<'_> {
    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        let device = self.group.device();
        CpuGemm::new(device)?.run(operands, sms, stream)?;
        if operands.d.rows == SIZES[0] || self.pieces_to_spoil.get() == 0 {
            return Ok(());
        }
        self.pieces_to_spoil.set(self.pieces_to_spoil.get() - 1);
        let (first, dtype) = (operands.d.rowwise.data, operands.d.dtype);
        let spoil = move || {
            let (mut value, at) = ([0.0], (first + 5 * dtype.size()) as *mut u8);
            // SAFETY: the element is D's, and only this stream uses it now.
            let element = unsafe { std::slice::from_raw_parts_mut(at, dtype.size()) };
            dtype.decode(element, &mut value);
            dtype.encode(&[value[0] + 8.0], element);
        };
        device.call_host(stream, Box::new(spoil))
    }
}

/// Each rank's report, where rank 1 has the `quirk` and spoils so many pieces in the second call.
fn reports(operation: Operation, sizes: [usize; 3], quirk: Quirk, pieces: usize) -> Vec<String> {
    threads::run(RANKS, |bootstrap| {
        let is_culprit = bootstrap.rank() == 1;
        let group = checked_group(bootstrap, if is_culprit { quirk } else { Quirk::None }, 1);
        let spec = Spec::new(operation, sizes, DType::Bf16);
        let object = Object::new(&group, bootstrap, operation, &spec.options()).unwrap();
        let exercise = Exercise::new(&object, spec).unwrap();
        let mut call = |seed, pieces_to_spoil| {
            let gemm = Spoiling {
                group: &group,
                pieces_to_spoil: Cell::new(pieces_to_spoil),
            };
            let call = exercise.call(Key(seed), Stream::NULL);
            let mut batch = Batch::new(&**group.device(), [call]).unwrap();
            // A rank may learn of the failure while it queues the call, or only afterwards.
            let _ = batch.queue(|_, stream| exercise.queue(&gemm, stream));
            group.device().finish_all().unwrap();
            bootstrap.all_gather(&[0], &mut [0; RANKS]).unwrap();
            let outcome = object.check();
            bootstrap.all_gather(&[0], &mut [0; RANKS]).unwrap();
            outcome
        };
        let outcome = call(1, 0).and_then(|()| call(2, usize::from(is_culprit) * pieces));
        outcome.unwrap_err().to_string()
    })
}

#[track_caller]
fn expect_all_to_say(reports: &[String], words: &[&str]) {
    for (report, word) in reports
        .iter()
        .flat_map(|it| words.iter().map(move |word| (it, word)))
    {
        assert!(report.contains(word), "no {word:?} in: {report}");
    }
}

#[test]
fn a_wrong_element_of_a_gathers_product_is_named_on_all_ranks() {
    let reports = reports(Operation::RingAg, SIZES, Quirk::None, 1);
    // A rank multiplies its own rows first.
    let words = [
        "element [16, 5] of the product",
        "call 2, ring all-gather",
        "Seen by rank 1 of 3",
    ];
    expect_all_to_say(&reports, &words);
}

#[test]
fn a_wrong_element_of_one_ranks_part_is_found_in_the_sum() {
    let reports = reports(Operation::RingRs, SIZES, Quirk::None, 1);
    expect_all_to_say(&reports, &[", 5] of the sum", "call 2, "]);
}

#[test]
fn a_copy_that_loses_its_last_word_is_found() {
    let sizes = [48, 512, 32];
    for operation in [Operation::RingAg, Operation::BulkAg, Operation::ExternalAg] {
        let reports = reports(operation, sizes, Quirk::ShortPeerCopies, 0);
        expect_all_to_say(
            &reports,
            &["] of the gathered rows", "NCCL brings", "Seen by rank 1"],
        );
    }
    let reports = reports(Operation::BulkRs, sizes, Quirk::ShortPeerCopies, 0);
    expect_all_to_say(&reports, &["] of the sum"]);
}

#[test]
fn a_wrong_result_in_a_replay_is_found_and_becomes_nan() {
    threads::run(2, |bootstrap| {
        let group = checked_group(bootstrap, Quirk::ShortPeerCopies, 1);
        let (object, device) = (construct(&group, bootstrap).unwrap(), &**group.device());
        let (owner, slot) = (
            device.create_stream(0).unwrap(),
            object.slot(group.rank()).unwrap(),
        );
        let stream = owner.stream();
        // While the rows are zeros, as the buffer is at first, the lost word is right.
        object.all_gather(&[], stream).unwrap();
        // SAFETY: the object outlives the graph's replays.
        unsafe { device.begin_capture(stream).unwrap() };
        object.all_gather(&[], stream).unwrap();
        let mut graph = device.end_capture(stream).unwrap();
        graph.replay(stream).unwrap();
        device.finish_all().unwrap();
        object.check().unwrap();
        bootstrap.all_gather(&[0], &mut [0; 2]).unwrap();

        slot.write(device, &vec![1.0; slot.count()]).unwrap();
        graph.replay(stream).unwrap();
        assert!(
            object
                .buffer()
                .read(device)
                .unwrap()
                .iter()
                .all(|it| it.is_nan())
        );
        assert!(
            object
                .check()
                .unwrap_err()
                .to_string()
                .contains("is 0.0, and NCCL brings 1.0")
        );
    });
}

#[test]
fn begun_collectives_are_checked_around_another_objects_call() {
    for (quirk, is_right) in [(Quirk::None, true), (Quirk::ShortPeerCopies, false)] {
        threads::run(2, |bootstrap| {
            let group = checked_group(bootstrap, quirk, 1);
            let [outer, inner] = [(); 2].map(|()| construct(&group, bootstrap).unwrap());
            let (device, buffer) = (&**group.device(), outer.buffer());
            buffer.write(device, &vec![1.0; buffer.count()]).unwrap();
            let pending = outer.begin_reduce_scatter(Stream::NULL).unwrap();
            inner.all_gather(&[], Stream::NULL).unwrap();
            let outcome = pending.finish().and_then(|()| device.finish_all());
            assert_eq!(outcome.and_then(|()| outer.check()).is_ok(), is_right);
        });
    }
}

/// Values of all sizes up to `largest`, which differ with the `seed`.
fn spread(seed: usize, count: usize, largest: f32) -> Vec<f32> {
    let spec = Spec::new(Operation::RingAg, SIZES, DType::F32);
    let draw = |key: u64| spec.values(Key(key).and(seed), 0..1, count);
    let value = |(it, exponent): (f32, f32)| it / 3.0 * largest * 2.7_f32.powf(exponent - 3.0);
    Vec::from_iter(draw(1).into_iter().zip(draw(2)).map(value))
}

#[test]
fn results_that_cancel_overflow_or_are_nan_are_not_reported() {
    let [rows, k, m] = [256, 512, 128];
    threads::run(2, |bootstrap| {
        let group = checked_group(bootstrap, Quirk::None, 1);
        let (device, rank) = (group.device(), group.rank());
        let mut object = |direction| {
            PointToPoint::new(
                &group,
                bootstrap,
                &Options::new(rows, k, DType::F16),
                direction,
            )
        };
        let [gather, scatter] = [Direction::AllGather, Direction::ReduceScatter].map(&mut object);
        let (gather, scatter) = (gather.unwrap(), scatter.unwrap());
        let gemm = CpuGemm::new(device).unwrap();
        let array = |rows, cols, values: &[f32]| Array::new(device, rows, cols, DType::F16, values);
        // As a loss scale rises, results go from subnormal to infinite.
        for (largest, special) in [
            (1e-3, 0.0),
            (1.0, f32::NAN),
            (200.0, 1.0),
            (6e4, f32::INFINITY),
        ] {
            let mut values = spread(rank, rows * k, largest);
            values[7] = special;
            let x = array(rows, k, &values).unwrap();
            let weight = array(m, k, &spread(10 + rank, m * k, largest.min(200.0))).unwrap();
            let [y, sum] =
                [rows, rows / 2].map(|rows| array(rows, m, &vec![0.0; rows * m]).unwrap());
            gather
                .copy_into_buffer(x.tensor(), false, true, Stream::NULL)
                .unwrap();
            let operands = Operands::new(weight.tensor(), gather.buffer(), y.tensor());
            gather
                .all_gather_gemm(&gemm, &operands, None, Stream::NULL)
                .unwrap();
            let operands = Operands::new(weight.tensor(), x.tensor(), y.tensor());
            scatter
                .gemm_reduce_scatter(&gemm, &operands, sum.tensor(), Stream::NULL)
                .unwrap();
            let finite = sum
                .read()
                .unwrap()
                .iter()
                .filter(|it| it.is_finite())
                .count();
            group.check().unwrap();
            assert_eq!(
                finite == rows / 2 * m,
                largest < 1.0 || (largest == 1.0 && rank == 1)
            );
        }
    });
}

#[test]
fn ranks_must_agree_on_the_setting() {
    threads::run(2, |bootstrap| {
        let group = checked_group(bootstrap, Quirk::None, 10 * bootstrap.rank() as u64);
        let error = construct(&group, bootstrap).err().unwrap().to_string();
        assert!(error.contains("TE_OVERLAP_CHECK"), "{error}");
    });
}

#[test]
fn without_nccl_set_up_says_what_needs_it() {
    if crate::child_case().is_none() {
        let child = run_as_child("in_flight::without_nccl_set_up_says_what_needs_it", "alone");
        return assert!(child.status.success(), "{child:?}");
    }
    if te_overlap_userbuffers::Nccl::load().is_ok() {
        return eprintln!("skipped: this machine has NCCL");
    }
    threads::run(2, |bootstrap| {
        let adjust = |settings: &mut te_overlap::Settings| settings.check = NonZeroU64::new(1);
        let group = group_on(Quirky::open(Quirk::None), bootstrap, adjust);
        let error = construct(&group, bootstrap).err().unwrap().to_string();
        assert!(error.contains("TE_OVERLAP_CHECK needs NCCL"), "{error}");
    });
}

#[test]
fn a_step_that_has_run_unchecked_can_be_captured_and_each_replay_is_checked() {
    threads::run(2, |bootstrap| {
        let group = checked_group(bootstrap, Quirk::ShortPeerCopies, 1 << 40);
        let [outer, inner] = [(); 2].map(|()| construct(&group, bootstrap).unwrap());
        let device = &**group.device();
        let owner = device.create_stream(0).unwrap();
        let stream = owner.stream();
        // These are the first calls, and so the only eager ones that are checked. Their rows are zeros.
        outer.begin_all_gather(stream).unwrap().finish().unwrap();
        inner.all_gather(&[], stream).unwrap();
        let slot = inner.slot(group.rank()).unwrap();
        slot.write(device, &vec![1.0; slot.count()]).unwrap();
        let step = || {
            let pending = outer.begin_all_gather(stream).unwrap();
            inner.all_gather(&[], stream).unwrap();
            pending.finish().unwrap();
        };
        step();
        // SAFETY: the objects outlive the graph's replay.
        unsafe { device.begin_capture(stream).unwrap() };
        step();
        let mut graph = device.end_capture(stream).unwrap();
        device.finish_all().unwrap();
        group.check().unwrap();
        bootstrap.all_gather(&[0], &mut [0; 2]).unwrap();
        graph.replay(stream).unwrap();
        device.finish_all().unwrap();
        assert!(
            group
                .check()
                .unwrap_err()
                .to_string()
                .contains("of the gathered rows")
        );
    });
}
