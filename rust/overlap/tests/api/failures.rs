//! Bad calls are refused before anything is queued, and a missing peer never looks like a result.

use std::time::Duration;

use te_overlap::{Bootstrap, Collective, DType, Direction, Error, Operands, Options};
use te_overlap::{Gemm, PointToPoint, Result, Stream};

use crate::{Rank, threads};

#[track_caller]
pub fn refused(outcome: Result<()>, words: &str) {
    let as_expected = matches!(&outcome, Err(Error::Invalid(it)) if it.contains(words));
    assert!(as_expected, "{outcome:?}");
}

#[test]
fn bad_calls_are_refused_by_name_and_leave_the_group_in_step() {
    threads::run(2, |bootstrap| {
        let (rank, options) = (
            Rank::new(bootstrap, |_| ()),
            Options::new(8, 4, DType::Bf16),
        );
        let ring =
            PointToPoint::new(&rank.group, bootstrap, &options, Direction::AllGather).unwrap();
        let object = Collective::new(&rank.group, bootstrap, &options).unwrap();
        let shapes = [(4, 6), (8, 6), (4, 4), (8, 4), (8, 5)];
        let arrays = shapes.map(|(rows, cols)| rank.ones(rows, cols, DType::Bf16));
        let [weight, input, sum, whole, wide] = arrays.each_ref().map(|it| it.tensor());
        let (gemm, stream) = (&rank.gemm, Stream::NULL);
        let good = Operands::new(weight, input, whole);
        let scatter = |change: &dyn Fn(&mut Operands), output| {
            let mut operands = good;
            change(&mut operands);
            object.gemm_reduce_scatter(gemm, &operands, output, stream)
        };

        refused(
            scatter(&|it| it.transa = false, sum),
            "width of 6, and that of A is 4",
        );
        refused(scatter(&|it| it.accumulate = true, sum), "accumulate");
        refused(scatter(&|it| it.gelu = Some(it.d), sum), "GELU");
        refused(scatter(&|it| it.bias = Some(it.a), sum), "4 elements");
        let halves = |it: &mut Operands| it.b = it.b.reinterpret(DType::F16).unwrap();
        refused(scatter(&halves, sum), "A is bf16 and B is fp16");
        refused(scatter(&|_| (), whole), "must be [4, 4]");
        refused(
            scatter(&|_| (), object.slot(0).unwrap()),
            "lies in the communication buffer",
        );
        refused(
            ring.gemm_reduce_scatter(gemm, &good, sum, stream),
            "built for all-gather",
        );
        refused(
            ring.all_gather_gemm(gemm, &good, None, stream),
            "must match the buffer",
        );
        refused(ring.copy_into_buffer(wide, false, true, stream), "[8, 5]");
        refused(ring.slot(2).map(drop), "no slot 2");
        scatter(&|_| (), sum).unwrap();
        assert_eq!(arrays[2].read().unwrap(), [12.0; 16]);
    });
}

#[test]
fn a_peer_that_skips_a_call_is_named_and_the_result_is_nan() {
    threads::run(2, |bootstrap| {
        let rank = Rank::new(bootstrap, |it| {
            it.timeout = Some(Duration::from_millis(200))
        });
        let object =
            Collective::new(&rank.group, bootstrap, &Options::new(2, 4, DType::F32)).unwrap();
        if bootstrap.rank() == 0 {
            let error = object.all_gather(&[], Stream::NULL).unwrap_err();
            assert!(
                error.to_string().contains("rank 1 has not answered"),
                "{error}"
            );
            let values = object.buffer().read(&**rank.group.device()).unwrap();
            assert!(values.iter().all(|it| it.is_nan()));
        }
        bootstrap.all_gather(&[0], &mut [0; 2]).unwrap();
        let late = object.all_gather(&[], Stream::NULL);
        assert!(matches!(late, Err(Error::Failed(_))), "{late:?}");
    });
}

struct Refusing;

impl Gemm for Refusing {
    fn run(&self, _: &Operands, _: usize, _: Stream) -> Result<()> {
        Err(Error::Invalid("no such GEMM".into()))
    }
}

