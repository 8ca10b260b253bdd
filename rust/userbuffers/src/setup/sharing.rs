//! Allocates the buffers and the page, and maps them on all ranks.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use te_overlap_device::{Address, Error, Handle, Mapping, Memory, OwnedStream, Result, Sharing};
use te_overlap_ipcsocket::Endpoint;
use te_overlap_plan::Hardware;

use super::layout::Layout;
use super::links::{self, Description};
use super::mapped::Mapped;
use super::page::{PageTrial, PinnedPage};
use super::probe::Probe;
use super::record::Origin;
use super::rendezvous::{Rendezvous, Settled};
use super::sockets::{Contact, Descriptors, Sockets, bytes_of, descriptor_of, handle_from};
use crate::config::{FirstContact, MIN_RATE};
use crate::group::Group;
use crate::process::{Process, Watch, all_survive};
use crate::signals::flags::FlagPlace;
use crate::signals::page::Page;
use crate::signals::stream_ops::{DeviceWords, Signals};
use crate::trust::{self, Feature};

/// What a rank allocates by itself.
struct Allocated {
    memory: Memory,
    /// Lets peers map `memory`, if it is to be shared.
    handle: Option<Handle>,
    /// The signal page, which rank 0 makes for all.
    page: Option<OwnedFd>,
    /// For the probes.
    stream: OwnedStream,
}

/// What a rank tells the others in the first round.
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

/// What a rank has mapped and probed by the second round.
struct Imported {
    /// Each rank's allocation; 0 where it is not mapped.
    buffers: Vec<Address>,
    peers_memory: Vec<Memory>,
    page: PinnedPage,
}

/// One way of sharing, which a rank tries together with all others.
pub(super) struct Attempt<'a> {
    pub group: &'a Group,
    pub layout: Layout,
    /// With none the buffers stay private, and only the page is shared.
    pub sharing: Option<Sharing>,
    /// Whether links that suit NCCL better are a reason to decline.
    pub yields_to_nccl: bool,
}

