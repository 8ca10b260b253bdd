//! Names for what memory holds, and what each formula makes of them.

use crate::effects::Formula;
use crate::problem::Problem;

/// What some rows hold. `row` is the first one's place in the whole tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Value {
    /// Anything that no result may hold.
    #[default]
    Junk,
    /// The caller's input.
    Source { call: usize, row: usize },
    /// What the output held before the call.
    EarlierOutput { call: usize, row: usize },
    /// One rank's product, or its part of a sum.
    Part {
        call: usize,
        rank: usize,
        row: usize,
    },
    /// The sum of all ranks' parts.
    Total {
        call: usize,
        row: usize,
        epilogue: Epilogue,
    },
    /// The scale of one rank's parts, or the scales of its slot.
    Scale { call: usize, rank: usize },
    /// The same, after it has been compared with this rank's.
    ComparedScale { call: usize, rank: usize },
}

/// What has been done to a sum, in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Epilogue {
    accumulated: bool,
    activated: bool,
}

impl Epilogue {
    /// What the problem asks for.
    pub fn of(problem: &Problem) -> Self {
        let applies = problem.operation.sends_products();
        Self {
            accumulated: applies && problem.local.accumulate,
            activated: applies && problem.local.activate,
        }
    }
}

/// Applies a formula in `call`. Each operand, and the result, has a value for each run of rows.
pub(super) fn evaluate(
    formula: Formula,
    operands: &[Vec<Value>],
    problem: &Problem,
    call: usize,
) -> Vec<Value> {
    let result = |(run, &first): (usize, &Value)| match formula {
        Formula::Copy => Some(first),
        Formula::Product => product(first, &operands[1..], problem.rank),
        Formula::Sum => sum(operands, run, problem, call),
        Formula::Comparison => compare(first, operands[1][run], problem.rank),
        Formula::Add => add(first, operands[1][run]),
        Formula::Activation => activate(first),
        Formula::Junk => None,
    };
    let results = operands[0].iter().enumerate().map(result);
    results.map(Option::unwrap_or_default).collect()
}

fn product(input: Value, scales: &[Vec<Value>], rank: usize) -> Option<Value> {
    let Value::Source { call, row } = input else {
        return None;
    };
    let is_current = |scale: &Value| matches!(scale, Value::Scale { call: of, .. } if *of == call);
    let scaled_rightly = scales.iter().flatten().all(is_current);
    scaled_rightly.then_some(Value::Part { call, rank, row })
}

fn sum(operands: &[Vec<Value>], run: usize, problem: &Problem, call: usize) -> Option<Value> {
    let (parts, scales) = operands.split_at(problem.ranks);
    let Value::Part { row, .. } = parts[0][run] else {
        return None;
    };
    let is_right = |rank: usize| {
        parts[rank][run] == Value::Part { call, rank, row }
            && (!problem.scales_parts() || scales[rank] == [Value::Scale { call, rank }])
    };
    (0..problem.ranks).all(is_right).then_some(Value::Total {
        call,
        row,
        epilogue: Epilogue::default(),
    })
}

fn compare(own: Value, peers: Value, own_rank: usize) -> Option<Value> {
    let Value::Scale { call, rank } = peers else {
        return None;
    };
    let is_own = own
        == Value::Scale {
            call,
            rank: own_rank,
        };
    is_own.then_some(Value::ComparedScale { call, rank })
}

fn add(output: Value, addend: Value) -> Option<Value> {
    let Value::EarlierOutput { call, row } = output else {
        return None;
    };
    let total = |accumulated| Value::Total {
        call,
        row,
        epilogue: Epilogue {
            accumulated,
            activated: false,
        },
    };
    (addend == total(false)).then_some(total(true))
}

fn activate(mut value: Value) -> Option<Value> {
    let Value::Total { epilogue, .. } = &mut value else {
        return None;
    };
    let already = std::mem::replace(&mut epilogue.activated, true);
    (!already).then_some(value)
}
