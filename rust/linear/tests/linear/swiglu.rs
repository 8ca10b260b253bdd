//! An MLP whose GEMMs apply its SwiGLU, against the same with the SwiGLU as fc2's prologue.

use std::iter::zip;

use te_overlap::GemmChoice::{Fused, Library};
use te_overlap::{Array, DType, GemmChoice};
use te_overlap_linear::Parallelism::{Column, Row};
use te_overlap_linear::{
    Activation, Call, Fp8, Function, Linear, Neighbours, Prologue, Scaling, Tensors,
};

use crate::network::Layer;
use crate::rank::Rank;
use crate::{CURRENT, fp8, plain, threads};

/// Each rank's output and gradients, and the amax of fc1's gradient. With no `gemms` the SwiGLU is the prologue.
fn mlp(
    fp8: Option<Fp8>,
    is_trained: bool,
    gemms: Option<GemmChoice>,
    is_checked: bool,
) -> Vec<[Vec<f32>; 5]> {
    threads::run(2, |bootstrap| {
        let rank = Rank::choosing(
            bootstrap,
            1.0,
            gemms.unwrap_or(GemmChoice::Auto),
            is_checked,
        );
        let (function, is_gated) = (Function::Silu, true);
        let prologue = gemms
            .is_none()
            .then_some(Prologue::Activation(Activation { function, is_gated }));
        let fc1 = Linear {
            fp8,
            is_trained,
            ..plain(Column, 2, 32, [96, 16])
        };
        let fc2 = Linear {
            fp8,
            prologue,
            ..plain(Row, 2, 32, [16, 48])
        };
        let [mut fc1, mut fc2] = [fc1, fc2].map(|linear| Layer::new(linear, &rank, bootstrap));
        // It starts with a value that no amax may keep.
        let word = Array::new(rank.device(), 1, 1, DType::F32, &[1e9]).unwrap();
        (fc1.backward.dbias, fc2.backward.dx) = (0, fc1.backward.y);
        if gemms.is_some() {
            (fc1.forward.bias, fc1.forward.swiglu) = (0, fc2.forward.x);
            let swiglu_word = fp8.map_or(0, |_| word.tensor().rowwise.data);
            (
                fc1.forward.swiglu_word,
                fc2.forward.swiglu_word,
                fc1.backward.swiglu_word,
            ) = (swiglu_word, swiglu_word, swiglu_word);
        } else {
            (fc1.forward.bias, fc2.forward.x, fc2.backward.x) = (0, fc1.forward.y, fc1.forward.y);
        }
        fc1.run_forward(&rank).unwrap();
        fc2.run_forward(&rank).unwrap();
        let tensors = &Tensors {
            y: fc1.forward.y,
            ..fc1.backward
        };
        let first = gemms.map(|_| Call {
            tensors,
            ..fc1.backward_call()
        });
        fc2.run_backward(
            &rank,
            Neighbours {
                fc1: first,
                ..Neighbours::default()
            },
        )
        .unwrap();
        fc1.run_backward(&rank, Neighbours::default()).unwrap();
        let Tensors {
            dx, dweight, amax, ..
        } = fc1.backward;
        [
            fc2.read(fc2.forward.y),
            fc2.read(fc2.backward.dweight),
            fc1.read(dx),
            fc1.read(dweight),
            fc1.read(amax),
        ]
    })
}

#[test]
fn the_gemms_give_the_prologues_results() {
    for fp8 in [None, Some(fp8(Scaling::Delayed)), Some(fp8(CURRENT))] {
        for is_trained in [true, false] {
            let fused = mlp(fp8, is_trained, Some(Fused), false);
            for (gemms, is_checked) in [(Library, false), (Library, true), (Fused, true)] {
                assert!(
                    fused == mlp(fp8, is_trained, Some(gemms), is_checked),
                    "{fp8:?}"
                );
            }
            // The prologue takes its amax and casts with no rounding to 16 bits, so FP8 rounds otherwise.
            let tolerance = if fp8.is_some() { 0.06 } else { 0.001 };
            for (found, wanted) in zip(fused.concat(), mlp(fp8, is_trained, None, false).concat()) {
                let error: f32 = zip(&found, &wanted).map(|(a, b)| (a - b).powi(2)).sum();
                let size: f32 = wanted.iter().map(|it| it * it).sum();
                assert!(
                    error.sqrt() <= tolerance * size.sqrt(),
                    "{error} of {size} in {fp8:?}"
                );
            }
        }
    }
}
