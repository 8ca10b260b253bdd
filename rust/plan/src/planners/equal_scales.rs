//! The check that the ranks of an FP8 all-gather have one scale, as only the bytes are gathered.
//!
//! Every rank gets the scale of each rank that has rows, and compares them with its own before its
//! call ends. So no rank needs word from another that its result is wrong. No GEMM waits for any of it.

use crate::builder::Builder;
use crate::plan::{Action, BATCH_COPIES, Lane, RowCopy};
use crate::problem::{Problem, Transport};
use crate::spaces::{Region, Space};

/// Sends this rank's scale to all peers, once all are open.
pub(super) fn send_to_all(builder: &mut Builder) {
    let (problem, peers) = (builder.problem, builder.problem.peers());
    if !problem.compares_scales() {
        return;
    }
    let distances = Vec::from_iter(peers.distances());
    if problem.transport == Transport::Messages {
        for distance in distances {
            let regions = message(problem, peers.rank, peers.behind(distance));
            builder.exchange(&[], distance, regions);
        }
    } else if problem.scale_owners().contains(&peers.rank) {
        for batch in distances.chunks(BATCH_COPIES) {
            let to_peer = |&distance: &usize| copy(problem, peers.rank, peers.ahead(distance));
            builder.copy(&[builder.all_open()], batch.iter().map(to_peer).collect());
        }
    }
}

/// The copy that gives `peer` the scale of `owner`, which this rank has or has been given.
pub(super) fn copy(problem: &Problem, owner: usize, peer: usize) -> RowCopy {
    RowCopy {
        from: held(problem, owner),
        to: Region::scales(peer, owner),
    }
}

/// What an exchange sends for the scale of `sent`, and where it receives that of `received`.
pub(super) fn message(problem: &Problem, sent: usize, received: usize) -> [Region; 2] {
    let if_any = |owner, region: Region| match problem.scale_owners().contains(&owner) {
        true => region,
        false => region.with_rows(0..0),
    };
    let landing = Region::scales(problem.rank, received);
    [if_any(sent, held(problem, sent)), if_any(received, landing)]
}

fn held(problem: &Problem, owner: usize) -> Region {
    match owner == problem.rank {
        true => problem.own(Space::Scale, 0..1),
        false => Region::scales(problem.rank, owner),
    }
}

/// Follows all of the all-gather's transfers and signals.
pub(super) fn compare(builder: &mut Builder) {
    if builder.problem.compares_scales() {
        let transfers = Vec::from_iter(builder.last(Lane::Copy));
        builder.push(Lane::Signal, &transfers, Action::CompareScales);
    }
}
