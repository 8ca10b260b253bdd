//! The flags. One that is raised again before it has been lowered loses a signal.

use std::collections::BTreeMap;

use super::clock::{Clock, Moment};
use super::violation::{Violation, require};
use crate::effects::{Flag, FlagKind};

#[derive(Default)]
struct State {
    /// While it is raised, all that whoever raised it knew then.
    raised: Option<Clock>,
    /// When the wait for that ended.
    passed: Option<Moment>,
    /// When it was last lowered.
    lowered: Option<Moment>,
}

impl State {
    fn follows_lowering(&self, clock: &Clock) -> bool {
        self.lowered.is_none_or(|at| clock.follows(at))
    }

    /// Whether `clock` knows that it has been raised, and that the wait is over.
    fn is_passed(&self, clock: &Clock) -> bool {
        let moments = self.raised.as_ref().zip(self.passed);
        moments.is_some_and(|(raised, passed)| clock.follows(raised.now()) && clock.follows(passed))
    }
}

#[derive(Default)]
pub(super) struct Flags(BTreeMap<Flag, State>);

impl Flags {
    pub fn raise(&mut self, flag: Flag, clock: &Clock) -> Result<(), Violation> {
        let state = self.0.entry(flag).or_default();
        let is_low = state.raised.is_none() && state.follows_lowering(clock);
        require!(is_low, Race, "{flag} may not have been lowered yet");
        state.raised = Some(clock.clone());
        Ok(())
    }

    /// Ends the wait for a flag if it is raised, and tells whether it was.
    ///
    /// The kernel's tile groups may end in any order, and its clock has them in one. That is sound only
    /// if whoever learns of a tile group knows of the earlier ones already.
    pub fn pass(&mut self, flag: Flag, clock: &mut Clock) -> Result<bool, Violation> {
        let is_passed =
            |index| (self.0.get(&Flag { index, ..flag })).is_some_and(|it| it.is_passed(clock));
        let is_in_order =
            flag.kind != FlagKind::Stored || flag.index == 0 || is_passed(flag.index - 1);
        let state = self.0.entry(flag).or_default();
        // A second wait for a peer's flag is one for its next signal.
        let is_used = state.passed.is_some() && matches!(flag.kind, FlagKind::Signal(_));
        let Some(raised) = state.raised.as_ref().filter(|_| !is_used) else {
            return Ok(false);
        };
        let is_timely = is_in_order && state.follows_lowering(clock);
        require!(
            is_timely,
            Race,
            "{flag} is awaited before an earlier flag is done with"
        );
        clock.learn(raised);
        state.passed = Some(clock.now());
        Ok(true)
    }

    pub fn lower(&mut self, flag: Flag, clock: &Clock) -> Result<(), Violation> {
        let state = self.0.entry(flag).or_default();
        require!(
            state.is_passed(clock),
            Race,
            "{flag} is lowered while it may still be awaited"
        );
        (state.raised, state.passed, state.lowered) = (None, None, Some(clock.now()));
        Ok(())
    }

    /// Checks the flags that are `due`.
    pub fn check_lowered(&self, due: impl Fn(&Flag) -> bool) -> Result<(), Violation> {
        for (flag, state) in self.0.iter().filter(|(flag, _)| due(flag)) {
            require!(state.raised.is_none(), Malformed, "{flag} is left raised");
        }
        Ok(())
    }
}
