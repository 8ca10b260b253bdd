//! One rank's hardware queue, which runs the steps of all its objects strictly in order.

use std::collections::VecDeque;

use super::bounds::require;
use super::rank::{Rank, World};
use super::violation::Violation;
use crate::plan::Plan;

pub(super) struct Queue<'a> {
    /// This rank's progress in each object.
    objects: Vec<Rank<'a>>,
    /// The objects whose steps come next, each up to a yield or the end of a call.
    order: VecDeque<usize>,
}

impl<'a> Queue<'a> {
    pub fn new(
        rank: usize,
        ranks: usize,
        objects: &[&[&'a [Plan]]],
        order: &[usize],
    ) -> Result<Self, Violation> {
        require!(
            order.iter().all(|&object| object < objects.len()),
            Malformed,
            "the order of rank {rank} names an object that is not there"
        );
        Ok(Self {
            objects: (objects.iter().map(|calls| Rank::new(rank, ranks, calls))).collect(),
            order: order.iter().copied().collect(),
        })
    }

    fn current_object(&self) -> Option<usize> {
        let unfinished = || self.objects.iter().position(|object| !object.has_ended());
        self.order.front().copied().or_else(unfinished)
    }

    /// Runs until it must wait. Tells whether anything happened.
    pub fn advance(&mut self, worlds: &mut [World]) -> Result<bool, Violation> {
        let progress = |queue: &Self| queue.objects.iter().map(Rank::progress).sum::<usize>();
        let before = progress(self);
        while let Some(object) = self.current_object() {
            if !self.objects[object].run_to_yield(&mut worlds[object])? {
                break;
            }
            self.order.pop_front();
        }
        Ok(progress(self) > before)
    }

    /// Names the next step, if there is one.
    pub fn place(&self) -> Option<String> {
        let object = self.current_object()?;
        let place = self.objects[object].place()?;
        Some(match self.objects.len() {
            1 => place,
            _ => format!("object {object}, {place}"),
        })
    }
}
