//! Sets up a window on all ranks together, or fails on all.
//!
//! Whatever a rank does alone, it reports in the next round of the caller's all-gather, so all ranks
//! take every decision on the same facts. The usual path takes two rounds, whatever the group's size.

pub(crate) mod bootstrap;
pub(crate) mod growth;
mod layout;
mod links;
mod mapped;
mod messages;
mod multicast;
mod page;
pub(crate) mod path;
mod probe;
mod record;
pub(crate) mod rendezvous;
mod sharing;
mod sockets;

use std::sync::Arc;

use te_overlap_device::{Address, Error, Multicast, Result, Sharing};
use te_overlap_plan::Transport;

use crate::config::{Backend, OnFailure, SharingChoice};
use crate::group::Group;
use crate::nccl::Communicator;
use crate::trust::Feature;
use bootstrap::Bootstrap;
use layout::Layout;
use mapped::Mapped;
use path::Path;
use rendezvous::{Rendezvous, refuse};
use sharing::Attempt;

/// The outcome of set-up.
pub(crate) struct Link {
    /// Dropped before the memory that it is bound to.
    pub multicast: Option<Box<dyn Multicast>>,
    pub communicator: Option<Arc<Communicator>>,
    pub mapped: Mapped,
    pub path: Path,
    /// Whether some rank wants the path tried with real calls.
    pub needs_check: bool,
}

impl Link {
    /// See [`Window::connect`](crate::Window::connect).
    pub fn connect(
        group: &Group,
        bootstrap: &mut dyn Bootstrap,
        bytes: usize,
        terms: &[(&str, String)],
    ) -> Result<Self> {
        let is_restarting = group.config().on_failure == OnFailure::Restart;
        let usable = match group.is_replaceable() {
            // A replay that will never be answered must fail the group now, and not once the new
            // object is in it. Calls that are out of step show in the first round, and replays do not.
            true if is_restarting && group.watchdog.has_windows() => group.device().finish_all(),
            true => Ok(()),
            false => group.check(),
        };
        let layout = usable.and_then(|()| Layout::new(bytes, group.ranks()));
        let layout = layout.map_err(|error| refuse(bootstrap, error))?;
        // An error names the first term that differs, so causes come before their effects.
        let basics = [
            (
                "te-overlap's version",
                env!("CARGO_PKG_VERSION").to_string(),
            ),
            ("the device", group.device().info().kind.to_string()),
            ("the group's size", group.ranks().to_string()),
        ];
        let size = [("the buffer's bytes", bytes.to_string())];
        let terms = (basics.iter().chain(&group.config().terms))
            .chain(terms)
            .chain(&size);
        let terms = terms
            .map(|(name, value)| (name.to_string(), value.clone()))
            .collect();
        let mut rendezvous = Rendezvous::new(bootstrap, group, terms)?;
        let mut search = Search {
            group,
            layout,
            declined: Declined::default(),
        };
        let config = group.config();
        let free = config.backend != Backend::Userbuffers && config.sharing == SharingChoice::Auto;
        let preference = if free {
            Preference::ByLinks
        } else {
            Preference::SharedBuffers
        };
        let mut link = search.first_way_that_works(&mut rendezvous, preference)?;
        if link.is_none() && rendezvous.wishes.nccl {
            link = search.first_way_that_works(&mut rendezvous, Preference::SharedBuffers)?;
        }
        link.ok_or_else(|| Error::Setup(format!(
            "the ranks cannot reach each other ({}). `te-overlap doctor` shows what this machine offers",
            search.declined.reasons()
        )))
    }

    /// See [`Window::mirrored`](crate::Window::mirrored).
    pub fn mirrored(group: &Group, bytes: usize, peers: Address) -> Result<Self> {
        Ok(Self {
            multicast: None,
            communicator: None,
            mapped: Mapped::mirrored(group, Layout::new(bytes, group.ranks())?, peers)?,
            path: Path {
                transport: Transport::Copies,
                sharing: Some(Sharing::Descriptor),
                declined: Vec::new(),
                copies_signals: false,
            },
            needs_check: false,
        })
    }
}

/// The ways to try, in order. `None` maps nothing.
fn ways(group: &Group) -> Vec<Option<Sharing>> {
    let config = group.config();
    let mut ways = [Sharing::Descriptor, Sharing::Fabric, Sharing::Ipc]
        .map(Some)
        .to_vec();
    match config.sharing {
        SharingChoice::Prefer(first) => ways.sort_by_key(|&way| way != Some(first)),
        SharingChoice::Off => ways.clear(),
        SharingChoice::Auto => {}
    }
    if group.ranks() == 1 || config.backend == Backend::Nccl {
        ways.clear();
    }
    if ways.is_empty() || config.backend != Backend::Userbuffers {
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
        let each = self
            .0
            .iter()
            .map(|(way, reason)| format!("{way}: {reason}"));
        each.collect::<Vec<_>>().join("; ")
    }
}

/// What comes first where both shared buffers and NCCL would work.
#[derive(Clone, Copy, PartialEq)]
enum Preference {
    ByLinks,
    SharedBuffers,
}

/// The search for a way by which the ranks reach each other.
struct Search<'a> {
    group: &'a Group,
    layout: Layout,
    declined: Declined,
}

impl Search<'_> {
    fn first_way_that_works(
        &mut self,
        rendezvous: &mut Rendezvous,
        preference: Preference,
    ) -> Result<Option<Link>> {
        let (group, declined) = (self.group, &mut self.declined);
        for sharing in ways(group) {
            let yields_to_nccl = sharing.is_some() && preference == Preference::ByLinks;
            if yields_to_nccl && rendezvous.wishes.nccl {
                continue;
            }
            let name = sharing.map_or("private memory".into(), |sharing| sharing.to_string());
            let attempt = Attempt {
                group,
                layout: self.layout,
                sharing,
                yields_to_nccl,
            };
            let Some((mapped, sockets)) = declined.note(&name, attempt.map_buffers(rendezvous))?
            else {
                continue;
            };
            let page_declined = mapped.page_declined.clone();
            declined
                .0
                .extend(page_declined.map(|reason| (Feature::PageFlags.name().into(), reason)));
            let (mut multicast, mut communicator, mut transport) = (None, None, Transport::Copies);
            if let Some(sharing) = sharing.filter(|_| group.config().multicast) {
                let attempt = multicast::bind(group, rendezvous, &mapped, sharing, &sockets);
                multicast = declined.note("multicast", attempt)?;
                if multicast.is_some() {
                    transport = Transport::Multicast;
                }
            } else if sharing.is_none() && group.ranks() > 1 {
                if group.config().backend == Backend::Userbuffers {
                    break;
                }
                let attempt = messages::connect(group, rendezvous, &mapped, &declined.reasons());
                communicator = declined.note("nccl", attempt)?;
                if communicator.is_none() {
                    break;
                }
                transport = Transport::Messages;
            }
            let path = Path {
                transport,
                sharing,
                declined: std::mem::take(&mut declined.0),
                copies_signals: mapped.page_declined.is_some(),
            };
            return Ok(Some(Link {
                multicast,
                communicator,
                mapped,
                path,
                needs_check: rendezvous.wishes.first_contact,
            }));
        }
        Ok(None)
    }
}
