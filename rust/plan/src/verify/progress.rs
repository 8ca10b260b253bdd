//! The words through which the fused GEMM and its rank's streams see each other.

use std::collections::BTreeMap;

use super::clock::{Clock, Moment};
use super::violation::Violation;
use crate::effects::Word;

/// A word that is set.
struct Set {
    /// All that whoever set it knew then.
    by: Clock,
    /// When the wait for it ended.
    passed: Option<Moment>,
}

/// One rank's.
#[derive(Default)]
pub(super) struct Progress {
    set: BTreeMap<Word, Set>,
    cleared: BTreeMap<Word, Moment>,
}

impl Progress {
    pub fn set(&mut self, word: Word, clock: &Clock) -> Result<(), Violation> {
        let is_clear = self.cleared.get(&word).is_none_or(|&at| clock.follows(at));
        let (by, passed) = (clock.clone(), None);
        match self.set.insert(word, Set { by, passed }).is_none() && is_clear {
            true => Ok(()),
            false => Err(Violation::Race(format!("{word} may still be set"))),
        }
    }

    /// Ends the wait for a word if it is set, and tells whether it was.
    ///
    /// The kernel's tile groups may end in any order, and its clock has them in one. That is sound only
    /// if whoever learns of a tile group knows of the earlier ones already.
    pub fn pass(&mut self, word: Word, clock: &mut Clock) -> Result<bool, Violation> {
        if !self.set.contains_key(&word) {
            return Ok(false);
        }
        let is_clear = self.cleared.get(&word).is_none_or(|&at| clock.follows(at));
        let is_in_order = match word {
            Word::Stored(tile_group) if tile_group > 0 => {
                self.is_over(Word::Stored(tile_group - 1), clock)
            }
            Word::Stored(_) | Word::Arrived(_) => true,
        };
        if !(is_clear && is_in_order) {
            let text = format!("{word} is awaited before an earlier word is done with");
            return Err(Violation::Race(text));
        }
        if let Some(set) = self.set.get_mut(&word) {
            clock.learn(&set.by);
            set.passed = Some(clock.now());
        }
        Ok(true)
    }

    pub fn clear(&mut self, word: Word, clock: &Clock) -> Result<(), Violation> {
        let is_over = self.is_over(word, clock);
        self.set.remove(&word);
        self.cleared.insert(word, clock.now());
        match is_over {
            true => Ok(()),
            false => Err(Violation::Race(format!(
                "{word} is cleared while it may still be awaited"
            ))),
        }
    }

    pub fn check_all_clear(&self) -> Result<(), Violation> {
        match self.set.keys().next() {
            Some(word) => Err(Violation::Malformed(format!("{word} is left set"))),
            None => Ok(()),
        }
    }

    fn is_over(&self, word: Word, clock: &Clock) -> bool {
        let follows = |set: &Set| {
            clock.follows(set.by.now()) && set.passed.is_some_and(|at| clock.follows(at))
        };
        self.set.get(&word).is_some_and(follows)
    }
}
