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

use super::fused_scatter;
use super::pieces::{Piece, cut, providers};
use super::sum::{self, Sum, Target};
use crate::builder::{Builder, START};
use crate::handshake::{Gates, Handshake, LatestTransfers, Lowering, Pace};
use crate::plan::{Action, Lane, Phase, RowCopy, StepId};
use crate::problem::Transport;
use crate::schedule::{Schedule, Tail};
use crate::spaces::Space;

/// In one batch. No peer hears of a batch until all of it has gone, so it is short.
const MAX_RING_CHUNKS: usize = 4;

/// Returns the last sum.
pub(super) fn plan(
    builder: &mut Builder,
    handshake: &Handshake,
    schedule: &Schedule,
    target: Target,
) -> StepId {
    let (problem, tail) = (builder.problem, schedule.tail);
    if let Some(fused) = &schedule.fused {
        return fused_scatter::plan(builder, handshake, (fused, tail), target);
    }
    let rows_per_peer = problem.slots().block();
    let gates = handshake.open(builder, START, Pace::Urgent { rows_per_peer });
    let mut products = Vec::new();
    for rows in schedule.gemms.iter().cloned() {
        let gemm = Action::Gemm {
            input: problem.own(Space::Input, rows.clone()),
            output: problem.own(Space::Staging, rows.clone()),
        };
        let step = builder.push(Lane::Main, &[], gemm);
        products.push(Piece { rows, step });
    }

    let mut sender = Sender {
        transfers: LatestTransfers::new(problem, sum::share_scale(builder, &gates)),
        schedule,
        gates,
        products,
    };
    let sum = Sum {
        lane: Lane::Main,
        own_part: Space::Staging,
        other_parts: Space::Buffer,
        target,
    };
    sender.send(builder, |distance| tail.sent_first(problem, distance));
    let mut unsummed = 0..problem.own_slot().len();
    if tail.rows > 0 {
        let heads = report_heads(builder, handshake, &sender.transfers, tail, 1);
        if tail.peers > 0 {
            unsummed.start = unsummed.end - tail.rows;
            sum.plan(builder, heads, 0..unsummed.start);
            sender.send(builder, |distance| tail.held_back(problem, distance));
        }
    }
    let rows_per_peer = unsummed.len();
    let (pace, lowering) = (Pace::Urgent { rows_per_peer }, Lowering::InOwnStep);
    let arrived = handshake.report(builder, Phase::Close, &sender.transfers, pace, lowering);
    sum.plan(builder, arrived, unsummed)
}

/// Returns the step after which all peers' heads are here. The last transfer was to `last_peers`.
pub(super) fn report_heads(
    builder: &mut Builder,
    handshake: &Handshake,
    transfers: &LatestTransfers,
    tail: Tail,
    last_peers: usize,
) -> StepId {
    let (pace, lowering) = match tail.peers {
        0 => (Pace::Relaxed, Lowering::InLastSignal),
        // A sum waits for them.
        _ => (
            Pace::Split {
                urgent_peers: last_peers,
            },
            Lowering::InOwnStep,
        ),
    };
    handshake.report(builder, Phase::Head, transfers, pace, lowering)
}

struct Sender<'a> {
    schedule: &'a Schedule,
    gates: Gates,
    products: Vec<Piece>,
    transfers: LatestTransfers,
}

/// Rows of the product, for the peer that owns them.
struct RingChunk {
    rows: Range<usize>,
    distance: usize,
}

impl Sender<'_> {
    /// Sends `rows_for(distance)` of the product to each peer, each piece as soon as it is ready.
    fn send(&mut self, builder: &mut Builder, rows_for: impl Fn(usize) -> Range<usize>) {
        let problem = builder.problem;
        let mut ring_chunks = Vec::new();
        for distance in problem.peers().distances() {
            let rows = rows_for(distance);
            if problem.transport == Transport::Messages {
                self.exchange(builder, RingChunk { rows, distance });
            } else {
                let pieces = cut(&rows, &self.schedule.gemms).into_iter();
                ring_chunks.extend(pieces.map(|rows| RingChunk { rows, distance }));
            }
        }

        // Ring chunks go together if they wait for the same GEMMs. A GEMM that an earlier transfer has
        // waited for does not count.
        let sent = self.transfers.last();
        let awaited_gemms = |ring_chunk: &RingChunk| {
            let mut gemms = providers(&self.products, &ring_chunk.rows);
            gemms.retain(|&gemm| !builder.follows(sent, gemm));
            gemms
        };
        let together = |a: &RingChunk, b: &RingChunk| {
            problem.may_batch(a.distance)
                && problem.may_batch(b.distance)
                && a.distance != b.distance
                && awaited_gemms(a) == awaited_gemms(b)
        };
        let runs = ring_chunks.chunk_by(together);
        let batches: Vec<_> = runs.flat_map(|run| run.chunks(MAX_RING_CHUNKS)).collect();
        for batch in batches {
            self.copy(builder, batch);
        }
    }

    /// The steps after which the ring chunks have been made, and their owners are open.
    fn ready(&self, ring_chunks: &[RingChunk]) -> Vec<StepId> {
        let steps = |ring_chunk: &RingChunk| {
            let gate = vec![self.gates.peer(ring_chunk.distance)];
            [gate, providers(&self.products, &ring_chunk.rows)].concat()
        };
        ring_chunks.iter().flat_map(steps).collect()
    }

    fn exchange(&mut self, builder: &mut Builder, ring_chunk: RingChunk) {
        let (problem, distance) = (builder.problem, ring_chunk.distance);
        let send = problem.own(Space::Staging, ring_chunk.rows.clone());
        let receive = sum::part_from(problem, problem.peers().behind(distance), Space::Buffer);
        let step = builder.exchange(&self.ready(&[ring_chunk]), distance, send, receive);
        self.transfers.set(distance, step);
    }

    fn copy(&mut self, builder: &mut Builder, ring_chunks: &[RingChunk]) {
        let (problem, slots) = (builder.problem, builder.problem.slots());
        let copy_of = |RingChunk { rows, distance }: &RingChunk| {
            let owner = problem.peers().ahead(*distance);
            let landing = slots.in_block(problem.rank, &slots.within(owner, rows));
            RowCopy {
                from: problem.own(Space::Staging, rows.clone()),
                to: problem.at(*distance, Space::Buffer, landing),
            }
        };
        let step = builder.copy_all(
            &self.ready(ring_chunks),
            ring_chunks.iter().map(copy_of).collect(),
        );
        for ring_chunk in ring_chunks {
            self.transfers.set(ring_chunk.distance, step);
        }
    }
}
