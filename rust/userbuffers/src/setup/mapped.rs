//! The memory of a window, as one rank sees it.

use std::sync::Arc;

use te_overlap_device::{Address, Mapping, Memory, Result, Sharing};
use te_overlap_plan::Hardware;

use super::layout::Layout;
use crate::group::Group;
use crate::identity::Identity;
use crate::process::Peer;
use crate::signals::page::Page;
use crate::signals::stream_ops::Signals;
use crate::trust::Contact;

/// What a rank has mapped, and what it has learnt of its peers in doing so.
pub(crate) struct Mapped {
    pub layout: Layout,
    /// Each rank's allocation; 0 where it is not mapped.
    pub buffers: Vec<Address>,
    pub signals: Signals,
    /// Why the flags are in device memory, if they are.
    pub page_declined: Option<String>,
    pub peers: Vec<Peer>,
    pub contact: Contact,
    /// Tells this window from others, and is the same on all ranks.
    pub id: u32,
    /// The same on all ranks, so that they plan alike.
    pub hardware: Hardware,
    /// Keeps `buffers` mapped.
    pub _memory: Vec<Memory>,
}

impl Mapped {
    /// This rank's memory alone. Every peer's buffer is said to be at `peers`, and every peer's
    /// flags are this rank's, so that a signal passes the sender's own wait.
    pub fn mirrored(group: &Group, layout: Layout, peers: Address) -> Result<Self> {
        let (device, rank, ranks) = (group.device(), group.rank(), group.ranks());
        let (memory, _) = device.allocate_shared(layout.bytes, Sharing::Descriptor)?;
        let (mapping, _) = Mapping::shared(Page::bytes(ranks))?;
        let page = Page {
            mapping: Arc::new(mapping),
            ranks,
            holds_flags: true,
        };
        let pinned_page = device.pin(page.mapping.clone())?;
        let mut buffers = vec![peers; ranks];
        buffers[rank] = memory.address();
        let peer = |rank| Peer {
            identity: Identity::in_job(rank, ranks).on(&**device),
            ..Peer::default()
        };
        Ok(Self {
            layout,
            buffers,
            signals: Signals {
                rank,
                flags: vec![pinned_page.address() + page.flags_offset(rank); ranks],
                page,
                pinned_page,
                device_words: None,
            },
            page_declined: None,
            peers: (0..ranks).map(peer).collect(),
            contact: Contact {
                group_ids: Vec::new(),
                sharing: None,
            },
            id: 0,
            hardware: group.config().hardware,
            _memory: vec![memory],
        })
    }
}
