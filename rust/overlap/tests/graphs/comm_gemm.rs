//! A `comm_gemm` context, whose memory grows with its calls.

use std::ffi::c_int;
use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::Once;
use std::sync::mpsc::channel;
use std::time::Duration;

use te_overlap::comm_gemm::{Call, Context, Pattern};
use te_overlap::{Bootstrap, Error, Result, Shape, Tensor};

use crate::nccl::Communicator;
use crate::rank::*;
use crate::threads::{self, Threads};

/// Of a product that is over the first 2 MiB of room.
const MANY_ROWS: usize = 24000 * RANKS;

unsafe extern "C" fn all_gather(
    threads: usize,
    mine: *const u8,
    all: *mut u8,
    bytes: usize,
) -> c_int {
    // SAFETY: the context is this thread's `Threads`, and the ranges have these sizes. `mine` may
    // be a part of `all`, so it is copied first.
    unsafe {
        let mine = from_raw_parts(mine, bytes).to_vec();
        let all = from_raw_parts_mut(all, RANKS * bytes);
        (*(threads as *mut Threads))
            .all_gather(&mine, all)
            .is_err()
            .into()
    }
}

fn on_all_ranks(test: impl Fn(&Rank, &Context) -> Result<()> + Sync) {
    static LOADED: Once = Once::new();
    LOADED.call_once(|| crate::stand_in::load_nccl("graphs"));
    threads::run(RANKS, |threads| {
        let rank = Rank::new(threads).unwrap();
        let communicator = Communicator {
            rank: rank.rank.try_into().unwrap(),
            ranks: RANKS.try_into().unwrap(),
            all_gather,
            context: std::ptr::from_mut(threads) as usize,
        };
        let (device, raw) = (rank.device.clone(), &raw const communicator as usize);
        // SAFETY: the communicator outlives the context.
        let context = unsafe { Context::new(device, Ok(settings()), raw, rank.rank, RANKS) };
        test(&rank, &context.unwrap()).unwrap();
    });
}

/// A call in which every rank has a whole weight, and `b` as its part.
fn call<'a>(rank: &'a Rank, pattern: Pattern, b: Tensor<'a>, d: Tensor<'a>) -> Call<'a> {
    let (m, n, k) = match pattern {
        Pattern::AllGather => (RANKS * COLS, RANKS * b.rows, COLS),
        Pattern::ReduceScatter | Pattern::AllReduce => (COLS, b.rows, RANKS * COLS),
    };
    Call::new(pattern, Shape { m, n, k }, rank.operands(b, d))
}

#[test]
fn each_pattern_replays_among_eager_calls() {
    on_all_ranks(|rank, context| {
        for pattern in [
            Pattern::AllGather,
            Pattern::ReduceScatter,
            Pattern::AllReduce,
        ] {
            let expected = |round| match pattern {
                Pattern::AllGather => product(&gathered(round), rank.rank),
                Pattern::ReduceScatter => slot_of(&sum_of_products(round), rank.rank),
                Pattern::AllReduce => sum_of_products(round),
            };
            let d = rank.zeros(expected(0).len() / COLS)?;
            let rounds = Rounds::new(rank, 0..ROUNDS, DTYPE, d.tensor())?;
            let (input, stream) = (rounds.input.tensor(), rounds.stream());
            let b = match pattern {
                Pattern::AllGather => input.slice(slot(rank.rank))?,
                Pattern::ReduceScatter | Pattern::AllReduce => input,
            };
            let run = || context.run(&rank.gemm, &call(rank, pattern, b, d.tensor()), stream);
            rounds.queue(0, run)?;
            let mut graph = rank.capture(stream, run)?;
            for round in 1..ROUNDS {
                match round % RANKS == rank.rank {
                    true => rounds.queue(round, run)?,
                    false => rounds.queue(round, || graph.replay(stream))?,
                }
            }
            assert!(
                rounds.results()?.into_iter().eq((0..ROUNDS).map(expected)),
                "{pattern:?}"
            );
        }
        Ok(())
    });
}

#[test]
fn growth_is_refused_under_capture_and_parts_no_graph_from_eager_calls() {
    on_all_ranks(|rank, context| {
        let (d, large) = (
            rank.zeros(ROWS)?,
            [rank.zeros(MANY_ROWS)?, rank.zeros(MANY_ROWS)?],
        );
        let rounds = Rounds::new(rank, 0..2, DTYPE, d.tensor())?;
        let stream = rounds.stream();
        let run = |b, d| context.run(&rank.gemm, &call(rank, Pattern::AllReduce, b, d), stream);
        let run_small = || run(rounds.input.tensor(), d.tensor());
        let run_large = || run(large[0].tensor(), large[1].tensor());

        run_small()?;
        let mut graph = rank.capture(stream, run_small)?;
        // The refusal leaves the capture sound.
        rank.capture(stream, || {
            let refusal = run_large().unwrap_err();
            let advises = |text: &str| text.ends_with("once before the capture");
            assert!(
                matches!(&refusal, Error::Invalid(text) if advises(text)),
                "{refusal}"
            );
            run_small()
        })?;
        rounds.queue(0, || graph.replay(stream))?;
        run_large()?;
        match rank.rank {
            0 => rounds.queue(1, || graph.replay(stream))?,
            _ => rounds.queue(1, run_small)?,
        }
        assert!(rounds.results()? == [sum_of_products(0), sum_of_products(1)]);
        rank.capture(stream, run_large).map(drop)
    });
}

/// As with a receive that has been posted, and whose sender first makes the same call.
#[test]
fn growth_waits_for_no_other_stream() {
    on_all_ranks(|rank, context| {
        let sizes = [ROWS, MANY_ROWS, 3 * MANY_ROWS];
        let arrays = sizes.map(|rows| [(); 2].map(|()| rank.zeros(rows).unwrap()));
        let [blocked, own] = [(); 2].map(|()| rank.device.create_stream(0).unwrap());
        let ((release, hold), (report, outcome)) = (channel::<()>(), channel());
        let block = move || _ = report.send(hold.recv_timeout(Duration::from_secs(60)));
        rank.device.call_host(blocked.stream(), Box::new(block))?;
        for [b, d] in &arrays {
            let mut call = call(rank, Pattern::AllReduce, b.tensor(), d.tensor());
            call.operands.accumulate = true;
            context.run(&rank.gemm, &call, own.stream())?;
        }
        rank.device.finish_stream(own.stream())?;
        _ = release.send(());
        assert_eq!(outcome.recv(), Ok(Ok(())));
        Ok(())
    });
}

#[test]
fn a_graph_keeps_the_empty_calls_between_its_own_and_no_earlier_one() {
    on_all_ranks(|rank, context| {
        let d = rank.zeros(ROWS)?;
        let rounds = Rounds::new(rank, 0..2, DTYPE, d.tensor())?;
        let (input, stream) = (rounds.input.tensor(), rounds.stream());
        let run = |rows| {
            let (b, d) = (input.slice(0..rows)?, d.tensor().slice(0..rows)?);
            context.run(&rank.gemm, &call(rank, Pattern::AllReduce, b, d), stream)
        };
        let step = || [ROWS, 0, ROWS].into_iter().try_for_each(run);
        run(ROWS).and(run(0))?;
        let mut graph = rank.capture(stream, step)?;
        rounds.queue(0, step)?;
        match rank.rank {
            0 => rounds.queue(1, || graph.replay(stream))?,
            _ => rounds.queue(1, step)?,
        }
        assert!(rounds.results()? == [sum_of_products(0), sum_of_products(1)]);
        Ok(())
    });
}
