//! The outcome of set-up on one rank.

use std::sync::Arc;

use te_overlap_device::{Address, Mapping, Memory, Multicast, Result, Sharing};
use te_overlap_plan::{Hardware, Transport};

use super::layout::Layout;
use super::path::Path;
use crate::group::Group;
use crate::identity::Identity;
use crate::nccl::Communicator;
use crate::process::Peer;
use crate::signals::page::Page;
use crate::signals::stream_ops::Signals;

/// What a rank has mapped for a window, and what it has learnt of its peers in doing so.
pub(crate) struct Link {
    /// Dropped before the memory that it is bound to.
    pub multicast: Option<Box<dyn Multicast>>,
    pub communicator: Option<Arc<Communicator>>,
    pub path: Path,
    /// Whether some rank wants the path tried with real calls.
    pub needs_check: bool,
    pub layout: Layout,
    /// Each rank's allocation; 0 where it is not mapped.
    pub buffers: Vec<Address>,
    pub signals: Signals,
    pub peers: Vec<Peer>,
    /// The id of each rank's group.
    pub group_ids: Vec<u64>,
    /// Tells this window from others, and is the same on all ranks.
    pub id: u32,
    /// The same on all ranks, so that they plan alike.
    pub hardware: Hardware,
    /// Keeps the page pinned and `buffers` mapped.
    pub _memory: Vec<Memory>,
}

impl Link {
    /// See [`Window::mirrored`](crate::Window::mirrored). Every peer's flags are this rank's, so
    /// that a signal passes the sender's own wait.
    pub fn mirrored(group: &Group, bytes: usize, peers: Address) -> Result<Self> {
        let (device, rank, ranks) = (group.device(), group.rank(), group.ranks());
        let layout = Layout::new(bytes, ranks)?;
        let (memory, _) = device.allocate_shared(layout.bytes, Sharing::Descriptor)?;
        let mapping = Arc::new(Mapping::shared(Page::bytes(ranks))?.0);
        let pinned = device.pin(mapping.clone())?;
        let page = Page::new(mapping, &pinned, ranks);
        let mut buffers = vec![peers; ranks];
        buffers[rank] = memory.address();
        let peer = |rank| Peer::new(Identity::in_job(rank, ranks).on(&**device));
        let mut signals = Signals::on_page(page, rank);
        signals.flags = vec![signals.flags[rank]; ranks];
        Ok(Self {
            multicast: None,
            communicator: None,
            path: Path {
                transport: Transport::Copies,
                sharing: Some(Sharing::Descriptor),
                declined: Vec::new(),
                copies_signals: false,
            },
            needs_check: false,
            layout,
            buffers,
            signals,
            peers: (0..ranks).map(peer).collect(),
            group_ids: Vec::new(),
            id: 0,
            hardware: group.config.hardware,
            _memory: vec![pinned, memory],
        })
    }
}
