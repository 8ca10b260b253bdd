//! Connects ranks that do not map each other's memory, through NCCL.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use te_overlap_device::{Device, Error, Result, lock};
use te_overlap_plan::Peers;

use super::mapped::Mapped;
use super::rendezvous::{Rendezvous, Settled};
use crate::config::Backend;
use crate::group::{Group, KnownCommunicator};
use crate::nccl::{Communicator, MIN_PATIENCE, Message, Nccl, SendReceive};
use crate::process::{all_alive, all_survive};

const TICK: Duration = Duration::from_millis(25);

/// What a rank tells the others in the first round.
#[derive(Clone, Serialize, Deserialize)]
struct Offer {
    /// Whether it has a communicator of these ranks already.
    has_communicator: bool,
    /// NCCL's id for a new one. Only rank 0 makes it, and only if it has none.
    unique_id: Vec<u8>,
}

/// Takes three rounds. All of a group's objects share one communicator. `why` is what ruled out
/// shared memory.
pub(super) fn connect(
    group: &Group,
    rendezvous: &mut Rendezvous,
    mapped: &Mapped,
    why: &str,
) -> Result<Arc<Communicator>> {
    let (rank, ranks) = (group.rank(), group.ranks());
    let mut latest = lock(&group.communicator);
    let known = latest
        .as_ref()
        .filter(|known| known.group_ids == mapped.contact.group_ids)
        .map(|known| known.communicator.clone());
    let (given, first_time) = (rendezvous.bootstrap.communicator(), latest.is_none());
    let known = given.or(known);

    let prepare = || {
        let (nccl, has_communicator) = (Nccl::load()?, known.is_some());
        let unique_id = match rank == 0 && !has_communicator {
            true => nccl.unique_id()?,
            false => Vec::new(),
        };
        Ok((
            nccl,
            Offer {
                has_communicator,
                unique_id,
            },
        ))
    };
    let Settled {
        kept: (nccl, _),
        told: offers,
    } = rendezvous.settle("loading NCCL", prepare(), |(_, offer)| offer.clone())?;
    let communicator = match known {
        Some(known) if offers.iter().all(|offer| offer.has_communicator) => Ok(known),
        _ => with_patience(group, rendezvous, move |_| {
            Communicator::create(nccl, &offers[0].unique_id, rank, ranks).map(Arc::new)
        }),
    };
    let communicator = rendezvous.confirm("starting NCCL", communicator)?;

    let greeter = communicator.clone();
    let greeted = with_patience(group, rendezvous, move |device| {
        greet_all(device, &greeter, rank, ranks)
    });
    if greeted.is_err() {
        // A kernel that waits for a peer would hold up the freeing of memory.
        communicator.abort();
    }
    rendezvous
        .confirm("greeting its peers over NCCL", greeted)
        .inspect_err(|_| *latest = None)?;

    if first_time && rank == 0 && group.config().backend != Backend::Nccl {
        let first = &mapped.peers[0].identity;
        log::warn!(
            "using NCCL, as the {ranks} ranks do not map each other's memory ({why}). Seen by {first}"
        );
    }
    *latest = Some(KnownCommunicator {
        group_ids: mapped.contact.group_ids.clone(),
        communicator: communicator.clone(),
    });
    Ok(communicator)
}

/// NCCL connects two ranks, and blocks for it, when they first exchange something.
fn greet_all(
    device: &dyn Device,
    communicator: &Arc<Communicator>,
    rank: usize,
    ranks: usize,
) -> Result<()> {
    let (stream, words) = (device.create_stream(0)?, device.allocate(4 * ranks)?);
    let (ring, (failed, failures)) = (Peers { rank, ranks }, channel());
    for distance in ring.distances() {
        let (to, from) = (ring.ahead(distance), ring.behind(distance));
        let word = |peer, owner| Message {
            peer,
            address: words.address() + 4 * owner,
            bytes: 4,
        };
        // As in a call, two messages go each way.
        let messages = [SendReceive {
            send: word(to, rank),
            receive: word(from, from),
        }; 2];
        let failed = failed.clone();
        let report = move |error| drop(failed.send(error));
        // SAFETY: the words outlive the wait, and nothing reads those that are received.
        unsafe { communicator.exchange(device, messages, stream.stream(), report)? };
        // While a call blocks the communicator cannot be aborted, so no kernel may be waiting then.
        device.finish_stream(stream.stream())?;
        if let Ok(error) = failures.try_recv() {
            return Err(error);
        }
    }
    Ok(())
}

/// NCCL waits for ever for a rank that has failed. So a thread does the `work`, and is left behind
/// if a peer exits or the time is up.
fn with_patience<T: Send + 'static>(
    group: &Group,
    rendezvous: &Rendezvous,
    work: impl FnOnce(&dyn Device) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (device, (done, outcome)) = (group.device().clone(), channel());
    // Any use of a CUDA device makes it the new thread's current one, which NCCL takes.
    let work = move || done.send(device.create_event().and_then(|_| work(&*device)));
    let thread = std::thread::Builder::new().spawn(work);
    let thread = thread.map_err(Error::os("starting a thread for NCCL"))?;
    let patience = group
        .config()
        .timeout
        .map(|timeout| timeout.max(MIN_PATIENCE));
    let start = Instant::now();
    loop {
        match outcome.recv_timeout(TICK) {
            Err(RecvTimeoutError::Timeout) => all_alive(&rendezvous.peers)?,
            ended => {
                let _ = thread.join();
                let result = ended.map_err(|_| Error::System("NCCL's thread has failed".into()))?;
                // NCCL fails as soon as a dying peer's sockets close.
                if result.is_err() {
                    all_survive(&rendezvous.peers)?;
                }
                return result;
            }
        }
        if let Some(patience) = patience.filter(|&patience| start.elapsed() > patience) {
            return Err(Error::System(format!(
                "NCCL has not reached all ranks within {patience:?}. NCCL_DEBUG=WARN may show why"
            )));
        }
    }
}
