//! Drawn shapes, groups, layouts and options, against a dense reference.

use std::array::from_fn;
use std::ops::Range;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use te_overlap::{
    Accumulation, BufferShape, CpuGemm, Gemm, GemmChoice, OwnedStream, Result, Stream, Tensor,
};
use te_overlap::{Array, Bootstrap, Collective, DType, Direction, Operands, Options, PointToPoint};

use crate::{Rank, threads};

/// Calls in a row on one object, each with its own data.
const CALLS: usize = 3;
const LARGEST_BLOCK: usize = 39;

#[derive(Clone, Debug, PartialEq)]
struct Matrix {
    cols: usize,
    values: Vec<f32>,
}

impl Matrix {
    fn from(rows: usize, cols: usize, at: impl Fn(usize, usize) -> f32) -> Self {
        let values = (0..rows * cols)
            .map(|it| at(it / cols, it % cols))
            .collect();
        Self { cols, values }
    }

    /// Integers from -2 to 2, whose products here are exact in fp32.
    fn seeded(seed: [usize; 3], rows: usize, cols: usize) -> Self {
        let mix = |sum: usize, it: &usize| (sum + it).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 7;
        let hash = |row, col| seed.iter().chain(&[row, col, 0]).fold(1, mix) >> 24;
        Self::from(rows, cols, |row, col| (hash(row, col) % 5) as f32 - 2.0)
    }

    fn rows(&self) -> usize {
        self.values.len() / self.cols
    }

    fn at(&self, row: usize, col: usize) -> f32 {
        self.values[row * self.cols + col]
    }

    fn slice(&self, rows: Range<usize>) -> Self {
        Self::from(rows.len(), self.cols, |row, col| {
            self.at(rows.start + row, col)
        })
    }

    fn transposed_if(self, transposed: bool) -> Self {
        match transposed {
            true => Self::from(self.cols, self.rows(), |row, col| self.at(col, row)),
            false => self,
        }
    }

    fn plus(self, other: Self) -> Self {
        Self::from(self.rows(), self.cols, |row, col| {
            self.at(row, col) + other.at(row, col)
        })
    }

    fn rounded(mut self, dtype: DType) -> Vec<f32> {
        let mut bytes = vec![0; self.values.len() * dtype.size()];
        dtype.encode(&self.values, &mut bytes);
        dtype.decode(&bytes, &mut self.values);
        self.values
    }
}

#[derive(Clone, Copy, Debug)]
struct Case {
    ranks: usize,
    block: usize,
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
        (block, m, k) in (1..40_usize, 1..40_usize, 1..40_usize),
        dtype in select(&[DType::Bf16, DType::F16, DType::F32][..]),
        [transa, transb, bias, accumulate] in any::<[bool; 4]>(),
        [finest, multicast, own_gemm_stream, null_stream] in any::<[bool; 4]>(),
    ) -> Case {
        Case { ranks, block, m, k, dtype, transa, transb, bias, accumulate, finest, multicast, own_gemm_stream, null_stream, fused: 0 }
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

impl Case {
    fn n(&self) -> usize {
        self.ranks * self.block
    }

    fn slot(&self, rank: usize) -> Range<usize> {
        rank * self.block..(rank + 1) * self.block
    }

    fn weight(&self, rank: usize) -> Matrix {
        Matrix::seeded([0, rank, 0], self.m, self.k)
    }

    fn bias(&self, rank: usize) -> Matrix {
        Matrix::seeded([1, rank, 0], 1, self.m)
    }

    fn input(&self, rank: usize, call: usize) -> Matrix {
        Matrix::seeded([2, rank, call], self.n(), self.k)
    }

    fn product(&self, rank: usize, input: &Matrix) -> Matrix {
        let (weight, bias) = (self.weight(rank), self.bias(rank));
        let exact = Matrix::from(input.rows(), self.m, |row, col| {
            let terms = (0..self.k).map(|it| input.at(row, it) * weight.at(col, it));
            terms.sum::<f32>() + f32::from(self.bias) * bias.at(0, col)
        });
        let (cols, values) = (self.m, exact.rounded(self.dtype));
        Matrix { cols, values }
    }

    /// `rank`'s rows of the sum of all parts.
    fn sum(&self, rank: usize, part: impl Fn(usize) -> Matrix) -> Vec<f32> {
        let parts = (0..self.ranks).map(|it| part(it).slice(self.slot(rank)));
        parts.reduce(Matrix::plus).unwrap().rounded(self.dtype)
    }

    fn options(&self, cols: usize) -> Options {
        let mut options = Options::new(self.n(), cols, self.dtype);
        options.gemm_priority = -i32::from(self.own_gemm_stream);
        options
    }

    fn run(self, work: impl Fn(&Bench, &mut dyn Bootstrap) -> Result<()> + Sync) {
        threads::run(self.ranks, |bootstrap| {
            let rank = Rank::new(bootstrap, |it| {
                (it.finest_cuts, it.multicast) = (self.finest, self.multicast);
                if self.fused >> bootstrap.rank() & 1 == 1 {
                    it.gemm = GemmChoice::Fused;
                }
            });
            let (me, stream) = (
                bootstrap.rank(),
                rank.group.device().create_stream(0).unwrap(),
            );
            let weight = upload(
                &rank,
                self.dtype,
                &self.weight(me).transposed_if(!self.transa),
            );
            let bias = upload(&rank, self.dtype, &self.bias(me));
            let bench = Bench {
                case: self,
                me,
                weight,
                bias,
                stream,
                rank,
            };
            work(&bench, bootstrap).unwrap();
        });
    }
}

fn upload(rank: &Rank, dtype: DType, matrix: &Matrix) -> Array {
    Array::new(
        rank.group.device(),
        matrix.rows(),
        matrix.cols,
        dtype,
        &matrix.values,
    )
    .unwrap()
}

/// A GEMM that the fused one must take the place of, if the rank has asked for that.
struct Replaceable<'a> {
    gemm: &'a CpuGemm,
    is_replaced: bool,
}

