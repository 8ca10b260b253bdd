//! Tries mappings before they are trusted: peers' memory with copies each way, and the signal page
//! with stream writes and waits.
//!
//! Each allocation has a probe word for each rank, and a rank writes only its own words.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use te_overlap_device::{Address, Error, Mapping, Memory, OwnedStream, Result, SignalOp};

use super::layout::Layout;
use crate::group::Group;
use crate::signals::page::Page;
use crate::signals::stream_ops::queue;
use crate::trust::Feature;

/// The size of a probe word.
pub(super) const WORD_BYTES: usize = size_of::<u32>();

/// One rank's probes for one window.
pub(super) struct Probe<'a> {
    group: &'a Group,
    layout: Layout,
    /// This rank's allocation.
    own: Address,
    pub stream: OwnedStream,
}

/// A page on which signals have been seen to work.
pub(super) struct PinnedPage {
    pub page: Page,
    pub memory: Memory,
    /// Why peers cannot raise their flags on it, if they cannot.
    pub objection: Option<String>,
}

impl<'a> Probe<'a> {
    /// Writes `mark` to this rank's word in its `own` allocation, which no peer may be reading.
    pub fn start(group: &'a Group, layout: Layout, own: Address, mark: u32) -> Result<Self> {
        let (device, word) = (group.device(), own + layout.probe_of(group.rank()));
        let (stream, source) = (device.create_stream(0)?, &raw const mark as Address);
        // SAFETY: the mark outlives the wait, and no call has used the word yet.
        unsafe { device.copy(word, source, WORD_BYTES, stream.stream())? };
        device.finish_stream(stream.stream())?;
        Ok(Self {
            group,
            layout,
            own,
            stream,
        })
    }

    /// Reads `rank`'s word in `allocation`.
    ///
    /// # Safety
    /// The allocation must be mapped, and nothing else may write the word meanwhile.
    pub unsafe fn read(&self, allocation: Address, rank: usize) -> Result<u32> {
        let (device, stream) = (self.group.device(), self.stream.stream());
        let (mut value, word) = (0_u32, allocation + self.layout.probe_of(rank));
        // SAFETY: the value outlives the wait, and the caller vouches for the word.
        unsafe { device.copy(&raw mut value as Address, word, WORD_BYTES, stream)? };
        device.finish_stream(stream).map(|()| value)
    }

    /// Reads each peer's mark. Only once that is right does it copy a word to that peer, as a signal
    /// between hosts does, and read it back.
    pub fn try_peers(&self, allocations: &[Address], marks: &[u32]) -> Result<()> {
        let (device, rank, stream) = (self.group.device(), self.group.rank(), self.stream.stream());
        let ours = self.layout.probe_of(rank);
        for (peer, &theirs) in allocations.iter().enumerate().filter(|it| it.0 != rank) {
            let buffer = format!("the buffer of its group's rank {peer}");
            let fault = |what| Err(Error::System(format!("{buffer} maps, but {what}")));
            // SAFETY: the allocation is mapped, the peer has written its mark, and only this rank
            // writes its own word.
            unsafe {
                if self.read(theirs, peer)? != marks[peer] {
                    return fault("does not hold what that rank wrote");
                }
                device.copy(theirs + ours, self.own + ours, WORD_BYTES, stream)?;
                if self.read(theirs, rank)? != marks[rank] {
                    return fault("takes no copies");
                }
            }
        }
        Ok(())
    }

    /// Takes rank 0's page if that has come and the device can use it, and otherwise a private one.
    pub fn choose_page(&self, common: Result<BorrowedFd>) -> Result<PinnedPage> {
        let (device, bytes) = (self.group.device(), Page::bytes(self.group.ranks()));
        let use_common = || {
            if self.group.config.separate_hosts {
                let reason = "the ranks are said to share no host";
                return Err(Error::Unavailable(reason.into()));
            }
            let mapping = Arc::new(Mapping::open(common?, bytes)?);
            let objection = self.group.trust().allow(Feature::PageFlags).err();
            self.try_page((mapping.clone(), device.pin(mapping)?), objection)
        };
        use_common().or_else(|error| self.try_page(device.allocate_host(bytes)?, Some(error)))
    }

    /// Makes each kind of stream operation that calls make. It waits only for what it has seen arrive.
    fn try_page(&self, pinned: (Arc<Mapping>, Memory), error: Option<Error>) -> Result<PinnedPage> {
        use SignalOp::{Await, AwaitPair, Store, StoreWide};
        const VALUE: u32 = 0x7e57_0001;
        const PAIR: u64 = (VALUE as u64) << 32 | VALUE as u64;
        let (mapping, memory) = pinned;
        let page = Page::new(mapping, &memory, self.group.ranks());
        let word = &page.row(self.group.rank()).probe;
        let (on_page, on_device) = (page.address_of(word), self.own + self.layout.outgoing);
        let (device, stream) = (&**self.group.device(), self.stream.stream());
        let run = |ops: &[SignalOp]| {
            // SAFETY: the words are this rank's own, and outlive the wait.
            unsafe { queue(device, ops, stream)? };
            device.finish_stream(stream)
        };
        run(&[Store(on_device, VALUE), StoreWide(on_page, PAIR)])?;
        if word.load(SeqCst) != PAIR {
            let reason = "a stream write does not reach host memory";
            return Err(Error::System(reason.into()));
        }
        run(&[Await(on_device, VALUE), AwaitPair(on_page, VALUE)])?;
        let objection = error.map(|error| error.to_string());
        Ok(PinnedPage {
            page,
            memory,
            objection,
        })
    }
}
