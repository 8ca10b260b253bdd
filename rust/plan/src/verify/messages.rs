//! Sends and receives, which pair up by their order alone.

use std::collections::{HashMap, VecDeque};

use super::clock::Clock;
use super::values::Value;
use crate::effects::Partners;

struct Message {
    /// All that the sender knew.
    clock: Clock,
    values: Vec<Value>,
}

/// From one rank to another.
#[derive(Default)]
struct Channel {
    under_way: VecDeque<Message>,
    /// Receives that have been posted, less sends that have completed.
    open_receives: usize,
}

/// The channels, by sender and receiver.
#[derive(Default)]
pub(super) struct Messages(HashMap<(usize, usize), Channel>);

impl Messages {
    pub fn post(&mut self, rank: usize, partners: Partners, values: Vec<Value>, clock: &Clock) {
        let clock = clock.clone();
        let outgoing = self.channel(rank, partners.to);
        outgoing.under_way.push_back(Message { clock, values });
        self.channel(partners.from, rank).open_receives += 1;
    }

    /// What was received, if both peers have got far enough. A send may wait for its receive but
    /// need not, so it can deadlock and yet orders nothing.
    pub fn complete(
        &mut self,
        rank: usize,
        partners: Partners,
        clock: &mut Clock,
    ) -> Option<Vec<Value>> {
        let still_open = self
            .channel(rank, partners.to)
            .open_receives
            .checked_sub(1)?;
        let message = self.channel(partners.from, rank).under_way.pop_front()?;
        self.channel(rank, partners.to).open_receives = still_open;
        clock.learn(&message.clock);
        Some(message.values)
    }

    fn channel(&mut self, sender: usize, receiver: usize) -> &mut Channel {
        self.0.entry((sender, receiver)).or_default()
    }
}
