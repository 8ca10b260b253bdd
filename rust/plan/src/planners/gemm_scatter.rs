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

use super::ready_rows::{ReadyRows, cut};
use super::{fused_scatter, sum};
use crate::builder::{Builder, START};
use crate::fused::SlotRows;
use crate::handshake::{Lowering, Pace};
use crate::plan::{Action, Lane, Phase, RowCopy, StepId};
use crate::problem::Transport;
use crate::schedule::{Schedule, Tail};
use crate::spaces::Space;

/// In one batch. No peer hears of a batch until all of it has gone, so it is short.
const MAX_CHUNKS: usize = 4;

/// Returns the last sum.
pub(super) fn plan(builder: &mut Builder, schedule: &Schedule) -> StepId {
    let (problem, tail) = (builder.problem, schedule.tail);
    if let Some(fused) = &schedule.fused {
        return fused_scatter::plan(builder, fused, tail);
    }
    builder.open(START, Pace::Urgent(problem.slots().block()));
    let mut products = ReadyRows::default();
    for rows in &schedule.gemms {
        let [input, output] =
            [Space::Input, Space::Staging].map(|it| problem.own(it, rows.clone()));
        let gemm = builder.push(Lane::Main, &[], Action::Gemm { input, output });
        products.add(rows.clone(), gemm);
    }
    sum::share_scale(builder);

    // The rows that `rows_for` gives for each distance, cut where the GEMMs are.
    let chunks = |rows_for: fn(Tail, _, _) -> _| {
        let of_peer = |distance| {
            let cuts = cut(&rows_for(tail, problem, distance), &schedule.gemms);
            (cuts.into_iter()).map(move |rows| SlotRows { distance, rows })
        };
        Vec::from_iter(problem.peers().distances().flat_map(of_peer))
    };
    match problem.transport == Transport::Messages {
        true => exchange(builder, &products),
        false => send_when_made(builder, &chunks(Tail::sent_first), &products),
    }
    let unsummed = sum_heads(builder, tail, 1);
    send_when_made(builder, &chunks(Tail::held_back), &products);
    let pace = Pace::Urgent(unsummed.len());
    let arrived = builder.report(Phase::Close, pace, Lowering::InOwnStep);
    sum::plan(builder, arrived, unsummed)
}

/// With a tail, signals that the heads have gone, the last of them to `last_peers`. If this rank holds
/// tails back, it sums the heads meanwhile. Returns the rows of its slot that are still to be summed.
pub(super) fn sum_heads(builder: &mut Builder, tail: Tail, last_peers: usize) -> Range<usize> {
    let mut unsummed = 0..builder.problem.own_slot().len();
    if tail.rows > 0 && tail.peers == 0 {
        builder.report(Phase::Head, Pace::Relaxed, Lowering::InLastSignal);
    } else if tail.rows > 0 {
        let arrived = builder.report(Phase::Head, Pace::Split(last_peers), Lowering::InOwnStep);
        unsummed.start = unsummed.end - tail.rows;
        sum::plan(builder, arrived, 0..unsummed.start);
    }
    unsummed
}

/// Sends each peer its slot of the product as a message.
fn exchange(builder: &mut Builder, products: &ReadyRows) {
    let (problem, own_rows) = (builder.problem, 0..builder.problem.own_slot().len());
    for distance in problem.peers().distances() {
        let send = problem.own(Space::Staging, problem.slot_at(distance));
        let receive = sum::part_from(problem, problem.peers().behind(distance), &own_rows);
        builder.exchange(&products.providers(&send.rows), distance, [send, receive]);
    }
}

/// Chunks go in one batch if they wait for the same GEMMs. A GEMM that an earlier transfer has waited
/// for does not count.
fn send_when_made(builder: &mut Builder, chunks: &[SlotRows], products: &ReadyRows) {
    let (problem, sent) = (builder.problem, builder.last_transfer());
    let awaited_gemms = |chunk: &SlotRows| {
        let mut gemms = products.providers(&chunk.rows);
        gemms.retain(|&gemm| !builder.follows(sent, gemm));
        gemms
    };
    let runs = chunks.chunk_by(|a, b| {
        problem.may_batch(a.distance)
            && problem.may_batch(b.distance)
            && a.distance != b.distance
            && awaited_gemms(a) == awaited_gemms(b)
    });
    for batch in Vec::from_iter(runs.flat_map(|run| run.chunks(MAX_CHUNKS))) {
        let gemms = batch.iter().flat_map(|it| products.providers(&it.rows));
        send(builder, &Vec::from_iter(gemms), batch, None);
    }
}

/// Sends `columns` of some rows of the product to their owners in one step, unless there are no rows.
pub(super) fn send(
    builder: &mut Builder,
    after: &[StepId],
    chunks: &[SlotRows],
    columns: Option<Range<usize>>,
) {
    let (problem, slots) = (builder.problem, builder.problem.slots());
    let copy_of = |SlotRows { distance, rows }: &SlotRows| {
        let owner = problem.peers().ahead(*distance);
        let landing = slots.in_block(problem.rank, &slots.within(owner, rows));
        RowCopy {
            from: (problem.own(Space::Staging, rows.clone())).only(columns.clone()),
            to: (problem.at(*distance, Space::Buffer, landing)).only(columns.clone()),
        }
    };
    let copies = Vec::from_iter(chunks.iter().filter(|it| !it.rows.is_empty()).map(copy_of));
    if !copies.is_empty() {
        builder.copy(after, copies);
    }
}
