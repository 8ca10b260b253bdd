//! A layer of all ranks together, in f64. Gradients are central differences, so they share nothing
//! with the passes' formulas.

use std::iter::zip;

use te_overlap_linear::{Function, Linear, Parallelism, Prologue};

/// One rank's tensors that have a gradient.
#[derive(Clone, Default)]
pub struct Values {
    pub x: Vec<f64>,
    pub gamma: Vec<f64>,
    pub beta: Vec<f64>,
    pub weight: Vec<f64>,
    pub bias: Vec<f64>,
}

/// Picks one of them.
pub type Part = fn(&mut Values) -> &mut Vec<f64>;

fn prologue(linear: &Linear, own: &Values) -> Vec<f64> {
    let width = linear.inputs;
    match linear.prologue {
        None => own.x.clone(),
        Some(Prologue::Norm(norm)) => Vec::from_iter(own.x.chunks(width).flat_map(|row| {
            let mean = if norm.is_rms {
                0.0
            } else {
                row.iter().sum::<f64>() / width as f64
            };
            let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / width as f64;
            let (sigma, offset) = (
                (variance + f64::from(norm.epsilon)).sqrt(),
                f64::from(norm.zero_centered_gamma),
            );
            (0..width).map(move |at| {
                (row[at] - mean) / sigma * (own.gamma[at] + offset)
                    + own.beta.get(at).unwrap_or(&0.0)
            })
        })),
        Some(Prologue::Activation(activation)) => {
            let function = move |x: f64| match activation.function {
                Function::Relu => x.max(0.0),
                Function::Silu => x / (1.0 + (-x).exp()),
                Function::Gelu => x / (1.0 + (-1.595_769_1 * (x + 0.044_715 * x.powi(3))).exp()),
            };
            let rows = own.x.chunks(width << usize::from(activation.is_gated));
            Vec::from_iter(rows.flat_map(|row| {
                (0..width).map(move |at| function(row[at]) * row.get(width + at).unwrap_or(&1.0))
            }))
        }
    }
}

fn product(linear: &Linear, input: &[f64], own: &Values) -> Vec<f64> {
    let of_row = |row: &[f64]| {
        let weights = own.weight.chunks(linear.inputs).enumerate();
        let dot = |(at, weights): (usize, &[f64])| {
            zip(row, weights).map(|(a, b)| a * b).sum::<f64>() + own.bias.get(at).unwrap_or(&0.0)
        };
        Vec::from_iter(weights.map(dot))
    };
    input.chunks(linear.inputs).flat_map(of_row).collect()
}

/// Each rank's output.
pub fn outputs(linear: &Linear, all: &[Values]) -> Vec<Vec<f64>> {
    if linear.parallelism == Parallelism::Column {
        let gathered = Vec::from_iter(all.iter().flat_map(|own| prologue(linear, own)));
        return all
            .iter()
            .map(|own| product(linear, &gathered, own))
            .collect();
    }
    let mut sum = vec![0.0; linear.tokens * linear.outputs];
    for own in all {
        zip(&mut sum, product(linear, &prologue(linear, own), own))
            .for_each(|(sum, part)| *sum += part);
    }
    sum.chunks(sum.len() / all.len()).map(Vec::from).collect()
}

/// The derivative of the sum over ranks of `dy . y`, along `direction` in one tensor of one rank.
pub fn derivative(
    linear: &Linear,
    all: &[Values],
    dy: &[Vec<f64>],
    (rank, part): (usize, Part),
    direction: &[f64],
) -> f64 {
    const STEP: f64 = 1e-5;
    let loss = |step: f64| {
        let mut moved = all.to_vec();
        zip(part(&mut moved[rank]), direction).for_each(|(value, by)| *value += step * by);
        zip(outputs(linear, &moved).concat(), dy.concat())
            .map(|(y, dy)| y * dy)
            .sum::<f64>()
    };
    (loss(STEP) - loss(-STEP)) / (2.0 * STEP)
}
