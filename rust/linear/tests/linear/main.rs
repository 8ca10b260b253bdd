//! The layers on the host device, with threads for ranks.

mod bad_input;
mod network;
mod rank;
mod reference;
mod results;
mod schedules;
#[path = "../../../overlap/tests/common/stand_in.rs"]
mod stand_in;
mod swiglu;
#[path = "../../../overlap/examples/mlp/threads.rs"]
mod threads;

use te_overlap::DType;
use te_overlap_linear::{Cast, Fp8, Linear, Parallelism, Scaling};

/// A trained layer in bf16, with no prologue.
fn plain(
    parallelism: Parallelism,
    ranks: usize,
    tokens: usize,
    [outputs, inputs]: [usize; 2],
) -> Linear {
    Linear {
        parallelism,
        ranks,
        tokens,
        inputs,
        outputs,
        dtype: DType::Bf16,
        prologue: None,
        fp8: None,
        is_trained: true,
        has_all_tokens: false,
        siblings: 0,
    }
}

const CURRENT: Scaling = Scaling::Current {
    epsilon: 0.0,
    is_power_of_two: false,
};

fn fp8(scaling: Scaling) -> Fp8 {
    let [input, gradient] = [DType::E4M3, DType::E5M2].map(|dtype| Cast { dtype, scaling });
    Fp8 {
        input,
        gradient,
        weight: DType::E4M3,
        split_accumulation: [false, true, true],
        recasts_input: false,
    }
}
