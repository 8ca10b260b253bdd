//! GEMM, then reduce-scatter.
//!
//! ```text
//! main    | GEMM r+1, r+2 | GEMM r+3 ...      | GEMM r |         | sum heads | sum tails
//! copy                    | to r+1 | to r+2   | to r+3 | ... | tails      |
//! signal  open                                               | head |     | close
//! ```
//!
//! GEMMs write to the staging space, the rank's own rows last, as those need not travel. Each slot
//! goes straight to its owner, into slot r of that rank's buffer. Where the link is the limit, the
//! tails of the slots go last, so that only their sum is left when the link falls idle.

use std::ops::Range;

use super::sum::{self, Target};
use super::{Piece, cut, providers};
use crate::builder::{Builder, Gates, Pace, START};
use crate::{Action, Lane, Phase, Schedule, Space, Transport};

/// Returns the last sum.
pub(super) fn plan(builder: &mut Builder, schedule: &Schedule, target: Target) -> usize {
    let problem = builder.problem;
    let gates = builder.open(START, Pace::Urgent(problem.block()));
    let mut products = Vec::new();
    for rows in &schedule.gemms {
        let gemm = Action::Gemm {
            input: builder.own(Space::Input, rows.clone()),
            output: builder.own(Space::Staging, rows.clone()),
        };
        products.push((rows.clone(), builder.push(Lane::Main, &[], gemm)));
    }

    let scales = sum::share_scale(builder, &gates);
    let mut sender = Sender {
        done: vec![scales; problem.ranks],
        schedule,
        gates,
        products,
    };
    let sum = |builder: &mut Builder, arrived, rows| {
        let spaces = (Space::Staging, Space::Buffer);
        sum::plan(builder, Lane::Main, arrived, spaces, rows, target)
    };
    let own_rows = problem.slot(problem.rank).len();
    let head_rows = own_rows - schedule.tail.rows;

    for distance in 1..problem.ranks {
        sender.send(builder, distance, schedule.tail.split(problem, distance).0);
    }
    let mut last_rows = 0..own_rows;
    if schedule.tail.rows > 0 {
        let heads = builder.report(Phase::Head, &sender.done, Pace::Relaxed);
        sum(builder, heads, 0..head_rows);
        last_rows.start = head_rows;
        for distance in 1..problem.ranks {
            sender.send(builder, distance, schedule.tail.split(problem, distance).1);
        }
    }
    let arrived = builder.report(Phase::Close, &sender.done, Pace::Urgent(last_rows.len()));
    sum(builder, arrived, last_rows)
}

struct Sender<'a> {
    schedule: &'a Schedule,
    gates: Gates,
    products: Vec<Piece>,
    /// The latest transfer to the peer at each distance.
    done: Vec<usize>,
}

impl Sender<'_> {
    /// Sends `rows` of the product, all in the slot at `distance`, each piece as soon as it is ready.
    fn send(&mut self, builder: &mut Builder, distance: usize, rows: Range<usize>) {
        let problem = builder.problem;
        let ready = |rows: &Range<usize>| {
            [vec![self.gates[distance]], providers(&self.products, rows)].concat()
        };
        if problem.transport == Transport::Messages {
            let receive = sum::part_of(builder, problem.behind(distance), Space::Buffer);
            let send = builder.own(Space::Staging, rows.clone());
            self.done[distance] = builder.exchange(&ready(&rows), distance, send, receive);
            return;
        }
        let slot_start = problem.slot(problem.ahead(distance)).start;
        let landing = |row| problem.rank * problem.block() + (row - slot_start);
        for piece in cut(&rows, &self.schedule.gemms) {
            let landed = landing(piece.start)..landing(piece.end);
            let to = builder.at(distance, Space::Buffer, landed);
            let from = builder.own(Space::Staging, piece.clone());
            self.done[distance] = builder.copy(&ready(&piece), from, to);
        }
    }
}
