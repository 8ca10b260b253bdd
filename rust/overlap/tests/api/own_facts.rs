//! What concerns one rank alone may differ between the ranks, and what they share may not.

use te_overlap::{Array, Bootstrap, Collective, DType, Direction, Error, Operands, Options};
use te_overlap::{PointToPoint, Stream};
use te_overlap_plan::{Operation, Plan, Problem};

use crate::{Rank, threads};

/// The link holds up the first rank, and its own GEMM the second.
#[test]
fn ranks_with_different_contracted_widths_sum_exactly() {
    const WIDTHS: [usize; 2] = [1, 2048];
    const LINK_GBPS: f64 = 0.15;
    let (rows, cols) = (1024, 128);
    threads::run(2, |bootstrap| {
        let rank = Rank::new(bootstrap, |settings| settings.link_gbps = Some(LINK_GBPS));
        let k = WIDTHS[bootstrap.rank()];

        // Left to themselves, the ranks would choose different protocols.
        let hardware = te_overlap_plan::Hardware::host(1).with_link_gbps(LINK_GBPS);
        let alone = Problem {
            row_bytes: 4 * cols,
            operand_bytes: 4,
            ..Problem::bf16(Operation::GemmScatter, bootstrap.rank(), 2, rows, cols, k)
        };
        let has_tail = Plan::best(&alone, &hardware).schedule.tail_rows() > 0;
        assert_eq!(has_tail, k == WIDTHS[0]);

        let options = Options::new(rows, cols, DType::F32);
        let object = Collective::new(&rank.group, bootstrap, &options).unwrap();
        let [a, b] = [cols, rows].map(|outer| rank.ones(outer, k, DType::F32));
        let sum = Array::zeros(rank.group.device(), rows / 2, cols, DType::F32).unwrap();
        let operands = Operands::new(a.tensor(), b.tensor(), object.buffer());
        let outcome = object.gemm_reduce_scatter(&rank.gemm, &operands, sum.tensor(), Stream::NULL);
        assert_eq!(outcome, Ok(()));
        assert!(sum.read().unwrap().iter().all(|&value| value == 2049.0));
    });
}

#[test]
fn ranks_that_copy_in_different_lengths_are_reported() {
    threads::run(2, |bootstrap| {
        let (rank, slot_rows) = (Rank::new(bootstrap, |_| ()), 2 + bootstrap.rank());
        let options = Options::new(8, 4, DType::F32);
        let ring =
            PointToPoint::new(&rank.group, bootstrap, &options, Direction::AllGather).unwrap();
        let [a, b, d] = [4, slot_rows, 2 * slot_rows].map(|rows| rank.ones(rows, 4, DType::F32));
        ring.copy_into_buffer(b.tensor(), true, true, Stream::NULL)
            .unwrap();
        let operands = Operands::new(a.tensor(), b.tensor(), d.tensor());
        let outcome = ring.all_gather_gemm(&rank.gemm, &operands, None, Stream::NULL);
        let reported = matches!(&outcome, Err(Error::Failed(it)) if it.contains("different call"));
        assert!(reported, "{outcome:?}");
        assert!(d.read().unwrap().iter().all(|value| value.is_nan()));
    });
}
