//! Gives a rank its signal page: rank 0's if the device can use that, and otherwise one of its own.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use te_overlap_device::{Address, Error, Mapping, Memory, Result, SignalOp, Stream};

use crate::group::Group;
use crate::signals::page::Page;
use crate::signals::stream_ops::queue;
use crate::trust::Feature;

/// A page on which signals have been seen to work.
pub(super) struct PinnedPage {
    pub page: Page,
    pub memory: Memory,
    /// Why peers cannot raise their flags on it, if they cannot.
    pub objection: Option<String>,
}

/// Tries signals on `stream`, on a page and on `device_word`, which no one else uses.
pub(super) struct PageTrial<'a> {
    pub group: &'a Group,
    pub device_word: Address,
    pub stream: Stream<'a>,
}

impl PageTrial<'_> {
    /// `common` is rank 0's page, or why it has not come.
    pub fn choose(&self, common: Result<BorrowedFd>) -> Result<PinnedPage> {
        let (device, bytes) = (self.group.device(), Page::bytes(self.group.ranks()));
        let use_common = || {
            if self.group.config().separate_hosts {
                return Err(Error::Unavailable(
                    "the ranks are said to share no host".into(),
                ));
            }
            let mapping = Arc::new(Mapping::open(common?, bytes)?);
            let memory = device.pin(mapping.clone())?;
            self.try_out(
                mapping,
                memory,
                self.group.trust().allow(Feature::PageFlags).err(),
            )
        };
        use_common().or_else(|objection| {
            let (mapping, memory) = device.allocate_host(bytes)?;
            self.try_out(mapping, memory, Some(objection))
        })
    }

    /// Makes each kind of stream operation that calls make. It waits only for what it has seen arrive.
    fn try_out(
        &self,
        mapping: Arc<Mapping>,
        memory: Memory,
        objection: Option<Error>,
    ) -> Result<PinnedPage> {
        const VALUE: u32 = 0x7e57_0001;
        let page = Page {
            mapping,
            ranks: self.group.ranks(),
            holds_flags: false,
        };
        let (device, offset) = (&**self.group.device(), page.probe_offset(self.group.rank()));
        let (word, pair) = (
            memory.address() + offset,
            u64::from(VALUE) << 32 | u64::from(VALUE),
        );
        let run = |ops: &[SignalOp]| {
            // SAFETY: the words are this rank's own, and outlive the wait.
            unsafe { queue(device, ops, self.stream)? };
            device.finish_stream(self.stream)
        };
        run(&[
            SignalOp::Store(self.device_word, VALUE),
            SignalOp::StoreWide(word, pair),
        ])?;
        if page.mapping.word::<AtomicU64>(offset).load(SeqCst) != pair {
            return Err(Error::System(
                "a stream write does not reach host memory".into(),
            ));
        }
        run(&[
            SignalOp::Await(self.device_word, VALUE),
            SignalOp::AwaitPair(word, VALUE),
        ])?;
        Ok(PinnedPage {
            page,
            memory,
            objection: objection.map(|error| error.to_string()),
        })
    }
}
