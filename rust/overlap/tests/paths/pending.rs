//! Collectives that are begun, crossed by other work, and finished later.

use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::Duration;

use te_overlap::{Array, Bootstrap, BufferShape, Collective, CpuGemm, CublasLt, DType, Device};
use te_overlap::{DeviceKind, Direction, Error, Gemm, Operands, Options, PointToPoint, Result};
use te_overlap::{Stream, open_device};
use te_overlap_device::open_host;

use crate::{COLS, RANKS, construct, expect_exact_gathers, group_on, processes, threads};

const SLOT_ROWS: usize = 256;
const ROWS: usize = RANKS * SLOT_ROWS;
const K: usize = 64;
const LATE: Duration = Duration::from_millis(30);

/// A small integer that differs between rounds, ranks, rows and columns. All sums of them are exact in bf16.
fn value(round: usize, rank: usize, index: usize) -> f32 {
    ((7 * round + 3 * rank + index + index / COLS) % 11) as f32 - 5.0
}

/// Begins a gather and a sum, makes two other objects' sums, and finishes both. In each round another
/// rank is late to begin, and another is late to finish.
fn cross_by_other_sums(kind: DeviceKind, bootstrap: &mut dyn Bootstrap) -> Result<()> {
    let (device, rank) = (open_device(Some(kind), 0)?, bootstrap.rank());
    let gemm: Box<dyn Gemm> = match kind {
        DeviceKind::Host => Box::new(CpuGemm::new(&device)?),
        _ => Box::new(CublasLt::new(&device)?),
    };
    let (group, options) = (
        group_on(device.clone(), bootstrap, |_| ()),
        Options::new(ROWS, COLS, DType::Bf16),
    );
    let ring = PointToPoint::new(&group, bootstrap, &options, Direction::ReduceScatter)?;
    let mut collective = || Collective::new(&group, bootstrap, &options);
    let (gather, sum, bulk) = (collective()?, collective()?, collective()?);
    let zeros = |rows, cols| Array::zeros(&device, rows, cols, DType::Bf16);
    let (input, weight, product, output) = (
        zeros(ROWS, K)?,
        zeros(COLS, K)?,
        zeros(ROWS, COLS)?,
        zeros(SLOT_ROWS, COLS)?,
    );
    // Column c of the product is column c % K of the input.
    let selects = Vec::from_iter((0..COLS * K).map(|index| f32::from(index / K % K == index % K)));
    weight.tensor().write(&*device, &selects)?;

    let (owner, operands) = (
        device.create_stream(0)?,
        Operands::new(weight.tensor(), input.tensor(), product.tensor()),
    );
    let stream = owner.stream();
    let queue = |is_late_to_finish| {
        let (gathering, summing) = (
            gather.begin_all_gather(stream)?,
            sum.begin_reduce_scatter(stream)?,
        );
        ring.gemm_reduce_scatter(&*gemm, &operands, output.tensor(), stream)?;
        bulk.bulk_reduce_scatter(&*gemm, &operands, stream)?;
        sleep(if is_late_to_finish {
            LATE
        } else {
            Duration::ZERO
        });
        gathering.finish().and(summing.finish())
    };
    let mut graph = None;
    for round in 0..4 * RANKS {
        let own = |round, count| Vec::from_iter((0..count).map(|index| value(round, rank, index)));
        gather.buffer().write(&*device, &own(round, ROWS * COLS))?;
        sum.buffer().write(&*device, &own(round + 1, ROWS * COLS))?;
        bulk.buffer()
            .write(&*device, &own(round + 2, ROWS * COLS))?;
        input.tensor().write(&*device, &own(round, ROWS * K))?;
        if round == RANKS {
            // SAFETY: the graph is dropped before all that it uses.
            unsafe { device.begin_capture(stream)? };
            graph = Some(queue(false).and(device.end_capture(stream))?);
        }
        sleep(if round % RANKS == rank {
            LATE
        } else {
            Duration::ZERO
        });
        // First all ranks are eager, then all replay, and then they differ.
        match graph
            .as_mut()
            .filter(|_| round < 2 * RANKS || (round + rank).is_multiple_of(2))
        {
            Some(graph) => graph.replay(stream)?,
            None => queue((round + 1) % RANKS == rank)?,
        }

        let total = |round, index| {
            (0..RANKS)
                .map(|rank| value(round, rank, index))
                .sum::<f32>()
        };
        let slot = || rank * SLOT_ROWS * COLS..(rank + 1) * SLOT_ROWS * COLS;
        let gathered =
            (0..ROWS * COLS).map(|index| value(round, index / (SLOT_ROWS * COLS), index));
        assert!(
            gather.buffer().read(&*device)?.into_iter().eq(gathered),
            "round {round}"
        );
        for (object, round) in [(&sum, round + 1), (&bulk, round + 2)] {
            let expected = Vec::from_iter(slot().map(|index| total(round, index)));
            assert!(
                object.slot(rank)?.read(&*device)? == expected,
                "round {round}"
            );
        }
        let expected =
            Vec::from_iter(slot().map(|index| total(round, index / COLS * K + index % K)));
        assert!(output.read()? == expected, "round {round}");
    }
    drop(graph);
    group.check()
}

