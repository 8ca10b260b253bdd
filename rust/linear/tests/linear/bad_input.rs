//! Layers and passes that are refused.

use te_overlap::DType;
use te_overlap_linear::Parallelism::{Column, Row};
use te_overlap_linear::{Activation, Fp8, Function, Linear, Neighbours, Prologue, Scaling};

use crate::network::Layer;
use crate::rank::Rank;
use crate::{fp8, plain, threads};

#[test]
fn a_layer_that_cannot_run_is_refused_by_its_cause() {
    let base = plain(Column, 2, 32, [16, 16]);
    let activation = Prologue::Activation(Activation {
        function: Function::Relu,
        is_gated: false,
    });
    let delayed = fp8(Scaling::Delayed);
    for (linear, cause) in [
        (Linear { tokens: 33, ..base }, "cannot share 33 tokens"),
        (Linear { tokens: 0, ..base }, "cannot share 0 tokens"),
        (
            Linear {
                inputs: usize::MAX,
                ..base
            },
            "cannot share",
        ),
        (
            Linear {
                dtype: DType::E4M3,
                ..base
            },
            "cannot be e4m3",
        ),
        (
            Linear {
                prologue: Some(activation),
                ..base
            },
            "an activation with a row-parallel",
        ),
        (
            Linear {
                fp8: Some(delayed),
                tokens: 24,
                ..base
            },
            "multiples of 16",
        ),
        (
            Linear {
                fp8: Some(Fp8 {
                    weight: DType::Bf16,
                    ..delayed
                }),
                ..base
            },
            "not all FP8",
        ),
        (
            Linear {
                fp8: Some(Fp8 {
                    recasts_input: true,
                    ..delayed
                }),
                ..base
            },
            "needs current scaling",
        ),
        (
            Linear {
                parallelism: Row,
                siblings: 1,
                ..base
            },
            "only column-parallel layers share",
        ),
        (
            Linear {
                fp8: Some(delayed),
                siblings: 1,
                ..base
            },
            "one weight",
        ),
        (
            Linear {
                fp8: Some(delayed),
                has_all_tokens: true,
                ..base
            },
            "needs sequence parallelism",
        ),
    ] {
        let error = linear.check().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_refused_pass_queues_nothing_and_the_next_runs() {
    threads::run(2, |bootstrap| {
        let rank = Rank::new(bootstrap, 1.0);
        let [mut layer, other] =
            [32, 64].map(|tokens| Layer::new(plain(Row, 2, tokens, [16, 16]), &rank, bootstrap));
        let later = Some(other.backward_call());
        let misfit = layer.run_backward(
            &rank,
            Neighbours {
                later,
                ..Neighbours::default()
            },
        );
        assert!(
            misfit
                .unwrap_err()
                .to_string()
                .contains("does not fit this layer")
        );
        layer.linear.tokens = 128;
        let too_long = layer.run_forward(&rank).unwrap_err().to_string();
        assert!(too_long.contains("does not fit the buffer"), "{too_long}");
        let is_zero = |layer: &Layer| layer.read(layer.forward.y).iter().all(|&it| it == 0.0);
        assert!(is_zero(&layer) && layer.buffers.iter().all(|it| it.calls() == 0));

        layer.linear.tokens = 32;
        layer.run_forward(&rank).unwrap();
        assert!(!is_zero(&layer));
    });
}
