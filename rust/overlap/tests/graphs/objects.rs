//! The operations of overlap objects.

use std::sync::Arc;
use std::time::Duration;

use te_overlap::low_level::AllGather;
use te_overlap::{Array, Bootstrap, Collective, Core, DType, Direction, Gemm, Group, Operands};
use te_overlap::{GemmChoice, Options, PointToPoint, Result, Stream, Tensor};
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
    fn options(&self, dtype: DType) -> Options {
        let mut options = Options::new(ROWS, COLS, dtype);
        options.gemm_priority = -i32::from(self.case == Case::FirstCallWithGemmStream);
        options
    }

    fn point_to_point(
        &self,
        bootstrap: &mut dyn Bootstrap,
        direction: Direction,
    ) -> Result<PointToPoint> {
        PointToPoint::new(&self.group, bootstrap, &self.options(DTYPE), direction)
    }

    fn collective(&self, bootstrap: &mut dyn Bootstrap, dtype: DType) -> Result<Collective> {
        Collective::new(&self.group, bootstrap, &self.options(dtype))
    }

    /// Queues a copy of this rank's slot of `input` to the same slot of the object's buffer.
    fn fill_slot(&self, object: &Core, input: Tensor, stream: Stream) -> Result<()> {
        object.copy_into_buffer(input.slice(slot(self.rank.rank))?, true, true, stream)
    }

    /// Captures `call`, which takes an input of `dtype` to `result`, and replays it among eager
    /// calls. In each round one rank calls eagerly while the others replay.
    fn check(
        &self,
        dtype: DType,
        result: Tensor,
        call: impl Fn(Tensor, Stream) -> Result<()>,
        expected: impl Fn(usize) -> Vec<f32>,
    ) -> Result<()> {
        let rounds = Rounds::new(&self.rank, 0..ROUNDS, dtype, result)?;
        let stream = rounds.stream();
        let call = || call(rounds.input.tensor(), stream);
        if matches!(
            self.case,
            Case::AfterEagerCall | Case::AfterEagerCallWithFusedGemm
        ) {
            rounds.queue(ROUNDS - 1, call)?;
        }
        let mut graph = self.rank.capture(stream, call)?;
        for round in 0..ROUNDS {
            match round % RANKS == self.rank.rank {
                true => rounds.queue(round, call)?,
                false => rounds.queue(round, || graph.replay(stream))?,
            }
        }
        for (round, values) in rounds.results()?.into_iter().enumerate() {
            assert!(values == expected(round), "{:?}, round {round}", self.case);
        }
        Ok(())
    }
}

#[test]
fn all_gather_gemm() {
    in_all_cases(|trial, bootstrap| {
        let (rank, object) = (
            &trial.rank,
            trial.point_to_point(bootstrap, Direction::AllGather)?,
        );
        let both = rank.zeros(2 * ROWS)?;
        let (d, copy) = (
            both.tensor().slice(0..ROWS)?,
            both.tensor().slice(ROWS..2 * ROWS)?,
        );
        let call = |input: Tensor, stream: Stream| {
            trial.fill_slot(&object, input, stream)?;
            let operands = rank.operands(object.buffer(), d);
            object.all_gather_gemm(&rank.gemm, &operands, Some(copy), stream)
        };
        let expected = |round| [product(&gathered(round), rank.rank), gathered(round)].concat();
        trial.check(DTYPE, both.tensor(), call, expected)
    });
}

#[test]
fn gemm_reduce_scatter_on_both_classes() {
    in_all_cases(|trial, bootstrap| {
        let (rank, output) = (&trial.rank, trial.rank.zeros(ROWS / RANKS)?);
        let ring = trial.point_to_point(bootstrap, Direction::ReduceScatter)?;
        let pipeline = trial.collective(bootstrap, DTYPE)?;
        for object in [&*ring, &*pipeline] {
            let call = |input: Tensor, stream: Stream| {
                let operands = rank.operands(input, object.buffer());
                object.gemm_reduce_scatter(&rank.gemm, &operands, output.tensor(), stream)
            };
            let expected = |round| slot_of(&sum_of_products(round), rank.rank);
            trial.check(DTYPE, output.tensor(), call, expected)?;
        }
        Ok(())
    });
}

#[test]
fn bulk_all_gather() {
    in_all_cases(|trial, bootstrap| {
        let (rank, object) = (&trial.rank, trial.collective(bootstrap, DTYPE)?);
        let d = rank.zeros(ROWS)?;
        let call = |input: Tensor, stream: Stream| {
            trial.fill_slot(&object, input, stream)?;
            object.bulk_all_gather(&rank.gemm, &rank.operands(input, d.tensor()), stream)
        };
        trial.check(DTYPE, object.buffer(), call, gathered)?;
        let side_product = |round| product(&input(rank.rank, round), rank.rank);
        trial.check(DTYPE, d.tensor(), call, side_product)
    });
}

