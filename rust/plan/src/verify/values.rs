//! Names for what memory holds, and what each formula makes of them.

use crate::effects::Formula;
use crate::problem::Problem;

/// What some rows hold in the present call. A row is the first one's place in the whole tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Value {
    /// Anything that no result may hold, such as another call's values.
    #[default]
    Junk,
    /// This row of the caller's input.
    Source(usize),
    /// What this row of the output held before the call.
    EarlierOutput(usize),
    /// One rank's product, or its part of a sum.
    Part { rank: usize, row: usize },
    /// The sum of all ranks' parts of this row.
    Total(usize, Epilogue),
    /// The scale of this rank's parts, or the scales of its slot.
    Scale(usize),
    /// The same, after it has been compared with the holder's own.
    ComparedScale(usize),
}

/// What has been done to a sum, in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Epilogue {
    accumulated: bool,
    activated: bool,
}

/// Row `row` of the sum.
pub(super) fn total(row: usize, accumulated: bool, activated: bool) -> Value {
    Value::Total(
        row,
        Epilogue {
            accumulated,
            activated,
        },
    )
}

/// Applies a formula. Each operand, and the result, has a value for each run of rows.
pub(super) fn evaluate(formula: Formula, operands: &[Vec<Value>], problem: &Problem) -> Vec<Value> {
    use Value::{ComparedScale, EarlierOutput, Junk, Part, Scale, Source, Total};

    let rank = problem.rank;
    let are_scales = || (operands[1..].iter().flatten()).all(|value| matches!(value, Scale(_)));
    let is_part = |rank: usize, run: usize, row| {
        operands[rank][run] == Part { rank, row }
            && (!problem.scales_parts() || operands[problem.ranks + rank] == [Scale(rank)])
    };
    let result = |(run, &first): (usize, &Value)| match (formula, first) {
        (Formula::Copy, _) => first,
        (Formula::Product, Source(row)) if are_scales() => Part { rank, row },
        (Formula::Sum, Part { row, .. }) if (0..problem.ranks).all(|it| is_part(it, run, row)) => {
            total(row, false, false)
        }
        (Formula::Comparison, _) => match (first, operands[1][run]) {
            (Scale(own), Scale(peer)) if own == rank => ComparedScale(peer),
            _ => Junk,
        },
        (Formula::Add, EarlierOutput(row)) if operands[1][run] == total(row, false, false) => {
            total(row, true, false)
        }
        (Formula::Activation, Total(row, done)) if !done.activated => {
            total(row, done.accumulated, true)
        }
        _ => Junk,
    };
    operands[0].iter().enumerate().map(result).collect()
}
