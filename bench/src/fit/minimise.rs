//! Hooke and Jeeves's pattern search. It needs no gradient, which a model of maxima does not have.

use std::ops::RangeInclusive;

use te_overlap_plan::Fit;

/// The search ends when no step of this size, as a logarithm, helps.
const MIN_STEP: f64 = 0.002;
/// A gain of less than this share of the cost is noise.
const MIN_GAIN: f64 = 1e-4;

/// A positive constant of the cost model.
pub struct Unknown {
    pub field: fn(&mut Fit) -> &mut f64,
    pub range: RangeInclusive<f64>,
}

/// `model` with the values of `unknowns` that cost least, to three digits.
pub fn minimise(model: Fit, unknowns: &[Unknown], cost_of: impl Fn(&Fit) -> f64) -> Fit {
    let model_at = |logarithms: &[f64]| {
        let mut model = model;
        for (Unknown { field, range }, logarithm) in unknowns.iter().zip(logarithms) {
            *field(&mut model) = logarithm.exp().clamp(*range.start(), *range.end());
        }
        model
    };
    let at = |logarithms: Vec<f64>| Point {
        cost: cost_of(&model_at(&logarithms)),
        logarithms,
    };
    // A step along each axis in turn, where that helps.
    let explore = |mut point: Point, step: f64| {
        for (axis, Unknown { range, .. }) in unknowns.iter().enumerate() {
            let (least, most) = (range.start().ln(), range.end().ln());
            let neighbour = |step: f64| {
                let mut moved = point.logarithms.clone();
                moved[axis] = (moved[axis].clamp(least, most) + step).clamp(least, most);
                Some(at(moved)).filter(|moved| moved.cost < point.cost)
            };
            let better = [step, -step].into_iter().find_map(neighbour);
            point = better.unwrap_or(point);
        }
        point
    };

    let middle = |unknown: &Unknown| (unknown.range.start() * unknown.range.end()).ln() / 2.0;
    let (mut best, mut step) = (at(unknowns.iter().map(middle).collect()), 0.5);
    while step >= MIN_STEP {
        let mut next = explore(best.clone(), step);
        if !next.beats(&best) {
            step /= 2.0;
        }
        // Follows a valley, with strides that grow while they help.
        while next.beats(&best) {
            let pairs = next.logarithms.iter().zip(&best.logarithms);
            let ahead = pairs.map(|(next, last)| 2.0 * next - last).collect();
            best = std::mem::replace(&mut next, explore(at(ahead), step));
        }
    }
    let mut found = model_at(&best.logarithms);
    for Unknown { field, .. } in unknowns {
        let value = field(&mut found);
        *value = format!("{value:.2e}").parse().unwrap_or(*value);
    }
    found
}

#[derive(Clone)]
struct Point {
    logarithms: Vec<f64>,
    cost: f64,
}

impl Point {
    fn beats(&self, other: &Self) -> bool {
        self.cost < other.cost * (1.0 - MIN_GAIN)
    }
}
