//! Graphs keep the length that they were captured with, whatever the buffer's shape has become.

use te_overlap::check::{Exercise, Key, Object, Operation, Spec};
use te_overlap::{Bootstrap, Group, Result};

use crate::rank::*;
use crate::threads;

/// Rows in a slot.
const LENGTHS: [usize; 3] = [8, ROWS / RANKS, 1];

fn rounds_at_every_length(bootstrap: &mut dyn Bootstrap) -> Result<()> {
    let (rank, full) = (Rank::new(bootstrap)?, spec(Operation::RingAg));
    let group = Group::new(rank.device.clone(), settings(), rank.rank, RANKS)?;
    let gather = Object::new(&group, bootstrap, Operation::RingAg, &full.options())?;
    let scatter = Object::new(&group, bootstrap, Operation::RingRs, &full.options())?;
    let (stream, mut mlps, mut graphs) = (rank.stream(), Vec::new(), Vec::new());
    for length in LENGTHS {
        let rows = RANKS * length;
        mlps.push(Exercise::mlp(&gather, &scatter, Spec { rows, ..full })?);
    }
    for mlp in &mlps {
        graphs.push(rank.capture(stream, || mlp.queue(&rank.gemm, stream))?);
    }

    let call = |number: usize| mlps[number % mlps.len()].call(Key(0).and(number), stream);
    rank.check((0..ROUNDS * mlps.len()).map(call), |number, stream| {
        // One rank calls eagerly while the others replay.
        let (round, index) = (number / mlps.len(), number % mlps.len());
        match (round + index) % RANKS == rank.rank {
            true => mlps[index].queue(&rank.gemm, stream),
            false => graphs[index].replay(stream),
        }
    })
}

#[test]
fn graphs_of_several_lengths_mix_with_eager_calls() {
    threads::run(RANKS, |bootstrap| {
        rounds_at_every_length(bootstrap).unwrap()
    });
}