impl Gemm for Replaceable<'_> {
    fn run(&self, operands: &Operands, sms: usize, stream: Stream) -> Result<()> {
        assert!(!self.is_replaced, "the fused GEMM was not used");
        self.gemm.run(operands, sms, stream)
    }

    fn fused_accumulation(&self) -> Option<Accumulation> {
        self.gemm.fused_accumulation()
    }
}

/// One rank's part of a case.
struct Bench {
    case: Case,
    me: usize,
    weight: Array,
    bias: Array,
    stream: OwnedStream,
    rank: Rank,
}

impl Bench {
    fn replaceable_gemm(&self) -> Replaceable<'_> {
        Replaceable {
            gemm: &self.rank.gemm,
            is_replaced: self.case.ranks > 1 && self.rank.group.gemm_choice() == GemmChoice::Fused,
        }
    }

    fn stream(&self) -> Stream<'_> {
        if self.case.null_stream {
            Stream::NULL
        } else {
            self.stream.stream()
        }
    }

    /// An array for each call, made beforehand so that the host does not wait between calls.
    fn each(&self, matrix: impl Fn(usize) -> Matrix) -> [Array; CALLS] {
        from_fn(|call| upload(&self.rank, self.case.dtype, &matrix(call)))
    }

    fn ones(&self, rows: usize, cols: usize) -> [Array; CALLS] {
        self.each(|_| Matrix::from(rows, cols, |_, _| 1.0))
    }

    fn operands<'a>(&'a self, b: Tensor<'a>, d: Tensor<'a>) -> Operands<'a> {
        let mut operands = Operands::new(self.weight.tensor(), b, d);
        (operands.transa, operands.transb) = (self.case.transa, self.case.transb);
        operands.bias = self.case.bias.then(|| self.bias.tensor());
        operands
    }
}

fn all_gather_gemm(bench: &Bench, bootstrap: &mut dyn Bootstrap) -> Result<()> {
    let (case, me, stream) = (&bench.case, bench.me, bench.stream());
    let object = PointToPoint::new(
        &bench.rank.group,
        bootstrap,
        &case.options(case.k),
        Direction::AllGather,
    )?;
    let slot = |rank, call| {
        case.input(0, call)
            .slice(case.slot(rank))
            .transposed_if(case.transb)
    };
    let inputs = bench.each(|call| slot(me, call));
    let (outputs, copies) = (bench.ones(case.n(), case.m), bench.ones(case.n(), case.k));
    for call in 0..CALLS {
        object.copy_into_buffer(inputs[call].tensor(), true, true, stream)?;
        let mut operands = bench.operands(inputs[call].tensor(), outputs[call].tensor());
        operands.accumulate = case.accumulate;
        object.all_gather_gemm(
            &bench.replaceable_gemm(),
            &operands,
            Some(copies[call].tensor()),
            stream,
        )?;
    }
    for call in 0..CALLS {
        let before = Matrix::from(case.n(), case.m, |_, _| case.accumulate.into());
        let product = case.product(me, &case.input(0, call)).plus(before);
        assert_eq!(outputs[call].read()?, product.values);
        let slots: Vec<_> = (0..case.ranks)
            .flat_map(|it| slot(it, call).values)
            .collect();
        assert_eq!(copies[call].read()?, slots);
    }
    Ok(())
}

fn gemm_reduce_scatter(bench: &Bench, bootstrap: &mut dyn Bootstrap) -> Result<()> {
    let (case, me, group) = (&bench.case, bench.me, &bench.rank.group);
    let ring = PointToPoint::new(
        group,
        bootstrap,
        &case.options(case.m),
        Direction::ReduceScatter,
    )?;
    let pipeline = Collective::new(group, bootstrap, &case.options(case.m))?;
    let inputs = bench.each(|call| case.input(me, call).transposed_if(case.transb));
    for object in [&*ring, &*pipeline] {
        let outputs = bench.ones(case.block, case.m);
        for (input, output) in inputs.iter().zip(&outputs) {
            let operands = bench.operands(input.tensor(), object.buffer());
            object.gemm_reduce_scatter(
                &bench.replaceable_gemm(),
                &operands,
                output.tensor(),
                bench.stream(),
            )?;
        }
        for (call, output) in outputs.iter().enumerate() {
            assert_eq!(
                output.read()?,
                case.sum(me, |it| case.product(it, &case.input(it, call)))
            );
        }
    }
    Ok(())
}

