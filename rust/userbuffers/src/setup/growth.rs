//! Adds memory to a window that is set up already, on all ranks together or on none.

use std::os::fd::AsFd;

use serde::{Deserialize, Serialize};
use te_overlap_device::{Error, Handle, Result};
use te_overlap_ipcsocket::Endpoint;

use super::Link;
use super::bootstrap::Bootstrap;
use super::rendezvous::{Rendezvous, Settled};
use super::sockets::{Contact, Sockets, bytes_of, handle_from};
use crate::group::Group;

/// What a rank tells the others in the first round.
#[derive(Serialize, Deserialize)]
struct Offer {
    /// How to reach its socket. Empty if it could not bind one.
    ticket: Vec<u8>,
    /// Its allocation's handle, unless that is a descriptor.
    handle: Vec<u8>,
}

/// Shares each rank's outcome of allocating, and then has it `import` the handle of each peer, if
/// there are handles. It takes two rounds.
pub(crate) fn exchange<Own, Peers>(
    (group, link): (&Group, &Link),
    bootstrap: &mut dyn Bootstrap,
    allocated: Result<(Own, Option<Handle>)>,
    mut import: impl FnMut(usize, Handle) -> Result<Peers>,
) -> Result<(Own, Vec<Peers>)> {
    let mut rendezvous = Rendezvous::new(bootstrap, group, Vec::new())?;
    rendezvous.peers.clone_from(&link.mapped.peers);
    let endpoint = Endpoint::bind().map_err(|error| Error::System(error.to_string()));
    let ticket = endpoint.as_ref().map(|it| it.ticket().to_bytes().to_vec());
    let offer = |(_, handle): &(Own, Option<Handle>)| Offer {
        ticket: ticket.unwrap_or_default(),
        handle: bytes_of(handle.as_ref()),
    };
    let Settled {
        kept: (own, handle),
        told: offers,
    } = (rendezvous.settle("allocating more memory", allocated, offer)).map_err(as_final)?;

    let mut descriptors = Ok(Vec::new());
    if let Some(Handle::Descriptor(descriptor)) = &handle {
        let contacts = Vec::from_iter(offers.iter().map(|offer| Contact {
            ticket: &offer.ticket,
            is_reachable: true,
        }));
        let sockets = Sockets::new(endpoint, &contacts);
        descriptors = sockets.exchange(group, &rendezvous.peers, &[descriptor.as_fd()]);
    }
    let imported = (0..group.ranks())
        .filter(|&peer| handle.is_some() && peer != group.rank())
        .map(|peer| {
            import(
                peer,
                handle_from(peer, &offers[peer].handle, &mut descriptors)?,
            )
        })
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