#[test]
fn bulk_reduce_scatter() {
    in_all_cases(|trial, bootstrap| {
        let (rank, object) = (&trial.rank, trial.collective(bootstrap, DTYPE)?);
        let d = rank.zeros(ROWS)?;
        let call = |input: Tensor, stream: Stream| {
            object.copy_into_buffer(input, false, true, stream)?;
            object.bulk_reduce_scatter(&rank.gemm, &rank.operands(input, d.tensor()), stream)
        };
        let expected = |round| slot_of(&sum_over_ranks(|peer| input(peer, round)), rank.rank);
        trial.check(DTYPE, object.slot(rank.rank)?, call, expected)
    });
}

#[test]
fn bulk_reduce_scatter_fp8() {
    in_all_cases(|trial, bootstrap| {
        let (rank, object) = (&trial.rank, trial.collective(bootstrap, DType::E4M3)?);
        let scale_of = |rank: usize| rank as f32 + 2.0;
        let scale = Array::new(&rank.device, 1, 1, DType::F32, &[scale_of(rank.rank)])?;
        let output = Array::zeros(&rank.device, ROWS / RANKS, COLS, DType::Bf16)?;
        let (b, d) = (rank.zeros(ROWS)?, rank.zeros(ROWS)?);
        let call = |input: Tensor, stream: Stream| {
            object.copy_into_buffer(input, false, true, stream)?;
            let operands = rank.operands(b.tensor(), d.tensor());
            let parts = object.buffer().with_scale_inv(scale.tensor())?;
            object.bulk_reduce_scatter_fp8(&rank.gemm, &operands, parts, output.tensor(), stream)
        };
        let expected = |round| {
            let scaled = |peer| {
                input(peer, round)
                    .iter()
                    .map(|value| value * scale_of(peer))
                    .collect()
            };
            slot_of(&sum_over_ranks(scaled), rank.rank)
        };
        trial.check(DType::E4M3, output.tensor(), call, expected)
    });
}

/// The other object's streams are in the capture only if that object has been called in it.
#[test]
fn all_gather_after_another_objects_streams() {
    in_all_cases(|trial, bootstrap| {
        let (rank, d) = (&trial.rank, trial.rank.zeros(ROWS)?);
        let other = trial.point_to_point(bootstrap, Direction::AllGather)?;
        let object = trial.collective(bootstrap, DTYPE)?;
        let after_a_call = |input: Tensor, stream: Stream| {
            trial.fill_slot(&object, input, stream)?;
            let operands = rank.operands(other.buffer(), d.tensor());
            other.all_gather_gemm(&rank.gemm, &operands, None, stream)?;
            object.all_gather(&other.streams(), stream)
        };
        trial.check(DTYPE, object.buffer(), after_a_call, gathered)?;
        let after_no_call = |input: Tensor, stream: Stream| {
            trial.fill_slot(&object, input, stream)?;
            object.all_gather(&[stream, other.streams()[0]], stream)
        };
        trial.check(DTYPE, object.buffer(), after_no_call, gathered)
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
        let mut object = || trial.point_to_point(bootstrap, Direction::ReduceScatter);
        let objects = [object()?, object()?];
        let outputs = [rank.zeros(ROWS / RANKS)?, rank.zeros(ROWS / RANKS)?];
        let inputs = [0..ROUNDS, ROUNDS..2 * ROUNDS];
        let rounds =
            |index: usize| Rounds::new(rank, inputs[index].clone(), DTYPE, outputs[index].tensor());
        let rounds = [rounds(0)?, rounds(1)?];
        let call = |index: usize| {
            let (object, rounds) = (&objects[index], &rounds[index]);
            let operands = rank.operands(rounds.input.tensor(), object.buffer());
            object.gemm_reduce_scatter(&gemm, &operands, outputs[index].tensor(), rounds.stream())
        };
        // A graph's second call awaits another event than its first.
        let capture =
            |index: usize| rank.capture(rounds[index].stream(), || call(index).and(call(index)));
        let mut graphs = [capture(0)?, capture(1)?];
        for round in 0..ROUNDS {
            for (index, graph) in graphs.iter_mut().enumerate() {
                // The rounds have each pair of eager calls and replays.
                match round >> index & 1 {
                    0 => rounds[index].queue(round, || graph.replay(rounds[index].stream()))?,
                    _ => rounds[index].queue(round, || call(index))?,
                }
            }
        }
        for (rounds, inputs) in rounds.iter().zip(inputs.clone()) {
            let expected = inputs.map(|round| slot_of(&sum_of_products(round), rank.rank));
            assert!(
                rounds.results()?.into_iter().eq(expected),
                "{:?}",
                trial.case
            );
        }
        Ok(())
    });
}
