//! The flags. One that is raised again before it has been lowered loses a signal.

use std::collections::BTreeMap;

use super::Violation;
use super::clock::{Clock, Moment};
use crate::Phase;

enum State {
    Raised(Clock),
    Passed,
    Lowered(Moment),
}

/// Owner, phase and distance.
type Flag = (usize, Phase, usize);

#[derive(Default)]
pub(super) struct Flags(BTreeMap<Flag, State>);

impl Flags {
    pub fn raise(
        &mut self,
        flag @ (owner, phase, _): Flag,
        clock: &Clock,
    ) -> Result<(), Violation> {
        let raised = State::Raised(clock.clone());
        match self.0.insert(flag, raised) {
            None => Ok(()),
            Some(State::Lowered(moment)) if clock.follows(moment) => Ok(()),
            Some(_) => Err(Violation::Race(format!(
                "rank {owner} may not have lowered its {phase} flag yet"
            ))),
        }
    }

    pub fn is_raised(&self, flag: Flag) -> bool {
        let state = self.0.get(&flag);
        matches!(state, Some(State::Raised(_)))
    }

    /// Ends the wait for a raised flag.
    pub fn pass(&mut self, flag: Flag, clock: &mut Clock) {
        if let Some(State::Raised(sender)) = self.0.insert(flag, State::Passed) {
            clock.learn(&sender);
        }
    }

    pub fn lower(
        &mut self,
        flag @ (owner, phase, _): Flag,
        clock: &Clock,
    ) -> Result<(), Violation> {
        let lowered = State::Lowered(clock.now());
        match self.0.insert(flag, lowered) {
            Some(State::Passed) => Ok(()),
            _ => Err(Violation::Race(format!(
                "rank {owner} lowers a {phase} flag that it has not waited for"
            ))),
        }
    }

    pub fn check_all_lowered(&self) -> Result<(), Violation> {
        match self.0.iter().find(|it| !matches!(it.1, State::Lowered(_))) {
            Some(((owner, phase, _), _)) => Err(Violation::Malformed(format!(
                "rank {owner} is left with a raised {phase} flag"
            ))),
            None => Ok(()),
        }
    }
}