impl Attempt<'_> {
    /// Takes two rounds.
    pub fn map_buffers(&self, rendezvous: &mut Rendezvous) -> Result<(Mapped, Sockets)> {
        let (group, process) = (self.group, Process::current());
        let endpoint = Endpoint::bind().map_err(|error| Error::System(error.to_string()));
        let mark = (RandomState::new().hash_one(group.id) >> 32) as u32 | 1;
        let offer = |own: &Allocated| {
            let offer = Offer {
                ticket: endpoint
                    .as_ref()
                    .map_or(Vec::new(), |endpoint| endpoint.ticket().to_bytes().to_vec()),
                handle: bytes_of(own.handle.as_ref()),
                process: process.clone(),
                group_id: group.id,
                call_sum: group.call_sum.load(Relaxed),
                mark,
            };
            (offer, Description::of(group))
        };
        let Settled { kept: own, told } =
            rendezvous.settle("allocating its buffer", self.allocate(mark), offer)?;
        let (offers, links): (Vec<Offer>, Vec<Description>) = told.into_iter().unzip();
        for (peer, offer) in rendezvous.peers.iter_mut().zip(&offers) {
            peer.watch = process.watch(&offer.process);
        }
        let contact = trust::Contact {
            group_ids: offers.iter().map(|offer| offer.group_id).collect(),
            sharing: self.sharing,
        };
        rendezvous.wishes.new_group |= group.has_lost_a_peer(&contact.group_ids);
        // A call that only some ranks have made may yet fail the group.
        let is_out_of_step = offers
            .iter()
            .any(|offer| offer.call_sum != offers[0].call_sum);
        rendezvous.wishes.new_group |= is_out_of_step && group.is_replaceable();
        rendezvous.wishes.first_contact |= self.wants_check(rendezvous, &contact);
        let reason_for_nccl = links::reason_for_nccl(&links).filter(|_| self.yields_to_nccl);
        rendezvous.wishes.nccl |= reason_for_nccl.is_some();

        let contacts: Vec<_> = offers
            .iter()
            .map(|offer| Contact {
                ticket: &offer.ticket,
                is_reachable: offer.process.may_reach(&process),
            })
            .collect();
        let sockets = Sockets::new(endpoint, &contacts);
        let mut descriptors = self.exchange_descriptors(rendezvous, &sockets, &own, &offers)?;

        // Peers probe `own.memory` until the round, so it must outlast a failure to import.
        let imported = match reason_for_nccl {
            Some(reason) => Err(Error::Unavailable(reason)),
            None => self.import(&own, &offers, &mut descriptors),
        };
        if let (Err(fault), Some(Sharing::Descriptor)) = (&descriptors, self.sharing) {
            rendezvous.origin = fault.origin;
        }
        let objection = |imported: &Imported| imported.page.objection.clone();
        let Settled {
            kept: imported,
            told: objections,
        } = rendezvous.settle("mapping its peers' buffers", imported, objection)?;
        group.remember_peers(&contact.group_ids);

        let objections = rendezvous.peers.iter().zip(objections);
        let mut objections = objections
            .filter_map(|(peer, reason)| Some(format!("on {}, {}", peer.identity, reason?)));
        let page_declined = objections.next().filter(|_| self.sharing.is_some());
        let place = match page_declined {
            Some(_) => FlagPlace::Device,
            None => FlagPlace::Page,
        };
        let mut memory = imported.peers_memory;
        memory.push(own.memory);
        let mapped = Mapped {
            layout: self.layout,
            signals: self.signals(imported.page, &imported.buffers, place),
            page_declined,
            buffers: imported.buffers,
            peers: rendezvous.peers.clone(),
            contact,
            id: offers[0].mark,
            hardware: with_usable_rates(links::hardware(group, &links, place))?,
            _memory: memory,
        };
        Ok((mapped, sockets))
    }

    fn wants_check(&self, rendezvous: &Rendezvous, contact: &trust::Contact) -> bool {
        let gpus = rendezvous
            .peers
            .iter()
            .filter_map(|peer| peer.identity.gpu.as_ref());
        let gpus: Vec<_> = gpus.map(|gpu| gpu.uuid).collect();
        let applies = match self.group.config().first_contact {
            FirstContact::Auto => gpus.iter().any(|gpu| *gpu != gpus[0]),
            FirstContact::Always => self.group.ranks() > 1,
            FirstContact::Off => false,
        };
        applies && self.group.trust().proven.as_ref() != Some(contact)
    }

    fn allocate(&self, mark: u32) -> Result<Allocated> {
        let (device, bytes) = (self.group.device(), self.layout.bytes);
        let (memory, handle) = match self.sharing {
            Some(sharing) => {
                self.group.trust().allow(Feature::SharedBuffers)?;
                let (memory, handle) = device.allocate_shared(bytes, sharing)?;
                (memory, Some(handle))
            }
            None => (device.allocate(bytes)?, None),
        };
        let stream = device.create_stream(0)?;
        Probe::of(self.group, self.layout, stream.stream()).write_mark(memory.address(), mark)?;
        let make_page = || Mapping::shared(Page::bytes(self.group.ranks()));
        let page = (self.group.rank() == 0).then(make_page).transpose()?;
        Ok(Allocated {
            memory,
            handle,
            page: page.map(|(_, descriptor)| descriptor),
            stream,
        })
    }

    /// Rank 0 sends its page. Then every rank sends a pidfd of its own, if the others cannot open
    /// one, and its allocation, if that has a descriptor. Sockets that fail are no error yet, as other
    /// handles do without them, unless the cause is a dead peer.
    fn exchange_descriptors(
        &self,
        rendezvous: &mut Rendezvous,
        sockets: &Sockets,
        own: &Allocated,
        offers: &[Offer],
    ) -> Result<Descriptors> {
        let process = &offers[self.group.rank()].process;
        let is_hidden = !offers
            .iter()
            .all(|offer| process.shares_numbers_with(&offer.process));
        let pidfd = is_hidden.then(|| process.open_pidfd()).flatten();
        let handle = descriptor_of(own.handle.as_ref());
        let sent: Vec<_> = own
            .page
            .iter()
            .chain(&pidfd)
            .map(AsFd::as_fd)
            .chain(handle)
            .collect();
        let mut received = sockets.exchange(self.group, &rendezvous.peers, &sent);

        let is_peers_fault = |fault: &super::sockets::Fault| {
            fault.origin == Origin::AtAPeer && matches!(fault.error, Error::System(_))
        };
        if received.as_ref().is_err_and(is_peers_fault) {
            all_survive(&rendezvous.peers)?;
        }
        for (rank, descriptors) in received.iter_mut().flatten().enumerate() {
            let (before, after) = (usize::from(rank == 0), usize::from(handle.is_some()));
            let pidfd = (descriptors.len() > before + after).then(|| descriptors.remove(before));
            if let (Some(pidfd), watch @ Watch::Blind) = (pidfd, &mut rendezvous.peers[rank].watch)
            {
                *watch = offers[rank].process.watch_through(|| Some(pidfd));
            }
        }
        Ok(received)
    }

    fn import(
        &self,
        own: &Allocated,
        offers: &[Offer],
        descriptors: &mut Descriptors,
    ) -> Result<Imported> {
        let (device, rank, ranks) = (self.group.device(), self.group.rank(), self.group.ranks());
        let (mut buffers, mut peers_memory) = (vec![0; ranks], Vec::new());
        buffers[rank] = own.memory.address();
        if let Some(sharing) = self.sharing {
            for peer in (0..ranks).filter(|&peer| peer != rank) {
                let handle = handle_from(peer, &offers[peer].handle, descriptors)?;
                let memory = device.import(self.layout.bytes, sharing, handle)?;
                buffers[peer] = memory.address();
                peers_memory.push(memory);
            }
            let marks: Vec<_> = offers.iter().map(|offer| offer.mark).collect();
            Probe::of(self.group, self.layout, own.stream.stream()).try_peers(&buffers, &marks)?;
        }
        let common_page = match descriptors {
            Ok(by_rank) => (own.page.as_ref().or(by_rank[0].first()).map(AsFd::as_fd))
                .ok_or_else(|| Error::System("the group's first rank sent no page".into())),
            Err(fault) => Err(fault.error.clone()),
        };
        let trial = PageTrial {
            group: self.group,
            device_word: buffers[rank] + self.layout.outgoing,
            stream: own.stream.stream(),
        };
        Ok(Imported {
            page: trial.choose(common_page)?,
            buffers,
            peers_memory,
        })
    }

    fn signals(&self, pinned: PinnedPage, buffers: &[Address], place: FlagPlace) -> Signals {
        let (rank, layout) = (self.group.rank(), self.layout);
        let page = Page {
            holds_flags: self.sharing.is_some() && place == FlagPlace::Page,
            ..pinned.page
        };
        let flags_of = |owner| match page.holds_flags {
            true => pinned.memory.address() + page.flags_offset(owner),
            false => buffers[owner] + layout.flags,
        };
        Signals {
            rank,
            flags: (0..page.ranks).map(flags_of).collect(),
            device_words: (place == FlagPlace::Device).then(|| DeviceWords {
                outgoing: buffers[rank] + layout.outgoing,
                alarms: buffers.iter().map(|start| start + layout.alarm).collect(),
            }),
            page,
            pinned_page: pinned.memory,
        }
    }
}

/// Refuses rates with which the cost model could not plan.
fn with_usable_rates(hardware: Hardware) -> Result<Hardware> {
    let Hardware {
        sm_gflops,
        memory_gbps,
        link_gbps,
        ..
    } = hardware;
    if [sm_gflops, memory_gbps, link_gbps]
        .iter()
        .all(|&rate| rate >= MIN_RATE)
    {
        return Ok(hardware);
    }
    Err(Error::Setup(format!(
        "the group's rank 0 has {sm_gflops:?} GFLOP/s an SM, memory of {memory_gbps:?} GB/s and \
         a link of {link_gbps:?} GB/s; each must be at least {MIN_RATE}"
    )))
}
