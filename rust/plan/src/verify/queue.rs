//! One rank's hardware queue, which runs the steps of all its objects strictly in order.

use std::collections::VecDeque;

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
    pub fn new(rank: usize, objects: &[&[&'a [Plan]]], orders: &[Vec<usize>]) -> Self {
        let on_object = |calls: &&[&'a [Plan]]| Rank::new(rank, orders.len(), calls);
        Self {
            objects: objects.iter().map(on_object).collect(),
            order: orders[rank].clone().into(),
        }
    }

    fn current_object(&self) -> Option<usize> {
        let unfinished = || self.objects.iter().position(|object| !object.has_ended());
        self.order.front().copied().or_else(unfinished)
    }

    /// Runs until it must wait.
    pub fn advance(&mut self, worlds: &mut [World]) -> Result<(), Violation> {
        while let Some(object) = self.current_object() {
            if !self.objects[object].run_to_yield(&mut worlds[object])? {
                break;
            }
            self.order.pop_front();
        }
        Ok(())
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
