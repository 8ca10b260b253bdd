//! Connects ranks that do not map each other's memory, through NCCL.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use te_overlap_device::{Device, Error, Result, lock};
use te_overlap_plan::Peers;

use super::link::Link;
use super::rendezvous::Rendezvous;
use crate::group::Group;
use crate::nccl::{Communicator, Exchange, MIN_PATIENCE, Nccl};
use crate::process::{all_alive, all_survive};

const TICK: Duration = Duration::from_millis(25);

/// Takes three rounds. All of a group's objects share one communicator. `why` is what ruled out
/// shared memory, if NCCL has not been asked for.
pub(super) fn connect(
    group: &Group,
    rendezvous: &mut Rendezvous,
    link: &Link,
    why: Option<String>,
) -> Result<Arc<Communicator>> {
    let (rank, ranks) = (group.rank(), group.ranks());
    let mut latest = lock(&group.communicator);
    let is_first_time = latest.is_none();
    let known = latest.clone().filter(|(ids, _)| *ids == link.group_ids);
    let known = rendezvous.bootstrap.communicator().or(known.unzip().1);

    // Each rank tells whether it has a communicator. If rank 0 has none, it sends an id for a new one.
    let loaded = Nccl::load().and_then(|nccl| match rank == 0 && known.is_none() {
        true => Ok((nccl.unique_id()?, nccl)),
        false => Ok((Vec::new(), nccl)),
    });
    let offer = |(id, _): &(Vec<u8>, _)| (known.is_some(), id.clone());
    let ((_, nccl), offers) = rendezvous.settle("loading NCCL", loaded, offer)?;
    let (have_communicators, ids): (Vec<_>, Vec<_>) = offers.into_iter().unzip();
    let create = move |_: &dyn Device| Communicator::create(nccl, &ids[0], rank, ranks);
    let communicator = match known {
        Some(known) if !have_communicators.contains(&false) => Ok(known),
        _ => with_patience(group, rendezvous, create).map(Arc::new),
    };
    let communicator = rendezvous.confirm("starting NCCL", communicator)?;

    let greeter = communicator.clone();
    let greet = move |device: &dyn Device| greet_all(device, &greeter, Peers { rank, ranks });
    let greeted = with_patience(group, rendezvous, greet);
    if greeted.is_err() {
        // A kernel that waits for a peer would hold up the freeing of memory.
        communicator.abort();
    }
    let greeted = rendezvous.confirm("greeting its peers over NCCL", greeted);
    greeted.inspect_err(|_| *latest = None)?;

    if let Some(why) = why.filter(|_| is_first_time && rank == 0) {
        let first = &link.peers[0].identity;
        log::warn!(
            "using NCCL, as the {ranks} ranks do not map each other's memory ({why}). Seen by {first}"
        );
    }
    *latest = Some((link.group_ids.clone(), communicator.clone()));
    Ok(communicator)
}

/// NCCL connects two ranks, and blocks for it, when they first exchange something.
fn greet_all(device: &dyn Device, communicator: &Arc<Communicator>, ring: Peers) -> Result<()> {
    let (stream, words) = (device.create_stream(0)?, device.allocate(4 * ring.ranks)?);
    let word = |owner| words.address() + 4 * owner..words.address() + 4 * (owner + 1);
    let (failed, failures) = channel();
    for distance in ring.distances() {
        let (to, from) = (ring.ahead(distance), ring.behind(distance));
        // As in a call, two messages go each way.
        let ranges = [(); 2].map(|()| (word(ring.rank), word(from)));
        let messages = Exchange { to, from, ranges };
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
    let patience = group.config.timeout.map(|it| it.max(MIN_PATIENCE));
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
