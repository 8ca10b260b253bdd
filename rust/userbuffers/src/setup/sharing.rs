//! Allocates the buffers and the page, and maps them on all ranks.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use te_overlap_device::{Error, Mapping, Result, Sharing};
use te_overlap_plan::Transport;

use super::layout::Layout;
use super::link::Link;
use super::path::Path;
use super::probe::{PinnedPage, Probe};
use super::record::Origin;
use super::rendezvous::Rendezvous;
use super::sockets::{Descriptors, Sockets, bytes_of, descriptor_of, handle_from};
use super::topology::{self, Description};
use crate::config::FirstContact;
use crate::group::Group;
use crate::process::{Peer, Process, Watch, all_survive};
use crate::signals::page::Page;
use crate::signals::stream_ops::{DeviceWords, Signals};
use crate::trust::Feature;

/// What a rank tells the others in the first round, beside its [`Description`].
#[derive(Serialize, Deserialize)]
struct Offer {
    /// How to reach its socket. Empty if it could not bind one.
    ticket: Vec<u8>,
    /// Its allocation's handle, unless that is a descriptor.
    handle: Vec<u8>,
    process: Process,
    group_id: u64,
    call_sum: u64,
    /// The random word, never 0, that peers must find in its allocation.
    mark: u32,
}

/// Tries one way of `sharing` together with all other ranks, in two rounds. With none the buffers
/// stay private, and only the page is shared. With `yields_to_nccl` it declines on links that suit
/// NCCL better.
pub(super) fn map_buffers(
    group: &Group,
    rendezvous: &mut Rendezvous,
    layout: Layout,
    sharing: Option<Sharing>,
    yields_to_nccl: bool,
) -> Result<(Link, Sockets)> {
    let (device, rank, ranks) = (group.device(), group.rank(), group.ranks());
    let (process, mut sockets) = (Process::current(), Sockets::bind());
    let mark = (RandomState::new().hash_one(group.id) >> 32) as u32 | 1;

    // The first round: each rank allocates, and rank 0 makes the page for all.
    let allocate = || {
        let (memory, handle) = match sharing {
            Some(sharing) => {
                group.trust().allow(Feature::SharedBuffers)?;
                let (memory, handle) = device.allocate_shared(layout.bytes, sharing)?;
                (memory, Some(handle))
            }
            None => (device.allocate(layout.bytes)?, None),
        };
        let probe = Probe::start(group, layout, memory.address(), mark)?;
        let make_page = || Ok::<_, Error>(Mapping::shared(Page::bytes(ranks))?.1);
        let page = (rank == 0).then(make_page).transpose()?;
        Ok((memory, handle, probe, page))
    };
    let offer = |(_, handle, ..): &(_, _, _, _)| {
        let offer = Offer {
            ticket: sockets.ticket(),
            handle: bytes_of(handle),
            process: process.clone(),
            group_id: group.id,
            call_sum: group.call_sum.load(Relaxed),
            mark,
        };
        (offer, Description::of(group))
    };
    let ((own, handle, probe, own_page), told) =
        rendezvous.settle("allocating its buffer", allocate(), offer)?;
    let (offers, gpus): (Vec<Offer>, Vec<Description>) = told.into_iter().unzip();
    for (peer, offer) in rendezvous.peers.iter_mut().zip(&offers) {
        peer.watch = process.watch(&offer.process);
        sockets.tickets.push(offer.ticket.clone());
        sockets.are_reachable &= offer.process.may_reach(&process);
    }

    let group_ids = Vec::from_iter(offers.iter().map(|offer| offer.group_id));
    let has_lost_a_peer = group.peer_ids.get().is_some_and(|ids| *ids != group_ids);
    // A call that only some ranks have made may yet fail the group.
    let is_out_of_step = offers.iter().any(|it| it.call_sum != offers[0].call_sum);
    rendezvous.wishes.new_group |= group.is_replaceable && (has_lost_a_peer || is_out_of_step);
    let is_proven = group.trust().proven == Some((group_ids.clone(), sharing));
    rendezvous.wishes.first_contact |= !is_proven && wants_check(group, &rendezvous.peers);
    let reason_for_nccl = topology::reason_for_nccl(&gpus).filter(|_| yields_to_nccl);
    rendezvous.wishes.nccl |= reason_for_nccl.is_some();

    // The second round: each rank maps and probes. Peers probe `own` until then, so it must outlast
    // a failure to import.
    let (peers, handle) = (&mut rendezvous.peers, descriptor_of(&handle));
    let mut descriptors = exchange_descriptors(group, peers, &sockets, &offers, &own_page, handle)?;
    if let (Err((origin, _)), Some(Sharing::Descriptor)) = (&descriptors, sharing) {
        rendezvous.origin = *origin;
    }
    let mut buffers = vec![0; ranks];
    buffers[rank] = own.address();
    let import = || {
        reason_for_nccl.map_or(Ok(()), |reason| Err(Error::Unavailable(reason)))?;
        let mut memory = Vec::new();
        if let Some(sharing) = sharing {
            for peer in (0..ranks).filter(|&peer| peer != rank) {
                let handle = handle_from(peer, &offers[peer].handle, &mut descriptors)?;
                let imported = device.import(layout.bytes, sharing, handle)?;
                buffers[peer] = imported.address();
                memory.push(imported);
            }
            probe.try_peers(&buffers, &Vec::from_iter(offers.iter().map(|it| it.mark)))?;
        }
        let common_page = match &descriptors {
            Ok(by_rank) => (own_page.as_ref().or(by_rank[0].first()).map(AsFd::as_fd))
                .ok_or_else(|| Error::System("the group's first rank sent no page".into())),
            Err((_, error)) => Err(error.clone()),
        };
        Ok((memory, probe.choose_page(common_page)?))
    };
    let objection = |(_, pinned): &(_, PinnedPage)| pinned.objection.clone();
    let ((mut memory, pinned), objections) =
        rendezvous.settle("mapping its peers' buffers", import(), objection)?;
    memory.extend([pinned.memory, own]);
    group.peer_ids.get_or_init(|| group_ids.clone());

    // The flags are in device memory if any rank objects to the page. NCCL carries its own.
    let objection = (rendezvous.peers.iter().zip(objections))
        .find_map(|(peer, reason)| Some(format!("on {}, {}", peer.identity, reason?)))
        .filter(|_| sharing.is_some());
    let copies_signals = objection.is_some();
    let in_each_buffer = |offset| buffers.iter().map(|start| start + offset).collect();
    let mut signals = Signals::on_page(pinned.page, rank);
    if copies_signals || sharing.is_none() {
        (signals.flags, signals.are_on_page) = (in_each_buffer(layout.flags), false);
        signals.device_words = copies_signals.then(|| DeviceWords {
            outgoing: buffers[rank] + layout.outgoing,
            alarms: in_each_buffer(layout.alarm),
        });
    }
    let link = Link {
        multicast: None,
        communicator: None,
        path: Path {
            transport: Transport::Copies,
            sharing,
            declined: Vec::from_iter(objection.map(|why| (Feature::PageFlags.name().into(), why))),
            copies_signals,
        },
        needs_check: false,
        layout,
        buffers,
        signals,
        peers: rendezvous.peers.clone(),
        group_ids,
        id: offers[0].mark,
        hardware: topology::hardware(group, &gpus, copies_signals)?,
        _memory: memory,
    };
    Ok((link, sockets))
}

