//! Each kind of layer against the reference, and moved work against layers that run alone.

use std::iter::zip;

use te_overlap::{Array, DType};
use te_overlap_linear::Parallelism::{Column, Row};
use te_overlap_linear::{Activation, Fp8, Function, Linear, Neighbours, Norm, Prologue, Scaling};

use crate::network::{EARLIER_GRADIENT, Layer, draw, values};
use crate::rank::Rank;
use crate::reference::{Part, derivative, outputs};
use crate::{CURRENT, fp8, plain, threads};

fn norm(is_rms: bool) -> Option<Prologue> {
    Some(Prologue::Norm(Norm {
        is_rms,
        epsilon: 1e-3,
        zero_centered_gamma: !is_rms,
        sm_margins: [0, 0],
    }))
}

fn activation(function: Function, is_gated: bool) -> Option<Prologue> {
    Some(Prologue::Activation(Activation { function, is_gated }))
}

fn formats() -> [Option<Fp8>; 3] {
    [None, Some(fp8(Scaling::Delayed)), Some(fp8(CURRENT))]
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    zip(a, b).map(|(a, b)| a * b).sum()
}

fn check_against_reference(linear: Linear) {
    let (all, dy): (Vec<_>, Vec<_>) = (0..linear.ranks).map(|rank| values(&linear, rank)).unzip();
    let expected = outputs(&linear, &all);
    // Relative to a tensor's norm: a few roundings to bf16, or one to E5M2.
    let tolerance = if linear.fp8.is_some() { 0.08 } else { 0.008 };
    threads::run(linear.ranks, |bootstrap| {
        let rank = Rank::new(bootstrap, 1.0);
        let (layer, place) = (Layer::new(linear, &rank, bootstrap), rank.group.rank());
        layer.run_forward(&rank).unwrap();
        assert!(!layer.run_backward(&rank, Neighbours::default()).unwrap());
        let read = |address| Vec::from_iter(layer.read(address).into_iter().map(f64::from));

        let error =
            Vec::from_iter(zip(read(layer.forward.y), &expected[place]).map(|(a, b)| a - b));
        let size = dot(&expected[place], &expected[place]).sqrt();
        assert!(
            dot(&error, &error).sqrt() <= tolerance * size,
            "y of {linear:?}"
        );

        let tensors = &layer.backward;
        let dweight = read(tensors.dweight)
            .into_iter()
            .map(|it| it - f64::from(EARLIER_GRADIENT));
        let dweight = Vec::from_iter(dweight);
        assert_eq!(dweight.iter().any(|&it| it != 0.0), linear.is_trained);
        let gradients: [(&str, Vec<f64>, Part); 5] = [
            ("dx", read(tensors.dx), |it| &mut it.x),
            ("dgamma", read(tensors.dgamma), |it| &mut it.gamma),
            ("dbeta", read(tensors.dbeta), |it| &mut it.beta),
            ("dbias", read(tensors.dbias), |it| &mut it.bias),
            (
                "dweight",
                if linear.is_trained {
                    dweight
                } else {
                    Vec::new()
                },
                |it| &mut it.weight,
            ),
        ];
        for (name, gradient, part) in gradients.into_iter().filter(|it| !it.1.is_empty()) {
            // Its own direction finds a wrong size, and a random one finds what is missing.
            let (size, random) = (dot(&gradient, &gradient).sqrt(), draw(99, gradient.len()));
            assert!(size > 0.0, "{name} of {linear:?}");
            for (direction, room) in [
                (gradient.iter().map(|it| it / size).collect(), 1.0),
                (random, 4.0),
            ] {
                let direction: Vec<f64> = direction;
                let gap = dot(&gradient, &direction)
                    - derivative(&linear, &all, &dy, (place, part), &direction);
                assert!(
                    gap.abs() <= room * tolerance * size,
                    "{name} is off by {gap} of {size} in {linear:?}"
                );
            }
        }
    });
}

#[test]
fn every_kind_of_layer_has_the_references_output_and_gradients() {
    let kinds = [
        (Column, None),
        (Column, norm(true)),
        (Column, norm(false)),
        (Row, None),
        (Row, activation(Function::Silu, true)),
        (Row, activation(Function::Gelu, false)),
        (Row, activation(Function::Relu, true)),
    ];
    for (index, (parallelism, prologue)) in kinds.into_iter().enumerate() {
        for (fp8, is_trained) in formats()
            .into_iter()
            .flat_map(|fp8| [(fp8, true), (fp8, false)])
        {
            let base = plain(parallelism, 2 + index % 2, 48, [16, 32]);
            check_against_reference(Linear {
                prologue,
                fp8,
                is_trained,
                ..base
            });
        }
    }
}

#[test]
fn odd_sizes_fp16_and_an_input_that_is_cast_again() {
    let recasting = Some(Fp8 {
        recasts_input: true,
        ..fp8(CURRENT)
    });
    for parallelism in [Column, Row] {
        check_against_reference(Linear {
            dtype: DType::F16,
            ..plain(parallelism, 3, 3, [5, 7])
        });
        check_against_reference(Linear {
            fp8: recasting,
            ..plain(parallelism, 2, 32, [32, 16])
        });
    }
}

#[test]
fn delayed_scaling_gets_each_ranks_own_amax() {
    let linear = Linear {
        fp8: Some(fp8(Scaling::Delayed)),
        ..plain(Row, 2, 32, [16, 16])
    };
    let amaxes = threads::run(2, |bootstrap| {
        let rank = Rank::new(bootstrap, 1.0);
        let layer = Layer::new(linear, &rank, bootstrap);
        layer.run_forward(&rank).unwrap();
        layer.run_backward(&rank, Neighbours::default()).unwrap();
        [layer.forward.amax, layer.backward.amax].map(|amax| layer.read(amax)[0])
    });
    assert_eq!(amaxes, [[1.875; 2], [3.75; 2]]);
}

