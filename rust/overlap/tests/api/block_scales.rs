//! Block scales that are copied in with a slot, at lengths that change.

use std::cell::RefCell;

use te_overlap::{
    Array, Bootstrap, BufferShape, DType, Direction, Operands, Options, PointToPoint,
};
use te_overlap::{CpuGemm, Gemm, Result, Scaling, Stream, Tensor};

use crate::{Rank, threads};

const RANKS: usize = 3;
/// Two blocks.
const K: usize = 256;
const M: usize = 8;

/// `elements` with 1D scales, of which `count` start at those of `scales`.
fn block_scaled<'a>(elements: &'a Array, scales: Tensor<'a>, count: usize) -> Tensor<'a> {
    let mut raw = *elements.tensor();
    raw.scaling = Scaling::Block1d;
    (raw.rowwise.scale_inv, raw.rowwise.scales) = (scales.rowwise.data, count);
    // SAFETY: both borrows last as long, and the callers' `scales` have room for `count`.
    unsafe { Tensor::from_raw(raw) }
}

/// Notes the rows of each GEMM.
struct NotingRows<'a>(&'a CpuGemm, RefCell<Vec<usize>>);

impl Gemm for NotingRows<'_> {
    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        self.1.borrow_mut().push(operands.d.rows);
        self.0.run(operands, sms, stream)
    }
}

fn gather_at_each_length(bootstrap: &mut dyn Bootstrap, finest_cuts: bool) -> Result<()> {
    let rank = Rank::new(bootstrap, |settings| settings.finest_cuts = finest_cuts);
    let (me, gemm) = (bootstrap.rank(), NotingRows(&rank.gemm, RefCell::default()));
    let (device, options) = (
        rank.group.device(),
        Options::new(RANKS * 32, K, DType::Byte),
    );
    let ring = PointToPoint::new(&rank.group, bootstrap, &options, Direction::AllGather)?;
    let (weight, weight_scales) = (rank.ones(M, K, DType::E4M3), rank.ones(2, M, DType::F32));
    let a = block_scaled(&weight, weight_scales.tensor(), 2 * M);
    for length in [16, 32, 8] {
        // Among all ranks' rows, row r is scaled by r in its first block and by 1000 in its second.
        let first_blocks = (me * length..(me + 1) * length).map(|row| row as f32);
        let scales: Vec<_> = first_blocks.chain(vec![1000.0; length]).collect();
        let scales = Array::new(device, 2, length, DType::F32, &scales)?;
        let shard = rank.ones(length, K, DType::E4M3);
        let source = block_scaled(&shard, scales.tensor(), 2 * length);

        let mut shape = BufferShape::new(RANKS * length, K, DType::Byte);
        shape.scale_bytes = 4;
        ring.set_shape(shape)?;
        let refusal = ring.copy_into_buffer(source, true, true, Stream::NULL);
        assert!(refusal.is_err_and(|error| error.to_string().contains("bytes of scales")));
        shape.scale_bytes = 2 * length * size_of::<f32>();
        ring.set_shape(shape)?;
        ring.copy_into_buffer(source, true, true, Stream::NULL)?;

        let b = block_scaled(&shard, ring.scales().slice(me..me + 1)?, 2 * length);
        let d = Array::zeros(device, RANKS * length, M, DType::F32)?;
        ring.all_gather_gemm(&gemm, &Operands::new(a, b, d.tensor()), None, Stream::NULL)?;
        let expected = (0..RANKS * length).flat_map(|row| [128.0 * (row as f32 + 1000.0); M]);
        assert_eq!(d.read()?, Vec::from_iter(expected));
        // A GEMM takes several such small slots, or with the finest cuts half of one, but 8 rows or more.
        let most_rows = gemm.1.take().into_iter().max().unwrap();
        match finest_cuts {
            true => assert_eq!(most_rows, 8.max(length / 2)),
            false => assert!(most_rows > length, "{most_rows} rows"),
        }
    }
    Ok(())
}

#[test]
fn every_row_is_multiplied_by_its_owners_scales() {
    for finest_cuts in [false, true] {
        threads::run(RANKS, |bootstrap| {
            gather_at_each_length(bootstrap, finest_cuts).unwrap()
        });
    }
}
