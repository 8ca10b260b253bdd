//! Checks all ranks' plans together.
//!
//! Each rank runs its steps strictly in order, as with one hardware queue. If that ends, no freer
//! order can deadlock. Each flag has one sender, so which raise a wait sees is fixed, and with it
//! what happens before what. Vector clocks then find every race of any order, and without races the
//! data of this one run is the data of all.

mod caller;
mod clock;
mod flags;
mod memory;
mod rank;

use std::collections::{HashMap, VecDeque};

use crate::Plan;
use clock::Clock;
use flags::Flags;
use memory::{Memory, Value};
use rank::Rank;

/// Why plans are wrong. Each names the rank, the call and the step.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    /// The plans do not have the form that the executor expects.
    #[error("malformed: {0}")]
    Malformed(String),
    /// Two accesses, one of them a write, have no order.
    #[error("race: {0}")]
    Race(String),
    /// A rank waits for ever.
    #[error("deadlock: {0}")]
    Deadlock(String),
    /// A row ends in the wrong place, or is not the sum of one part from each rank in rank order.
    #[error("wrong data: {0}")]
    WrongData(String),
}

impl Violation {
    fn at(mut self, place: &str) -> Self {
        let (Self::Malformed(text)
        | Self::Race(text)
        | Self::Deadlock(text)
        | Self::WrongData(text)) = &mut self;
        *text = format!("{place}: {text}");
        self
    }
}

/// The sender's clock, and what it sent.
type Message = (Clock, Vec<Value>);

/// What the ranks share.
struct World {
    memory: Memory,
    flags: Flags,
    /// Messages under way from one rank to another.
    messages: HashMap<(usize, usize), VecDeque<Message>>,
    /// Receives that have been posted for messages from one rank to another, less sends completed.
    receives: HashMap<(usize, usize), usize>,
}

/// Checks consecutive calls on one object, each given as all ranks' plans in rank order.
///
/// Between calls each rank's caller reads the results and overwrites all of its memory. Three calls
/// show whatever one call can do to another.
pub fn verify(calls: &[&[Plan]]) -> Result<(), Violation> {
    let size = calls.first().map_or(0, |plans| plans.len());
    for plans in calls {
        let in_order =
            |(rank, plan): (usize, &Plan)| (plan.problem.rank, plan.problem.ranks) == (rank, size);
        if plans.len() != size || !plans.iter().enumerate().all(in_order) {
            let problem = format!("a call needs a plan for each of {size} ranks, in rank order");
            return Err(Violation::Malformed(problem));
        }
    }
    let mut world = World {
        memory: Memory::new(calls),
        flags: Flags::default(),
        messages: HashMap::new(),
        receives: HashMap::new(),
    };
    let mut ranks: Vec<_> = (0..size).map(|rank| Rank::new(rank, size, calls)).collect();
    loop {
        let mut moved = false;
        for rank in &mut ranks {
            moved |= rank.advance(&mut world)?;
        }
        if !moved {
            break;
        }
    }
    match ranks.iter().find_map(Rank::place) {
        Some(place) => Err(Violation::Deadlock(format!("{place} never ends"))),
        None => world.flags.check_all_lowered(),
    }
}
