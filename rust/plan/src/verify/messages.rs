//! Sends and receives, which pair up by their order alone.

use std::collections::{HashMap, VecDeque};

use super::clock::Clock;
use super::values::Value;
use crate::slots::Peers;

/// From one rank to another.
#[derive(Default)]
struct Channel {
    /// Each message, with all that its sender knew.
    under_way: VecDeque<(Vec<Value>, Clock)>,
    /// Receives that have been posted, less sends that have completed.
    open_receives: usize,
}

/// The channels, by their sender and the distance to their receiver.
#[derive(Default)]
pub(super) struct Messages(HashMap<(usize, usize), Channel>);

impl Messages {
    pub fn post(&mut self, peers: Peers, distance: usize, values: Vec<Value>, clock: &Clock) {
        let outgoing = self.channel(peers.rank, distance);
        outgoing.under_way.push_back((values, clock.clone()));
        self.channel(peers.behind(distance), distance).open_receives += 1;
    }

    /// What was received, if both peers have got far enough. A send may wait for its receive but
    /// need not, so it can deadlock and yet orders nothing.
    pub fn complete(
        &mut self,
        peers: Peers,
        distance: usize,
        clock: &mut Clock,
    ) -> Option<Vec<Value>> {
        let still_open = (self.channel(peers.rank, distance).open_receives).checked_sub(1)?;
        let incoming = self.channel(peers.behind(distance), distance);
        let (mut values, sender) = incoming.under_way.pop_front()?;
        self.channel(peers.rank, distance).open_receives = still_open;
        clock.learn(&sender);
        if sender.call != clock.call {
            values.fill(Value::Junk);
        }
        Some(values)
    }

    fn channel(&mut self, sender: usize, distance: usize) -> &mut Channel {
        self.0.entry((sender, distance)).or_default()
    }
}