/// A sum in place, and then an all-gather of it in either way, make an all-reduce.
fn bulk(bench: &Bench, bootstrap: &mut dyn Bootstrap) -> Result<()> {
    let (case, me, stream, gemm) = (&bench.case, bench.me, bench.stream(), &bench.rank.gemm);
    let object = Collective::new(&bench.rank.group, bootstrap, &case.options(case.k))?;
    let parts = bench.each(|call| case.input(me, call));
    let inputs = bench.each(|call| case.input(me, call).transposed_if(case.transb));
    let outputs = bench.ones(case.n(), case.m);
    for call in 0..CALLS {
        let operands = bench.operands(inputs[call].tensor(), outputs[call].tensor());
        object.copy_into_buffer(parts[call].tensor(), false, true, stream)?;
        object.bulk_reduce_scatter(gemm, &operands, stream)?;
        match call % 2 {
            0 => object.bulk_all_gather(gemm, &operands, stream)?,
            _ => object.all_gather(&[stream], stream)?,
        }
        let sums = (0..case.ranks).flat_map(|rank| case.sum(rank, |it| case.input(it, call)));
        assert_eq!(
            object.buffer().read(&**object.group().device())?,
            Vec::from_iter(sums)
        );
        assert_eq!(
            outputs[call].read()?,
            case.product(me, &case.input(me, call)).values
        );
    }
    Ok(())
}

/// Every operation at each of `blocks` rows a rank, on objects that were made for the most.
fn changing_lengths(
    bench: &Bench,
    bootstrap: &mut dyn Bootstrap,
    blocks: [usize; CALLS],
) -> Result<()> {
    let (me, stream, gemm, group) = (
        bench.me,
        bench.stream(),
        &bench.rank.gemm,
        &bench.rank.group,
    );
    let with_block = |block| Case {
        block,
        ..bench.case
    };
    let (cases, largest) = (blocks.map(with_block), with_block(LARGEST_BLOCK));
    let ring = PointToPoint::new(
        group,
        bootstrap,
        &largest.options(largest.k),
        Direction::AllGather,
    )?;
    let collective = Collective::new(group, bootstrap, &largest.options(largest.m.max(largest.k)))?;
    let as_b = |matrix: Matrix| matrix.transposed_if(largest.transb);
    let zeros = |rows, cols| Matrix::from(rows, cols, |_, _| 0.0);
    let slots = bench.each(|call| as_b(cases[call].input(0, call).slice(cases[call].slot(me))));
    let inputs = bench.each(|call| as_b(cases[call].input(me, call)));
    let parts = bench.each(|call| cases[call].input(me, call));
    let [gathered, beside] = [(); 2].map(|()| bench.each(|call| zeros(cases[call].n(), largest.m)));
    let scattered = bench.each(|call| zeros(blocks[call], largest.m));
    for (call, case) in cases.iter().enumerate() {
        let (slot, input) = (slots[call].tensor(), inputs[call].tensor());
        ring.copy_into_buffer(slot, true, true, stream)?;
        ring.all_gather_gemm(
            gemm,
            &bench.operands(slot, gathered[call].tensor()),
            None,
            stream,
        )?;
        let operands = bench.operands(input, beside[call].tensor());
        collective.gemm_reduce_scatter(gemm, &operands, scattered[call].tensor(), stream)?;
        collective.set_shape(BufferShape::new(case.n(), case.k, case.dtype))?;
        collective.copy_into_buffer(parts[call].tensor(), false, true, stream)?;
        collective.bulk_reduce_scatter(gemm, &operands, stream)?;
        collective.bulk_all_gather(gemm, &operands, stream)?;
    }
    for (call, case) in cases.iter().enumerate() {
        assert_eq!(
            gathered[call].read()?,
            case.product(me, &case.input(0, call)).values
        );
        let sum = case.sum(me, |rank| case.product(rank, &case.input(rank, call)));
        assert_eq!(scattered[call].read()?, sum);
    }
    let (last, case) = (CALLS - 1, cases[CALLS - 1]);
    let sums = (0..case.ranks).flat_map(|rank| case.sum(rank, |peer| case.input(peer, last)));
    assert_eq!(
        collective.buffer().read(&**group.device())?,
        Vec::from_iter(sums)
    );
    Ok(())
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
        case.run(all_gather_gemm);
    }

    #[test]
    fn gemm_reduce_scatter_is_exact_on_both_classes(case in all_cases()) {
        case.run(gemm_reduce_scatter);
    }

    #[test]
    fn the_length_may_change_at_every_call(case in all_cases(), blocks in [const { 1..=LARGEST_BLOCK }; CALLS]) {
        case.run(|bench, bootstrap| changing_lengths(bench, bootstrap, blocks));
    }

    #[test]
    fn bulk_collectives_are_exact(case in cases()) {
        case.run(bulk);
    }
}
