//! Bad calls are refused before anything is queued, and a missing peer never looks like a result.

use std::time::Duration;

use te_overlap::{Bootstrap, Collective, DType, Direction, Error, Operands, Options};
use te_overlap::{PointToPoint, Result, Stream};

use crate::{Rank, threads};

#[track_caller]
fn refused(outcome: Result<()>, words: &str) {
    let as_expected = matches!(&outcome, Err(Error::Invalid(it)) if it.contains(words));
    assert!(as_expected, "{outcome:?}");
}

#[test]
fn bad_calls_on_one_rank_leave_the_group_in_step() {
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

        if bootstrap.rank() == 1 {
            refused(scatter(&|it| it.transa = false, sum), "contract 4 with 6");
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
        }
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
