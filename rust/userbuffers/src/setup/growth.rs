//! Adds memory to a window that is set up already, on all ranks together or on none.

use te_overlap_device::{Error, Handle, Memory, Result};

use super::bootstrap::Bootstrap;
use super::rendezvous::Rendezvous;
use super::sockets::{Sockets, bytes_of, descriptor_of, handle_from};
use crate::group::Group;
use crate::process::Peer;

/// Shares each rank's outcome of allocating, and then has it `import` the handle of each peer, if
/// there are handles. It takes two rounds, and returns this rank's memory and its peers'.
pub(crate) fn exchange(
    group: &Group,
    peers: &[Peer],
    bootstrap: &mut dyn Bootstrap,
    allocated: Result<(Memory, Option<Handle>)>,
    mut import: impl FnMut(usize, Handle) -> Result<Memory>,
) -> Result<(Memory, Vec<Memory>)> {
    let (mut rendezvous, mut sockets) = (Rendezvous::new(bootstrap, group, &[])?, Sockets::bind());
    rendezvous.peers = peers.into();
    let offer = |(_, handle): &_| (sockets.ticket(), bytes_of(handle));
    let settled = rendezvous.settle("allocating more memory", allocated, offer);
    let ((own, handle), offers) = settled.map_err(as_final)?;
    let handles: Vec<_>;
    (sockets.tickets, handles) = offers.into_iter().unzip();

    let send = |descriptor| sockets.exchange(group, peers, &[descriptor]);
    let mut descriptors = descriptor_of(&handle).map_or(Ok(Vec::new()), send);
    let imported = (0..group.ranks())
        .filter(|&peer| handle.is_some() && peer != group.rank())
        .map(|peer| import(peer, handle_from(peer, &handles[peer], &mut descriptors)?))
        .collect();
    let imported = rendezvous.confirm("mapping its peers' new memory", imported);
    Ok((own, imported.map_err(as_final)?))
}

/// The window has its path, so there is no other way to try.
fn as_final(error: Error) -> Error {
    match error {
        Error::Unavailable(reason) => Error::Setup(reason),
        other => other,
    }
}