#[test]
fn a_refused_gemm_leaves_the_ranks_in_step_or_fails_the_group() {
    threads::run(3, |bootstrap| {
        let rank = Rank::new(bootstrap, |it| it.finest_cuts = true);
        let options = Options::new(6, 8, DType::F32);
        let ring = PointToPoint::new(&rank.group, bootstrap, &options, Direction::ReduceScatter);
        let (ring, own) = (ring.unwrap(), bootstrap.rank());
        let arrays = [(8, 8), (6, 8), (6, 8), (2, 8)].map(|it| rank.ones(it.0, it.1, DType::F32));
        let [weight, input, product, sum] = arrays.each_ref().map(|it| it.tensor());
        let (operands, device) = (
            Operands::new(weight, input, product),
            &**rank.group.device(),
        );
        let only_on_rank_1: &dyn Gemm = if own == 1 { &Refusing } else { &rank.gemm };

        // No peer needs an all-gather's product.
        for (value, gemm) in [(1.0, &Refusing as &dyn Gemm), (2.0, &rank.gemm)] {
            ring.slot(own).unwrap().write(device, &[value; 16]).unwrap();
            let outcome = ring.all_gather_gemm(gemm, &operands, None, Stream::NULL);
            assert_eq!(outcome.is_err(), value == 1.0);
            assert_eq!(ring.buffer().read(device).unwrap(), [value; 48]);
        }

        let scatter = |gemm| ring.gemm_reduce_scatter(gemm, &operands, sum, Stream::NULL);
        refused(scatter(&Refusing), "no such GEMM");
        assert_eq!(arrays[3].read().unwrap(), [1.0; 16]);
        scatter(&rank.gemm).unwrap();
        assert_eq!(arrays[3].read().unwrap(), [24.0; 16]);
        bootstrap.all_gather(&[0], &mut [0; 3]).unwrap();

        assert!(scatter(only_on_rank_1).is_err());
        assert!(matches!(ring.check(), Err(Error::Failed(it)) if it.contains("different call")));
    });
}

#[test]
fn ranks_that_gather_different_types_of_one_size_fail() {
    threads::run(2, |bootstrap| {
        let rank = Rank::new(bootstrap, |_| ());
        let options = Options::new(4, 8, DType::Bf16);
        let ring = PointToPoint::new(&rank.group, bootstrap, &options, Direction::AllGather);
        let dtype = [DType::Bf16, DType::F16][bootstrap.rank()];
        let arrays = [(8, 8), (4, 8), (4, 8)].map(|it| rank.ones(it.0, it.1, dtype));
        let [weight, input, product] = arrays.each_ref().map(|it| it.tensor());
        let (ring, operands) = (ring.unwrap(), Operands::new(weight, input, product));
        let outcome = ring.all_gather_gemm(&rank.gemm, &operands, None, Stream::NULL);
        assert!(matches!(outcome, Err(Error::Failed(it)) if it.contains("different call")));
        assert!(arrays[2].read().unwrap().iter().all(|it| it.is_nan()));
    });
}

#[test]
fn a_bulk_gemm_may_read_only_the_slots_that_the_collective_leaves_alone() {
    threads::run(2, |bootstrap| {
        let (rank, own) = (Rank::new(bootstrap, |_| ()), bootstrap.rank());
        let options = Options::new(8, 4, DType::F32);
        let object = Collective::new(&rank.group, bootstrap, &options).unwrap();
        let arrays = [(); 2].map(|()| rank.ones(4, 4, DType::F32));
        let [weight, product] = arrays.each_ref().map(|it| it.tensor());
        let reading = |slot| Operands::new(weight, object.slot(slot).unwrap(), product);
        let gather = |it: Operands| object.bulk_all_gather(&rank.gemm, &it, Stream::NULL);
        let scatter = |it: Operands| object.bulk_reduce_scatter(&rank.gemm, &it, Stream::NULL);

        refused(gather(reading(1 - own)), "B lies where the collective");
        refused(scatter(reading(own)), "B lies where the collective");
        let mut side_output = reading(own);
        side_output.gelu = Some(side_output.b);
        refused(gather(side_output), "pre_gelu_out lies in");

        let device = &**rank.group.device();
        object.slot(own).unwrap().write(device, &[2.0; 16]).unwrap();
        gather(reading(own)).unwrap();
        scatter(reading(1 - own)).unwrap();
        assert_eq!(arrays[1].read().unwrap(), [8.0; 16]);
    });
}