/// Whether this rank's settings ask for the first-contact check among these `peers`.
fn wants_check(group: &Group, peers: &[Peer]) -> bool {
    let gpu_of = |peer: &Peer| Some(peer.identity.gpu.as_ref()?.uuid);
    let gpus = Vec::from_iter(peers.iter().filter_map(gpu_of));
    match group.config.first_contact {
        FirstContact::Auto => gpus.iter().any(|gpu| *gpu != gpus[0]),
        FirstContact::Always => group.ranks() > 1,
        FirstContact::Off => false,
    }
}

/// Rank 0 sends its `page`. Then every rank sends a pidfd of its own, if the others cannot open
/// one, and its allocation's `handle`, if that is a descriptor. Sockets that fail are no error yet,
/// as other handles do without them, unless the cause is a dead peer.
fn exchange_descriptors(
    group: &Group,
    peers: &mut [Peer],
    sockets: &Sockets,
    offers: &[Offer],
    page: &Option<OwnedFd>,
    handle: Option<BorrowedFd>,
) -> Result<Descriptors> {
    let process = &offers[group.rank()].process;
    let is_hidden = |from: &Offer| !process.shares_numbers_with(&from.process);
    let pidfd = offers.iter().any(is_hidden).then(|| process.open_pidfd());
    let pidfd = pidfd.flatten();
    let sent = Vec::from_iter(page.iter().chain(&pidfd).map(AsFd::as_fd).chain(handle));
    let mut received = sockets.exchange(group, peers, &sent);
    if let Err((Origin::AtAPeer, Error::System(_))) = received {
        all_survive(peers)?;
    }
    for (rank, descriptors) in received.iter_mut().flatten().enumerate() {
        let (before, after) = (usize::from(rank == 0), usize::from(handle.is_some()));
        let pidfd = (descriptors.len() > before + after).then(|| descriptors.remove(before));
        if let (Some(pidfd), watch @ Watch::Blind) = (pidfd, &mut peers[rank].watch) {
            *watch = offers[rank].process.watch_through(|| Some(pidfd));
        }
    }
    Ok(received)
}
