//! Connects ranks that do not map each other's memory, through NCCL.

use std::sync::{Arc, PoisonError};

use super::{Layout, Mapped, Rendezvous};
use crate::nccl::Message;
use crate::{Backend, Communicator, Group, Nccl, Result};

/// Takes three rounds. All of a group's objects share one communicator. `why` is what ruled out
/// shared memory.
pub(super) fn connect(
    group: &Group,
    rendezvous: &mut Rendezvous,
    mapped: &Mapped,
    layout: Layout,
    why: &str,
) -> Result<Arc<Communicator>> {
    let (rank, ranks) = (group.rank(), group.ranks());
    let mut latest = group
        .communicator
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    let known = latest
        .as_ref()
        .filter(|it| it.0 == mapped.group_ids)
        .map(|it| it.1.clone());
    let (given, first_time) = (rendezvous.bootstrap.communicator(), latest.is_none());
    let known = given.or(known);

    let prepare = || {
        let nccl = Nccl::load()?;
        Ok((
            if rank == 0 && known.is_none() {
                nccl.unique_id()?
            } else {
                Vec::new()
            },
            nccl,
        ))
    };
    let ((_, nccl), offers) = rendezvous.settle(prepare(), |it| (it.0.clone(), known.is_some()))?;
    let communicator = match known {
        Some(known) if offers.iter().all(|it| it.1) => Ok(known),
        _ => Communicator::create(nccl, &offers[0].0, rank, ranks).map(Arc::new),
    };
    let communicator = rendezvous.confirm(communicator)?;

    // NCCL connects two ranks, and blocks for it, when they first exchange something.
    let warm_up = || {
        let (device, scales) = (group.device(), mapped.buffers[rank] + layout.scales);
        let stream = device.create_stream(0)?;
        for distance in 1..ranks {
            let (to, from) = ((rank + distance) % ranks, (rank + ranks - distance) % ranks);
            let entry = |peer, owner| Message {
                peer,
                address: scales + 4 * owner,
                bytes: 4,
            };
            let messages = (entry(to, rank), entry(from, from));
            // SAFETY: no call has used the table of scales yet, and it outlives the wait.
            unsafe { communicator.exchange(&**device, messages, stream.stream(), drop)? };
        }
        device.finish_stream(stream.stream())
    };
    rendezvous.confirm(warm_up())?;

    if first_time && rank == 0 && group.settings().backend != Backend::Nccl {
        log::warn!("using NCCL, as the {ranks} ranks do not map each other's memory ({why})");
    }
    *latest = Some((mapped.group_ids.clone(), communicator.clone()));
    Ok(communicator)
}
