//! What the fused GEMM must leave as it is with library GEMMs.

use std::time::Duration;

use te_overlap::{
    Bootstrap, DType, Direction, GemmChoice, Operands, Options, PointToPoint, Stream,
};

use crate::{Rank, threads};

const WIDTH: usize = 256;

fn ring(bootstrap: &mut dyn Bootstrap, direction: Direction) -> (Rank, PointToPoint) {
    let rank = Rank::new(bootstrap, |settings| {
        (settings.gemm, settings.finest_cuts) = (GemmChoice::Fused, true);
    });
    let options = Options::new(2, WIDTH, DType::Bf16);
    let object = PointToPoint::new(&rank.group, bootstrap, &options, direction).unwrap();
    (rank, object)
}

#[test]
fn a_sum_may_replace_the_rows_of_b() {
    threads::run(2, |bootstrap| {
        let ((rank, object), own) = (ring(bootstrap, Direction::ReduceScatter), bootstrap.rank());
        let [a, b, d] = [WIDTH, 2, 2].map(|rows| rank.ones(rows, WIDTH, DType::Bf16));
        let operands = Operands::new(a.tensor(), b.tensor(), d.tensor());
        let sum = b.tensor().slice(own..own + 1).unwrap();
        (object.gemm_reduce_scatter(&rank.gemm, &operands, sum, Stream::NULL)).unwrap();
        assert_eq!(sum.read(&**rank.group.device()).unwrap(), [512.0; WIDTH]);
    });
}

/// The late peer makes both kernels give up.
#[test]
fn gathers_of_one_object_may_be_on_two_streams() {
    threads::run(2, |bootstrap| {
        let (rank, object) = ring(bootstrap, Direction::AllGather);
        let [a, slot, first, second] =
            [WIDTH, 1, 2, 2].map(|rows| rank.ones(rows, WIDTH, DType::Bf16));
        let streams = [(); 2].map(|()| rank.group.device().create_stream(0).unwrap());
        (object.copy_into_buffer(slot.tensor(), true, true, Stream::NULL)).unwrap();
        if bootstrap.rank() == 1 {
            std::thread::sleep(Duration::from_millis(300));
        }
        for (d, stream) in [&first, &second].into_iter().zip(&streams) {
            let operands = Operands::new(a.tensor(), slot.tensor(), d.tensor());
            (object.all_gather_gemm(&rank.gemm, &operands, None, stream.stream())).unwrap();
        }
        for d in [first, second] {
            assert_eq!(d.read().unwrap(), [256.0; 2 * WIDTH]);
        }
    });
}
