//! Sets up a window on all ranks together, or fails on all.
//!
//! Whatever a rank does alone, it reports in the next round of the caller's all-gather, so all ranks
//! take every decision on the same facts. The usual path takes two rounds, whatever the group's size.

pub(crate) mod bootstrap;
pub(crate) mod growth;
mod layout;
pub(crate) mod link;
mod messages;
mod multicast;
pub(crate) mod path;
mod probe;
mod record;
pub(crate) mod rendezvous;
mod sharing;
mod sockets;
mod topology;

use te_overlap_device::{Error, Result, Sharing};
use te_overlap_plan::Transport;

use crate::config::{Backend, OnFailure, SharingChoice};
use crate::group::Group;
use bootstrap::Bootstrap;
use layout::Layout;
use link::Link;
use rendezvous::{Rendezvous, refuse};

/// See [`Window::connect`](crate::Window::connect).
pub(crate) fn connect(
    group: &Group,
    bootstrap: &mut dyn Bootstrap,
    bytes: usize,
    terms: &[(&str, String)],
) -> Result<Link> {
    let config = &group.config;
    let is_restarting = config.on_failure == OnFailure::Restart;
    let usable = match group.is_replaceable {
        // A replay that will never be answered must fail the group now, and not once the new
        // object is in it. Calls that are out of step show in the first round, and replays do not.
        true if is_restarting && !group.watchdog.monitors().is_empty() => {
            group.device().finish_all()
        }
        true => Ok(()),
        false => group.check(),
    };
    let layout = usable.and_then(|()| Layout::new(bytes, group.ranks()));
    let layout = layout.map_err(|error| refuse(bootstrap, error))?;
    // An error names the first term that differs, so causes come before their effects.
    let basics = [
        ("te-overlap's version", env!("CARGO_PKG_VERSION").into()),
        ("the device", group.device().info().kind.to_string()),
        ("the group's size", group.ranks().to_string()),
    ];
    let size = [("the buffer's bytes", bytes.to_string())];
    let terms = [&basics[..], &config.terms, terms, &size].concat();
    let rendezvous = &mut Rendezvous::new(bootstrap, group, &terms)?;

    let declined = &mut Declined::default();
    let may_prefer_nccl =
        config.backend != Backend::Userbuffers && config.sharing == SharingChoice::Auto;
    let mut link = first_way_that_works(group, rendezvous, layout, may_prefer_nccl, declined)?;
    if link.is_none() && rendezvous.wishes.nccl {
        link = first_way_that_works(group, rendezvous, layout, false, declined)?;
    }
    link.ok_or_else(|| Error::Setup(format!(
        "the ranks cannot reach each other ({}). `te-overlap doctor` shows what this machine offers",
        declined.reasons()
    )))
}

/// See [`Window::connect_by_nccl`](crate::Window::connect_by_nccl).
pub(crate) fn connect_by_nccl(
    group: &Group,
    bootstrap: &mut dyn Bootstrap,
    bytes: usize,
) -> Result<Link> {
    let layout = Layout::new(bytes, group.ranks())?;
    let rendezvous = &mut Rendezvous::new(bootstrap, group, &[])?;
    let (mut link, _) = sharing::map_buffers(group, rendezvous, layout, None, false)?;
    if group.ranks() > 1 {
        link.communicator = Some(messages::connect(group, rendezvous, &link, None)?);
        link.path.transport = Transport::Messages;
    }
    Ok(link)
}

/// The ways to try, in order. `None` maps nothing.
fn ways(group: &Group) -> Vec<Option<Sharing>> {
    let mut ways = Vec::from([Sharing::Descriptor, Sharing::Fabric, Sharing::Ipc].map(Some));
    match group.config.sharing {
        _ if group.ranks() == 1 || group.config.backend == Backend::Nccl => ways.clear(),
        SharingChoice::Prefer(first) => ways.sort_by_key(|&way| way != Some(first)),
        SharingChoice::Off => ways.clear(),
        SharingChoice::Auto => {}
    }
    if ways.is_empty() || group.config.backend != Backend::Userbuffers {
        ways.push(None);
    }
    ways
}

/// The ways that have been tried in vain, each as its name and the reason.
#[derive(Default)]
struct Declined(Vec<(String, String)>);

impl Declined {
    /// Notes a way that is unavailable, and gives `None` for it. Other errors end set-up.
    fn note<T>(&mut self, way: &str, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(Error::Unavailable(reason)) => {
                self.0.push((way.into(), reason));
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    fn reasons(&self) -> String {
        if self.0.is_empty() {
            return "sharing is switched off".into();
        }
        Vec::from_iter(self.0.iter().map(|(way, why)| format!("{way}: {why}"))).join("; ")
    }
}

/// With `may_prefer_nccl`, shared buffers are passed over where the GPUs' links suit NCCL better.
fn first_way_that_works(
    group: &Group,
    rendezvous: &mut Rendezvous,
    layout: Layout,
    may_prefer_nccl: bool,
    declined: &mut Declined,
) -> Result<Option<Link>> {
    for sharing in ways(group) {
        let yields_to_nccl = sharing.is_some() && may_prefer_nccl;
        if yields_to_nccl && rendezvous.wishes.nccl {
            continue;
        }
        let name = sharing.map_or("private memory".into(), |sharing| sharing.to_string());
        let mapped = sharing::map_buffers(group, rendezvous, layout, sharing, yields_to_nccl);
        let Some((mut link, sockets)) = declined.note(&name, mapped)? else {
            continue;
        };
        declined.0.append(&mut link.path.declined);
        if let Some(sharing) = sharing.filter(|_| group.config.multicast) {
            let bound = multicast::bind(group, rendezvous, &link, sharing, &sockets);
            link.multicast = declined.note("multicast", bound)?;
            if link.multicast.is_some() {
                link.path.transport = Transport::Multicast;
            }
        } else if sharing.is_none() && group.ranks() > 1 {
            if group.config.backend == Backend::Userbuffers {
                break;
            }
            let why = (group.config.backend != Backend::Nccl).then(|| declined.reasons());
            let connected = messages::connect(group, rendezvous, &link, why);
            link.communicator = declined.note("nccl", connected)?;
            if link.communicator.is_none() {
                break;
            }
            link.path.transport = Transport::Messages;
        }
        link.path.declined = std::mem::take(&mut declined.0);
        link.needs_check = rendezvous.wishes.first_contact;
        return Ok(Some(link));
    }
    Ok(None)
}
