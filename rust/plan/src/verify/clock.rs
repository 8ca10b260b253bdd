//! Vector clocks, with an entry for each lane of each rank.

use crate::plan::Lane;

/// A moment on one lane.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Moment {
    pub lane: usize,
    tick: u32,
}

impl Moment {
    pub fn describe(self) -> String {
        let (rank, lane) = (self.lane / Lane::ALL.len(), self.lane % Lane::ALL.len());
        format!("the {} lane of rank {rank}", Lane::ALL[lane])
    }
}

/// All that one lane knows to have happened.
#[derive(Clone)]
pub(super) struct Clock {
    /// The call that the lane is in.
    pub call: usize,
    lane: usize,
    ticks: Vec<u32>,
}

impl Clock {
    pub fn new(rank: usize, ranks: usize, lane: Lane) -> Self {
        Self {
            call: 0,
            lane: rank * Lane::ALL.len() + lane as usize,
            ticks: vec![0; ranks * Lane::ALL.len()],
        }
    }

    pub fn tick(&mut self) {
        self.ticks[self.lane] += 1;
    }

    pub fn now(&self) -> Moment {
        Moment {
            lane: self.lane,
            tick: self.ticks[self.lane],
        }
    }

    pub fn learn(&mut self, other: &Self) {
        for (mine, theirs) in self.ticks.iter_mut().zip(&other.ticks) {
            *mine = (*mine).max(*theirs);
        }
    }

    /// Forgets what it has learnt of other lanes since `earlier`.
    pub fn forget_since(&mut self, earlier: &Self) {
        let now = self.now();
        self.ticks.clone_from(&earlier.ticks);
        self.ticks[now.lane] = now.tick;
    }

    pub fn follows(&self, moment: Moment) -> bool {
        self.ticks[moment.lane] >= moment.tick
    }
}
