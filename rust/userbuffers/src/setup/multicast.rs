//! Binds all buffers to one multicast object, and tries it before it is trusted.

use te_overlap_device::{Error, Multicast, Result, Sharing};

use super::link::Link;
use super::probe::{Probe, WORD_BYTES};
use super::rendezvous::Rendezvous;
use super::sockets::{Sockets, bytes_of, descriptor_of, handle_from};
use crate::group::Group;
use crate::trust::Feature;

/// Takes five rounds: rank 0 creates the object, all join it, all bind, all send, and all compare.
pub(super) fn bind(
    group: &Group,
    rendezvous: &mut Rendezvous,
    link: &Link,
    sharing: Sharing,
    sockets: &Sockets,
) -> Result<Box<dyn Multicast>> {
    let (device, rank, ranks) = (group.device(), group.rank(), group.ranks());
    let (bytes, own) = (link.layout.bytes, link.buffers[rank]);
    let open = |theirs| device.open_multicast(ranks, bytes, sharing, theirs);
    let allowed = group.trust().allow(Feature::Multicast);
    let created = allowed.and_then(|()| match rank {
        0 => open(None).map(|(object, handle)| (Some(object), handle)),
        _ => Ok((None, None)),
    });
    let tell_handle = |(_, handle): &_| bytes_of(handle);
    let ((created, handle), handles) =
        rendezvous.settle("creating the multicast object", created, tell_handle)?;

    let mut descriptors = Ok(vec![Vec::new()]);
    if sharing == Sharing::Descriptor {
        descriptors = sockets.exchange(group, &link.peers, descriptor_of(&handle).as_slice());
    }
    if let Err((origin, _)) = descriptors {
        rendezvous.origin = origin;
    }
    let import = || Ok(open(Some(handle_from(0, &handles[0], &mut descriptors)?))?.0);
    let joined = (created.map_or_else(import, Ok)).and_then(|mut it| it.join().map(|()| it));
    let mut object = rendezvous.confirm("joining the multicast object", joined)?;
    let bound = object.bind(rank, &link.buffers);
    rendezvous.confirm("binding its buffer for multicast", bound)?;

    // Each rank multicasts its probe word. Then it looks for every rank's word in its own
    // allocation, and by a plain copy in the sender's.
    let word_of = |sender: usize| (link.group_ids[sender] & 0xffff_ffff) as u32 | 1;
    let sent = Probe::start(group, link.layout, own, word_of(rank)).and_then(|probe| {
        let stream = probe.stream.stream();
        // SAFETY: only this rank writes its word.
        unsafe { object.send(link.layout.probe_of(rank), WORD_BYTES, stream)? };
        device.finish_stream(stream).map(|()| probe)
    });
    let probe = rendezvous.confirm("multicasting a word", sent)?;
    let compared = (0..ranks).try_for_each(|sender| {
        // SAFETY: all writes to the words have ended.
        let read = |allocation| unsafe { probe.read(allocation, sender) };
        if [read(own)?, read(link.buffers[sender])?] == [word_of(sender); 2] {
            return Ok(());
        }
        let fault = "has a multicast that differs from a plain copy";
        Err(Error::System(link.peers[sender].identity.who(fault)))
    });
    rendezvous.confirm("reading the multicast words", compared)?;
    Ok(object)
}