/// What happens to work that has been offered to an earlier layer.
#[derive(Clone, Copy, PartialEq)]
enum Moves {
    None,
    All,
    /// All, with every call under the check in flight.
    Checked,
    /// fc2's wgrad runs by itself, after its buffer has been overwritten.
    Evicted,
    /// All, in a graph, whose first replay is what counts.
    Captured,
}

/// All ranks' gradients of a transformer layer's four linears.
fn transformer_gradients(fp8: Option<Fp8>, moves: Moves) -> Vec<Vec<Vec<f32>>> {
    threads::run(2, |bootstrap| {
        let rank = Rank::choosing(
            bootstrap,
            LINK_GBPS,
            te_overlap::GemmChoice::Auto,
            moves == Moves::Checked,
        );
        let [qkv, proj, fc1, mut fc2] = [
            (Column, [16, 32]),
            (Row, [32, 16]),
            (Column, [512, 32]),
            (Row, [32, 256]),
        ]
        .map(|(parallelism, weight)| {
            let prologue = norm(true).filter(|_| parallelism == Column);
            let layer = Layer::new(
                Linear {
                    fp8,
                    prologue,
                    ..plain(parallelism, 2, 32, weight)
                },
                &rank,
                bootstrap,
            );
            layer.run_forward(&rank).unwrap();
            layer
        });
        let (queue, helps) = (rank.queue(), moves != Moves::None);
        let copy =
            Array::zeros(rank.device(), 1, fc2.linear.sizes().gathered, DType::Byte).unwrap();
        let pass = |layer: &Layer, later: Option<&Layer>, earlier: Option<&Layer>, is_gathered| {
            let [later, earlier] =
                [later, earlier].map(|it| it.filter(|_| helps).map(Layer::backward_call));
            let has_helped = layer.run_backward(
                &rank,
                Neighbours {
                    later,
                    is_gathered,
                    earlier,
                    fc1: None,
                },
            );
            assert_eq!(has_helped.unwrap(), earlier.is_some(), "{:?}", layer.linear);
        };
        // SAFETY: the copy has its size, and the graph is dropped before the layers.
        unsafe {
            if moves == Moves::Captured {
                queue.device.begin_capture(queue.stream).unwrap();
            }
            pass(&fc2, None, Some(&proj), false);
            pass(&fc1, None, Some(&qkv), false);
            if moves == Moves::Evicted {
                fc2.backward.gathered_copy = copy.tensor().rowwise.data;
                queue.copy_gathered(&fc2.backward_call()).unwrap();
                fc2.overwrite_gather_buffer(&rank);
                queue.wgrad(&fc2.backward_call()).unwrap();
            }
            pass(
                &proj,
                (moves != Moves::Evicted).then_some(&fc2),
                Some(&qkv),
                false,
            );
            pass(&qkv, Some(&proj), None, helps);
            if moves == Moves::Captured {
                let mut graph = queue.device.end_capture(queue.stream).unwrap();
                graph.replay(queue.stream).unwrap();
                queue.device.finish_all().unwrap();
            }
        }
        let layers = [&qkv, &proj, &fc1, &fc2];
        let calls = layers.map(|layer| layer.buffers.each_ref().map(|it| it.calls()));
        assert_eq!(calls, [[1, 1, 1], [1, 1, 0], [1, 1, 1], [1, 1, 0]]);
        let gradients = layers
            .iter()
            .flat_map(|layer| [layer.backward.dx, layer.backward.dweight].map(|it| layer.read(it)));
        let gradients = Vec::from_iter(gradients);

        // A replay could now come between two eager passes, and overwrite what waits in a buffer.
        let earlier = Some(proj.backward_call());
        fc2.backward.gathered_copy = 0;
        let holds = fc2.run_backward(
            &rank,
            Neighbours {
                earlier,
                ..Neighbours::default()
            },
        );
        assert_eq!(holds.unwrap(), moves != Moves::Captured);
        gradients
    })
}

/// Attention's GEMMs are shorter than a gather on this link, and the MLP's longer than two.
const LINK_GBPS: f64 = 0.01;

#[test]
fn moved_work_changes_no_bit() {
    for fp8 in formats() {
        let alone = transformer_gradients(fp8, Moves::None);
        for moves in [Moves::All, Moves::Checked, Moves::Evicted, Moves::Captured] {
            assert!(transformer_gradients(fp8, moves) == alone, "{fp8:?}");
        }
    }
}

#[test]
fn an_input_that_has_yet_to_be_cast_again_is_not_gathered_early() {
    threads::run(2, |bootstrap| {
        let rank = Rank::new(bootstrap, LINK_GBPS);
        let [mut qkv, fc1] =
            [(true, [16, 32]), (false, [512, 32])].map(|(recasts_input, weight)| {
                let fp8 = Some(Fp8 {
                    recasts_input,
                    ..fp8(CURRENT)
                });
                let layer = Layer::new(
                    Linear {
                        fp8,
                        ..plain(Column, 2, 32, weight)
                    },
                    &rank,
                    bootstrap,
                );
                layer.run_forward(&rank).unwrap();
                layer
            });
        qkv.backward.recast = 0;
        let earlier = Some(qkv.backward_call());
        assert!(
            !fc1.run_backward(
                &rank,
                Neighbours {
                    earlier,
                    ..Neighbours::default()
                }
            )
            .unwrap()
        );
    });
}
