//! Binds all buffers to one multicast object, and tries it before it is trusted.

use te_overlap_device::{Error, Handle, Multicast, Result, Sharing};

use super::mapped::Mapped;
use super::probe::{Probe, WORD_BYTES};
use super::record::Origin;
use super::rendezvous::{Rendezvous, Settled};
use super::sockets::{Sockets, bytes_of, descriptor_of, handle_from};
use crate::group::Group;
use crate::trust::Feature;

/// Takes five rounds: rank 0 creates the object, all join it, all bind, all send, and all compare.
pub(super) fn bind(
    group: &Group,
    rendezvous: &mut Rendezvous,
    mapped: &Mapped,
    sharing: Sharing,
    sockets: &Sockets,
) -> Result<Box<dyn Multicast>> {
    let (device, rank, ranks) = (group.device(), group.rank(), group.ranks());
    let bytes = mapped.layout.bytes;
    let open = |theirs| device.open_multicast(ranks, bytes, sharing, theirs);
    let create = || match rank {
        0 => open(None).map(|(object, handle)| (Some(object), handle)),
        _ => Ok((None, None)),
    };
    let allowed = group.trust().allow(Feature::Multicast);
    let created = allowed.and_then(|()| create());
    let tell_handle = |(_, handle): &(_, Option<Handle>)| bytes_of(handle.as_ref());
    let Settled {
        kept: (created, handle),
        told: handles,
    } = rendezvous.settle("creating the multicast object", created, tell_handle)?;
    let mut descriptors = match sharing {
        Sharing::Descriptor => sockets.exchange(
            group,
            &mapped.peers,
            descriptor_of(handle.as_ref()).as_slice(),
        ),
        _ => Ok(vec![Vec::new()]),
    };
    rendezvous.origin = descriptors
        .as_ref()
        .err()
        .map_or(Origin::Here, |fault| fault.origin);
    let join = || {
        let mut object = match created {
            Some(object) => object,
            None => {
                let handle = handle_from(0, &handles[0], &mut descriptors)?;
                open(Some(handle))?.0
            }
        };
        object.join().map(|()| object)
    };
    let mut object = rendezvous.confirm("joining the multicast object", join())?;
    rendezvous.confirm(
        "binding its buffer for multicast",
        object.bind(rank, &mapped.buffers),
    )?;
    try_out(group, rendezvous, mapped, &*object).map(|()| object)
}

/// Each rank multicasts a word from its probe word. Then it looks for every rank's
/// word in its own allocation, and by a plain copy in the sender's.
fn try_out(
    group: &Group,
    rendezvous: &mut Rendezvous,
    mapped: &Mapped,
    object: &dyn Multicast,
) -> Result<()> {
    let (device, rank) = (group.device(), group.rank());
    let own = mapped.buffers[rank];
    let word_of = |sender: usize| (mapped.contact.group_ids[sender] & 0xffff_ffff) as u32 | 1;
    let send = || {
        let stream = device.create_stream(0)?;
        Probe::of(group, mapped.layout, stream.stream()).write_mark(own, word_of(rank))?;
        // SAFETY: only this rank writes its entry.
        unsafe { object.send(mapped.layout.probe_of(rank), WORD_BYTES, stream.stream())? };
        device.finish_stream(stream.stream()).map(|()| stream)
    };
    let stream = rendezvous.confirm("multicasting a word", send())?;
    let probe = Probe::of(group, mapped.layout, stream.stream());
    let compare = |sender: usize| {
        // SAFETY: all writes to the entries have ended.
        let read = |allocation| unsafe { probe.read(allocation, sender) };
        match [read(own)?, read(mapped.buffers[sender])?] == [word_of(sender); 2] {
            true => Ok(()),
            false => Err(Error::System(
                mapped.peers[sender]
                    .identity
                    .who("has a multicast that differs from a plain copy"),
            )),
        }
    };
    rendezvous.confirm(
        "reading the multicast words",
        (0..group.ranks()).try_for_each(compare),
    )
}
