//! Drawn shapes, groups, layouts and options, with dense weights.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use te_overlap::check::{Batch, Exercise, Key, Object, Operation, Spec, Weights};
use te_overlap::{Accumulation, Bootstrap, CpuGemm, DType, Gemm, GemmChoice, Operands};
use te_overlap::{Options, Result, Stream};

use crate::{Rank, threads};

use Operation::{BulkAg, BulkRs, ExternalAg, PipelineRs, RingAg, RingRs};

/// Calls in a row of each operation, each with its own data.
const CALLS: usize = 3;
const MAX_SLOT_ROWS: usize = 39;

#[derive(Clone, Copy, Debug)]
struct Case {
    ranks: usize,
    slot_rows: usize,
    m: usize,
    k: usize,
    dtype: DType,
    transa: bool,
    transb: bool,
    bias: bool,
    accumulate: bool,
    finest: bool,
    multicast: bool,
    own_gemm_stream: bool,
    null_stream: bool,
    /// A bit for each rank that asks for the fused GEMM.
    fused: u8,
}

prop_compose! {
    fn cases()(
        ranks in select(&[1, 2, 3, 4, 6, 8][..]),
        (slot_rows, m, k) in (1..=MAX_SLOT_ROWS, 1..40_usize, 1..40_usize),
        dtype in select(&[DType::Bf16, DType::F16, DType::F32][..]),
        [transa, transb, bias, accumulate] in any::<[bool; 4]>(),
        [finest, multicast, own_gemm_stream, null_stream] in any::<[bool; 4]>(),
    ) -> Case {
        Case { ranks, slot_rows, m, k, dtype, transa, transb, bias, accumulate, finest, multicast, own_gemm_stream, null_stream, fused: 0 }
    }
}

prop_compose! {
    /// Those that the fused GEMM takes, on all ranks or on some.
    fn fused_cases()(
        case in cases(),
        (m, k) in (1..40_usize, 1..20_usize),
        dtype in select(&[DType::Bf16, DType::F16][..]),
        fused in prop_oneof![Just(u8::MAX), any::<u8>()],
    ) -> Case {
        let (transb, accumulate, multicast) = (false, false, false);
        Case { m: 8 * m, k: 8 * k, dtype, transb, accumulate, multicast, fused, ..case }
    }
}

fn all_cases() -> impl Strategy<Value = Case> {
    prop_oneof![2 => cases(), 1 => fused_cases()]
}

/// A GEMM that the fused one must take the place of.
struct Replaced<'a>(&'a CpuGemm);

impl Gemm for Replaced<'_> {
    fn run(&self, _: &Operands, _sms: usize, _: Stream) -> Result<()> {
        panic!("the fused GEMM was not used");
    }

    fn fused_accumulation(&self) -> Option<Accumulation> {
        self.0.fused_accumulation()
    }
}

impl Case {
    fn spec(&self, operation: Operation, slot_rows: usize) -> Spec {
        let (cols, width) = match operation {
            RingRs | PipelineRs => (self.m, self.k),
            _ => (self.k, self.m),
        };
        Spec {
            weights: Weights::Dense,
            transa: self.transa,
            transb: self.transb,
            bias: self.bias,
            accumulate: self.accumulate,
            ..Spec::new(operation, [self.ranks * slot_rows, cols, width], self.dtype)
        }
    }

    /// Calls `operations` in turn at each of `lengths`, on objects with `capacity` rows in a slot. Those
    /// of a `Collective` share one.
    fn check(&self, operations: &[Operation], lengths: [usize; CALLS], capacity: usize) {
        threads::run(self.ranks, |bootstrap| {
            self.check_on_rank(bootstrap, operations, lengths, capacity)
                .unwrap();
        });
    }

    fn check_on_rank(
        &self,
        bootstrap: &mut dyn Bootstrap,
        operations: &[Operation],
        lengths: [usize; CALLS],
        capacity: usize,
    ) -> Result<()> {
        let asks_for_fused = self.fused >> bootstrap.rank() & 1 == 1;
        let rank = Rank::new(bootstrap, |settings| {
            (settings.finest_cuts, settings.multicast) = (self.finest, self.multicast);
            if asks_for_fused {
                settings.gemm = GemmChoice::Fused;
            }
        });
        let mut construct = |operation, cols| {
            let mut options = Options::new(self.ranks * capacity, cols, self.dtype);
            options.gemm_priority = -i32::from(self.own_gemm_stream);
            Object::new(&rank.group, bootstrap, operation, &options)
        };
        let cols = |&operation: &Operation| self.spec(operation, capacity).cols;
        let collective = construct(BulkAg, operations.iter().map(cols).max().unwrap())?;
        let objects = operations.iter().map(|operation| match operation {
            RingAg | RingRs => construct(*operation, cols(operation)),
            _ => Ok(collective.clone()),
        });
        let objects = objects.collect::<Result<Vec<_>>>()?;

        let mut exercises = Vec::new();
        for length in lengths {
            for (&operation, object) in operations.iter().zip(&objects) {
                exercises.push((
                    operation,
                    Exercise::new(object, self.spec(operation, length))?,
                ));
            }
        }

        let device = &**rank.group.device();
        let own_stream = device.create_stream(0)?;
        let stream = if self.null_stream {
            Stream::NULL
        } else {
            own_stream.stream()
        };
        let calls = (0..)
            .zip(&exercises)
            .map(|(seed, (_, exercise))| exercise.call(Key(seed), stream));
        let mut batch = Batch::new(device, calls)?;
        batch.queue(|index, stream| match &exercises[index] {
            (RingAg | RingRs | PipelineRs, exercise) if asks_for_fused && self.ranks > 1 => {
                exercise.queue(&Replaced(&rank.gemm), stream)
            }
            (_, exercise) => exercise.queue(&rank.gemm, stream),
        })?;
        assert_eq!(batch.compare(0)?.first_wrong, None);
        Ok(())
    }

    fn check_at_one_length(&self, operations: &[Operation]) {
        self.check(operations, [self.slot_rows; CALLS], self.slot_rows);
    }
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        // A rank that fails makes its peers wait.
        max_shrink_iters: 0,
        ..Config::with_cases(75)
    })]

    #[test]
    fn all_gather_gemm_is_exact(case in all_cases()) {
        case.check_at_one_length(&[RingAg]);
    }

    #[test]
    fn gemm_reduce_scatter_is_exact_on_both_classes(case in all_cases()) {
        case.check_at_one_length(&[RingRs, PipelineRs]);
    }

    #[test]
    fn the_length_may_change_at_every_call(case in all_cases(), lengths in [const { 1..=MAX_SLOT_ROWS }; CALLS]) {
        case.check(&[RingAg, PipelineRs, BulkRs, BulkAg], lengths, MAX_SLOT_ROWS);
    }

    #[test]
    fn bulk_collectives_are_exact(case in cases()) {
        case.check_at_one_length(&[BulkRs, BulkAg, BulkRs, ExternalAg]);
    }
}
