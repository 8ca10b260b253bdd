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
use crate::{Action, BATCH_COPIES, Lane, Phase, Schedule, Space, Transport};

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

    sender.send(builder, |distance| schedule.tail.split(problem, distance).0);
    let mut last_rows = 0..own_rows;
    if schedule.tail.rows > 0 {
        let heads = builder.report(Phase::Head, &sender.done, Pace::Relaxed, false);
        sum(builder, heads, 0..head_rows);
        last_rows.start = head_rows;
        sender.send(builder, |distance| schedule.tail.split(problem, distance).1);
    }
    let pace = Pace::Urgent(last_rows.len());
    let arrived = builder.report(Phase::Close, &sender.done, pace, true);
    sum(builder, arrived, last_rows)
}

struct Sender<'a> {
    schedule: &'a Schedule,
    gates: Gates,
    products: Vec<Piece>,
    /// The latest transfer to the peer at each distance.
    done: Vec<usize>,
}

/// Rows of the product, and the distance of their owner.
type Parcel = (Range<usize>, usize);

impl Sender<'_> {
    /// Sends `rows(distance)` of the product to each peer, each piece as soon as it is ready.
    fn send(&mut self, builder: &mut Builder, rows: impl Fn(usize) -> Range<usize>) {
        let problem = builder.problem;
        if problem.transport == Transport::Messages {
            return (1..problem.ranks).for_each(|it| self.exchange(builder, (rows(it), it)));
        }
        let mut parcels = Vec::new();
        for distance in 1..problem.ranks {
            let pieces = cut(&rows(distance), &self.schedule.gemms);
            parcels.extend(pieces.into_iter().map(|it| (it, distance)));
        }

        // Pieces go together if one GEMM makes them, or if all are made before the link is free.
        let sent = self.done[problem.ranks - 1];
        let made_by = |rows: &Range<usize>| {
            let mut gemms = providers(&self.products, rows);
            gemms.retain(|&it| !builder.follows(sent, it));
            gemms
        };
        let together = |a: &Parcel, b: &Parcel| {
            problem.may_batch(a.1)
                && problem.may_batch(b.1)
                && a.1 != b.1
                && made_by(&a.0) == made_by(&b.0)
        };
        let runs = parcels.chunk_by(together);
        let batches: Vec<_> = runs.flat_map(|it| it.chunks(BATCH_COPIES)).collect();
        batches.into_iter().for_each(|it| self.copy(builder, it));
    }

    fn ready(&self, parcels: &[Parcel]) -> Vec<usize> {
        let steps = |(rows, distance): &Parcel| {
            [vec![self.gates[*distance]], providers(&self.products, rows)].concat()
        };
        parcels.iter().flat_map(steps).collect()
    }

    fn exchange(&mut self, builder: &mut Builder, parcel: Parcel) {
        let (send, distance) = (builder.own(Space::Staging, parcel.0.clone()), parcel.1);
        let receive = sum::part_of(builder, builder.problem.behind(distance), Space::Buffer);
        self.done[distance] = builder.exchange(&self.ready(&[parcel]), distance, send, receive);
    }

    fn copy(&mut self, builder: &mut Builder, parcels: &[Parcel]) {
        let problem = builder.problem;
        let route = |(rows, distance): &Parcel| {
            let slot_start = problem.slot(problem.ahead(*distance)).start;
            let landing = |row| problem.rank * problem.block() + (row - slot_start);
            let landed = landing(rows.start)..landing(rows.end);
            let to = builder.at(*distance, Space::Buffer, landed);
            (builder.own(Space::Staging, rows.clone()), to)
        };
        let copies: Vec<_> = parcels.iter().map(route).collect();
        let action = match <[_; 1]>::try_from(copies) {
            Ok([(from, to)]) => Action::Copy { from, to },
            Err(copies) => Action::Batch { copies },
        };
        let step = builder.push(Lane::Copy, &self.ready(parcels), action);
        parcels.iter().for_each(|it| self.done[it.1] = step);
    }
}
