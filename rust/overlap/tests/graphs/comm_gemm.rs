//! A `comm_gemm` context, whose memory grows with its calls.

use std::ffi::c_int;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::Once;
use std::sync::mpsc::channel;
use std::time::Duration;

use te_overlap::check::{self, Key, Layer, Operation, Spec, sum_over_ranks};
use te_overlap::comm_gemm::{Call, Context, Pattern};
use te_overlap::{Array, Bootstrap, Error, Result, Shape, Tensor};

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

/// A GEMM in which every rank has a whole weight, and `b` as its part.
struct Product {
    pattern: Pattern,
    spec: Spec,
    layer: Layer,
    b: Array,
    d: Array,
}

impl Product {
    /// `rows` are those of the gathered input, or of the product that is summed.
    fn new(rank: &Rank, pattern: Pattern, rows: usize) -> Result<Self> {
        let spec = Spec {
            bias: false,
            ..spec(Operation::RingRs)
        };
        let (b_rows, d_rows) = match pattern {
            Pattern::AllGather => (rows / RANKS, rows),
            Pattern::ReduceScatter => (rows, rows / RANKS),
            Pattern::AllReduce => (rows, rows),
        };
        Ok(Self {
            pattern,
            spec,
            layer: Layer::new(&rank.device, rank.rank, &spec, DTYPE)?,
            b: Array::zeros(&rank.device, b_rows, COLS, DTYPE)?,
            d: Array::zeros(&rank.device, d_rows, COLS, DTYPE)?,
        })
    }

    fn call(&self) -> Call<'_> {
        call(&self.layer, self.pattern, self.b.tensor(), self.d.tensor())
    }

    fn run(&self, rank: &Rank, context: &Context) -> Result<()> {
        context.run(&rank.gemm, &self.call(), rank.stream())
    }

    /// The data and the result of a call of `ROWS` rows.
    fn known_answer<'a>(&'a self, rank: &'a Rank, key: Key) -> Result<check::Call<'a>> {
        let mut call = check::Call::new(format!("{:?}", self.pattern), rank.stream());
        let (own, values) = (rank.rank, |key, rows| self.spec.values(key, rows, COLS));
        let sum = move |rows: Range<usize>| {
            let part = |peer| {
                self.layer
                    .product(peer, values(key.and(peer), rows.clone()))
            };
            sum_over_ranks(RANKS, DTYPE, part)
        };
        call.input(self.b.tensor(), move || match self.pattern {
            Pattern::AllGather => values(key, slot_rows(own)),
            _ => values(key.and(own), 0..ROWS),
        });
        call.output("D", self.d.tensor(), move || match self.pattern {
            Pattern::AllGather => self.layer.product(own, values(key, 0..ROWS)),
            Pattern::ReduceScatter => sum(slot_rows(own)),
            Pattern::AllReduce => sum(0..ROWS),
        });
        Ok(call)
    }
}

fn call<'a>(layer: &'a Layer, pattern: Pattern, b: Tensor<'a>, d: Tensor<'a>) -> Call<'a> {
    let (m, n, k) = match pattern {
        Pattern::AllGather => (RANKS * COLS, RANKS * b.rows, COLS),
        Pattern::ReduceScatter | Pattern::AllReduce => (COLS, b.rows, RANKS * COLS),
    };
    Call::new(pattern, Shape { m, n, k }, layer.operands(b, d).unwrap())
}

#[test]
fn each_pattern_replays_among_eager_calls() {
    on_all_ranks(|rank, context| {
        for pattern in [
            Pattern::AllGather,
            Pattern::ReduceScatter,
            Pattern::AllReduce,
        ] {
            let product = Product::new(rank, pattern, ROWS)?;
            let (call, run) = (
                |key| product.known_answer(rank, key),
                || product.run(rank, context),
            );
            rank.check([call(Key(0))], |_, _| run())?;
            rank.check_replays(call, run)?;
        }
        Ok(())
    });
}

#[test]
fn growth_is_refused_under_capture_and_parts_no_graph_from_eager_calls() {
    on_all_ranks(|rank, context| {
        let small = Product::new(rank, Pattern::AllReduce, ROWS)?;
        let large = Product::new(rank, Pattern::AllReduce, MANY_ROWS)?;
        let stream = rank.stream();
        let run_small = || small.run(rank, context);
        let run_large = || large.run(rank, context);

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
        let calls = [0, 1].map(|seed| small.known_answer(rank, Key(seed)));
        rank.check(calls, |round, stream| match (round, rank.rank) {
            (0, _) => graph.replay(stream).and_then(|()| run_large()),
            (_, 0) => graph.replay(stream),
            _ => run_small(),
        })?;
        rank.capture(stream, run_large).map(drop)
    });
}

/// As with a receive that has been posted, and whose sender first makes the same call.
#[test]
fn growth_waits_for_no_other_stream() {
    on_all_ranks(|rank, context| {
        let sizes = [ROWS, MANY_ROWS, 3 * MANY_ROWS];
        let products = sizes.map(|rows| Product::new(rank, Pattern::AllReduce, rows).unwrap());
        let [blocked, own] = [(); 2].map(|()| rank.device.create_stream(0).unwrap());
        let ((release, hold), (report, outcome)) = (channel::<()>(), channel());
        let block = move || _ = report.send(hold.recv_timeout(Duration::from_secs(60)));
        rank.device.call_host(blocked.stream(), Box::new(block))?;
        for product in &products {
            let mut call = product.call();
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
        let (product, stream) = (Product::new(rank, Pattern::AllReduce, ROWS)?, rank.stream());
        let run = |rows| {
            let [b, d] = [&product.b, &product.d].map(|array| array.tensor().slice(0..rows));
            let call = call(&product.layer, Pattern::AllReduce, b?, d?);
            context.run(&rank.gemm, &call, stream)
        };
        let step = || [ROWS, 0, ROWS].into_iter().try_for_each(run);
        run(ROWS).and(run(0))?;
        let mut graph = rank.capture(stream, step)?;
        let calls = [0, 1].map(|seed| product.known_answer(rank, Key(seed)));
        rank.check(calls, |round, stream| match (round, rank.rank) {
            (1, 0) => graph.replay(stream),
            _ => step(),
        })
    });
}
