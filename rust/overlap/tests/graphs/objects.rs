//! The operations of overlap objects.

use std::sync::Arc;
use std::time::Duration;

use te_overlap::AllGather;
use te_overlap::check::Operation::{BulkAg, BulkRs, ExternalAg, PipelineRs, RingAg, RingRs};
use te_overlap::check::{Call, Exercise, Key, Object, Spec};
use te_overlap::{Array, Bootstrap, DType, Gemm, GemmChoice, Group, Operands, Result, Stream};
use te_overlap_device::HostOnly;

use crate::rank::*;
use crate::threads;

/// When a call is captured, and what else changes its streams or steps.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Case {
    FirstCall,
    AfterEagerCall,
    AfterEagerCallWithFusedGemm,
    FirstCallWithGemmStream,
    FirstCallWithMulticast,
    FirstCallOnNeighbourRing,
}

/// One rank in one case.
struct Trial {
    rank: Rank,
    group: Arc<Group>,
    case: Case,
}

fn in_all_cases(test: impl Fn(&Trial, &mut dyn Bootstrap) -> Result<()> + Sync) {
    use Case::*;
    for case in [
        FirstCall,
        AfterEagerCall,
        AfterEagerCallWithFusedGemm,
        FirstCallWithGemmStream,
        FirstCallWithMulticast,
        FirstCallOnNeighbourRing,
    ] {
        println!("{case:?}");
        threads::run(RANKS, |bootstrap| {
            let (rank, mut settings) = (Rank::new(bootstrap).unwrap(), settings());
            settings.multicast = case == FirstCallWithMulticast;
            if case == AfterEagerCallWithFusedGemm {
                (settings.gemm, settings.finest_cuts) = (GemmChoice::Fused, true);
            }
            if case == FirstCallOnNeighbourRing {
                // On so slow a link each slot travels in several ring chunks.
                (settings.all_gather, settings.link_gbps) = (AllGather::Ring, Some(0.01));
            }
            let group = Group::new(rank.device.clone(), settings, rank.rank, RANKS).unwrap();
            let trial = Trial { rank, group, case };
            test(&trial, bootstrap).and(trial.group.check()).unwrap();
        });
    }
}

impl Trial {
    /// An exercise on a new object.
    fn exercise(&self, bootstrap: &mut dyn Bootstrap, spec: Spec) -> Result<Exercise> {
        let mut options = spec.options();
        options.gemm_priority = -i32::from(self.case == Case::FirstCallWithGemmStream);
        Exercise::new(
            &Object::new(&self.group, bootstrap, spec.operation, &options)?,
            spec,
        )
    }

    fn check<'a>(
        &'a self,
        call: impl Fn(Key) -> Result<Call<'a>>,
        queue: impl Fn() -> Result<()>,
    ) -> Result<()> {
        if matches!(
            self.case,
            Case::AfterEagerCall | Case::AfterEagerCallWithFusedGemm
        ) {
            self.rank.check([call(Key(0))], |_, _| queue())?;
        }
        self.rank.check_replays(call, queue)
    }
}

fn check_in_all_cases(spec: Spec) {
    in_all_cases(|trial, bootstrap| {
        let (exercise, stream) = (trial.exercise(bootstrap, spec)?, trial.rank.stream());
        let queue = || exercise.queue(&trial.rank.gemm, stream);
        trial.check(|key| exercise.call(key, stream), queue)
    });
}

#[test]
fn all_gather_gemm() {
    check_in_all_cases(spec(RingAg));
}

#[test]
fn gemm_reduce_scatter_on_both_classes() {
    check_in_all_cases(spec(RingRs));
    check_in_all_cases(spec(PipelineRs));
}

#[test]
fn bulk_all_gather() {
    check_in_all_cases(spec(BulkAg));
}

#[test]
fn bulk_reduce_scatter() {
    check_in_all_cases(spec(BulkRs));
}

#[test]
fn bulk_reduce_scatter_fp8() {
    check_in_all_cases(Spec {
        dtype: DType::E4M3,
        ..spec(BulkRs)
    });
}

/// The other object's streams are in the capture only if that object has been called in it.
#[test]
fn all_gather_after_another_objects_streams() {
    in_all_cases(|trial, bootstrap| {
        let (rank, stream, spec) = (&trial.rank, trial.rank.stream(), spec(ExternalAg));
        let other = trial.exercise(
            bootstrap,
            Spec {
                operation: RingAg,
                ..spec
            },
        )?;
        let object = Object::new(&trial.group, bootstrap, ExternalAg, &spec.options())?;
        let (object, others_streams) = (object.collective(), other.object().streams());
        let slot = Array::zeros(&rank.device, ROWS / RANKS, COLS, DTYPE)?;
        let call = |key| {
            let mut call = Call::new("an all-gather".into(), stream);
            call.input(slot.tensor(), move || {
                spec.values(key, slot_rows(rank.rank), COLS)
            });
            call.output("the buffer", object.buffer(), move || {
                spec.values(key, 0..ROWS, COLS)
            });
            Ok(call)
        };
        trial.check(call, || {
            object.copy_into_buffer(slot.tensor(), true, true, stream)?;
            other.queue(&rank.gemm, stream)?;
            object.all_gather(&others_streams, stream)
        })?;
        trial.check(call, || {
            object.copy_into_buffer(slot.tensor(), true, true, stream)?;
            object.all_gather(&[stream, others_streams[0]], stream)
        })
    });
}

/// Leaves each product in the staging space for a while, where a call out of turn would spoil it.
struct LingeringGemm<'a>(&'a Rank);

impl Gemm for LingeringGemm<'_> {
    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        self.0.gemm.run(operands, sms, stream)?;
        let pause = HostOnly(|| std::thread::sleep(Duration::from_micros(300)));
        // SAFETY: it touches no memory.
        unsafe { self.0.device.launch(&pause, stream) }
    }
}

/// Nothing but the turns at the staging space orders the two streams.
#[test]
fn two_objects_take_turns_at_the_staging_space() {
    in_all_cases(|trial, bootstrap| {
        let (rank, gemm) = (&trial.rank, LingeringGemm(&trial.rank));
        let exercises = [(); 2].map(|()| trial.exercise(bootstrap, spec(RingRs)).unwrap());
        let second_stream = rank.device.create_stream(0)?;
        let streams = [rank.stream(), second_stream.stream()];
        let queue = |index: usize| exercises[index].queue(&gemm, streams[index]);
        // A graph's second call awaits another event than its first.
        let capture = |index| rank.capture(streams[index], || queue(index).and(queue(index)));
        let mut graphs = [capture(0)?, capture(1)?];
        let call =
            |number: usize| exercises[number % 2].call(Key(0).and(number), streams[number % 2]);
        rank.check((0..2 * ROUNDS).map(call), |number, stream| {
            // The rounds have each pair of eager calls and replays.
            let (round, index) = (number / 2, number % 2);
            match round >> index & 1 {
                0 => graphs[index].replay(stream),
                _ => queue(index),
            }
        })
    });
}
