//! The shapes that the fit times. None has the weight of a row of the benchmark, in any set.

use crate::case::{Case, Dtype, Op, Suite};

/// `[m, k]` of weights, each of which is also taken the other way round.
const WEIGHTS: [[u32; 2]; 6] = [
    [896, 7168],
    [1536, 5632],
    [2816, 10240],
    [4352, 7680],
    [6656, 11264],
    [9216, 3072],
];
/// The planner cuts GEMMs of about these sizes.
const ROWS: [u32; 12] = [
    128, 256, 384, 512, 640, 768, 1024, 1408, 1792, 2560, 3968, 6144,
];

/// Every third is also timed in FP8.
pub fn gemms() -> Vec<Case> {
    let weights = WEIGHTS.into_iter().flat_map(|[m, k]| [[m, k], [k, m]]);
    let mut cases = Vec::new();
    for (turn, weight) in weights.enumerate() {
        let gemm = |dtype| move |rows| Case::call(Suite::Ring, Op::Gather, 2, dtype, rows, weight);
        cases.extend(ROWS.map(gemm(Dtype::Bf16)));
        let some_rows = ROWS.into_iter().skip(turn % 3).step_by(3);
        cases.extend(some_rows.map(gemm(Dtype::Fp8)));
    }
    cases
}

/// Small calls and narrow weights, in whose time the copies and signals show.
pub fn calls() -> Vec<Case> {
    let mut cases = Vec::new();
    for [shard, hidden] in &WEIGHTS[..3] {
        for (ranks, tokens) in [(2, 1024), (4, 2048), (8, 1024), (8, 5120)] {
            let call = |op, weight| Case::call(Suite::Ring, op, ranks, Dtype::Bf16, tokens, weight);
            cases.push(call(Op::Gather, [*shard, *hidden]));
            cases.push(call(Op::Scatter, [*hidden, *shard]));
        }
    }
    cases
}