#[test]
fn begun_collectives_are_exact_across_other_objects_sums() {
    processes::run(RANKS, |bootstrap| {
        cross_by_other_sums(DeviceKind::Host, bootstrap).unwrap()
    });
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_with_one_connection_begun_collectives_are_exact_across_other_objects_sums() {
    processes::run(RANKS, |bootstrap| {
        cross_by_other_sums(DeviceKind::Cuda, bootstrap).unwrap()
    });
}

/// Runs `body` on two ranks, each with an object whose slot holds its rank plus 1.
fn with_object(body: impl Fn(&Collective, &Arc<dyn Device>, Stream, &mut dyn Bootstrap) + Sync) {
    threads::run(2, |bootstrap| {
        let device = open_host(1);
        let group = group_on(device.clone(), bootstrap, |_| ());
        let (object, stream) = (
            construct(&group, bootstrap).unwrap(),
            device.create_stream(0).unwrap(),
        );
        let own = [group.rank() as f32 + 1.0; COLS];
        object
            .slot(group.rank())
            .unwrap()
            .write(&*device, &own)
            .unwrap();
        body(&object, &device, stream.stream(), bootstrap);
    });
}

#[track_caller]
fn expect_gathered(object: &Collective) {
    let found = object.buffer().read(&**object.group().device()).unwrap();
    assert!(
        found == [[1.0; COLS], [2.0; COLS]].concat(),
        "{:?}",
        object.check()
    );
}

#[track_caller]
fn expect_refusal<T>(outcome: Result<T>, words: &str) {
    let error = outcome.err();
    assert!(
        matches!(&error, Some(Error::Invalid(text)) if text.contains(words)),
        "{error:?}"
    );
}

#[test]
fn a_dropped_handle_leaves_no_peer_waiting() {
    with_object(|object, _, stream, _| {
        let pending = object.begin_all_gather(stream).unwrap();
        match object.group().rank() {
            0 => pending.finish().unwrap(),
            _ => drop(pending),
        }
        expect_gathered(object);
        expect_exact_gathers(object);
    });
}

#[test]
fn an_object_refuses_all_else_until_its_collective_is_finished() {
    with_object(|object, device, stream, _| {
        let other = Array::zeros(device, 1, COLS, DType::F32).unwrap();
        let (pending, words) = (
            object.begin_all_gather(stream).unwrap(),
            "must be finished first",
        );
        expect_refusal(object.begin_reduce_scatter(stream), words);
        expect_refusal(object.all_gather(&[], stream), words);
        expect_refusal(
            object.copy_into_buffer(other.tensor(), true, true, stream),
            words,
        );
        expect_refusal(object.set_shape(BufferShape::new(2, 8, DType::F32)), words);
        pending.finish().unwrap();
        expect_gathered(object);
        expect_exact_gathers(object);
    });
}

#[test]
fn a_collective_that_straddles_the_start_or_the_end_of_a_capture_fails_the_group() {
    for is_begun_in_capture in [false, true] {
        with_object(|object, device, stream, bootstrap| {
            // SAFETY: no graph is replayed.
            let begin_capture = || unsafe { device.begin_capture(stream).unwrap() };
            if is_begun_in_capture {
                begin_capture();
                let first_sum = object.begin_reduce_scatter(stream);
                expect_refusal(first_sum, "once before the capture");
            }
            let pending = object.begin_all_gather(stream).unwrap();
            match is_begun_in_capture {
                true => assert!(device.end_capture(stream).is_err()),
                false => begin_capture(),
            }
            bootstrap.all_gather(&[0], &mut [0; 2]).unwrap();
            let error = pending.finish().unwrap_err();
            assert!(
                error
                    .to_string()
                    .contains("between its begin and its finish"),
                "{error}"
            );
            assert!(matches!(object.check(), Err(Error::Failed(_))));
            let _ = device.end_capture(stream);
        });
    }
}

#[test]
fn a_sum_on_another_stream_follows_a_begun_sum() {
    with_object(|object, device, stream, _| {
        let zeros = |rows, cols| Array::zeros(device, rows, cols, DType::F32).unwrap();
        let (weight, input, product, sum) =
            (zeros(COLS, 4), zeros(2, 4), zeros(2, COLS), zeros(1, COLS));
        let (gemm, other) = (
            CpuGemm::new(device).unwrap(),
            device.create_stream(0).unwrap(),
        );
        let order = Arc::new(Mutex::new(Vec::new()));
        let note = |stream, delay, word| {
            let order = order.clone();
            let work = move || {
                sleep(delay);
                order.lock().unwrap().push(word);
            };
            device.call_host(stream, Box::new(work)).unwrap();
        };

        let pending = object.begin_reduce_scatter(stream).unwrap();
        note(stream, 4 * LATE, "before the finish");
        pending.finish().unwrap();
        let operands = Operands::new(weight.tensor(), input.tensor(), product.tensor());
        (object.gemm_reduce_scatter(&gemm, &operands, sum.tensor(), other.stream())).unwrap();
        note(other.stream(), Duration::ZERO, "after the next sum");
        device.finish_all().unwrap();
        assert_eq!(
            *order.lock().unwrap(),
            ["before the finish", "after the next sum"]
        );
    });
}

#[test]
fn the_watchdog_names_a_peer_that_never_finishes() {
    with_object(|object, device, stream, bootstrap| {
        let pending = object.begin_all_gather(stream).unwrap();
        device.finish_all().unwrap();
        if object.group().rank() == 0 {
            object
                .group()
                .follow_job_timeout(Duration::from_millis(300));
            let _ = pending.finish();
            assert!(
                object
                    .buffer()
                    .read(&**device)
                    .unwrap()
                    .iter()
                    .all(|value| value.is_nan())
            );
            let report = object.check().unwrap_err().to_string();
            assert!(
                report.contains("rank 1 has not answered") && report.contains("in two parts"),
                "{report}"
            );
            return bootstrap.all_gather(&[0], &mut [0; 2]).unwrap();
        }
        bootstrap.all_gather(&[0], &mut [0; 2]).unwrap();
        assert!(matches!(pending.finish(), Err(Error::Failed(_))));
    });
}

#[test]
fn a_peer_that_makes_the_call_in_one_piece_is_in_a_different_call() {
    with_object(|object, device, stream, _| {
        let _ = match object.group().rank() {
            0 => object.all_gather(&[], stream),
            _ => object
                .begin_all_gather(stream)
                .and_then(|pending| pending.finish()),
        };
        device.finish_all().unwrap();
        let report = object.check().unwrap_err().to_string();
        assert!(report.contains("is in a different call"), "{report}");
    });
}
