//! The caller's all-gather, on which set-up runs.

use std::sync::Arc;

use te_overlap_device::Result;

use crate::identity::Identity;
use crate::nccl::Communicator;

/// Records for more ranks than this would take more memory than is reasonable.
pub const MAX_BOOTSTRAP_RANKS: usize = 1 << 16;

/// The caller's means of communication. It is used only while an object is being constructed.
///
/// It may span several groups of equal size, each of consecutive ranks. They then construct their
/// objects together.
pub trait Bootstrap {
    /// This rank's position in the all-gather.
    fn rank(&self) -> usize;
    /// How many ranks take part, at most 65,536.
    fn ranks(&self) -> usize;
    /// Fills `all` with every rank's `mine`, in order.
    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()>;
    /// How reports are to name this rank.
    #[doc(hidden)]
    fn identity(&self) -> Identity {
        Identity::in_group(self.rank(), self.ranks())
    }
    /// Has the caller's allocator give back what it caches, as an allocation has failed.
    #[doc(hidden)]
    fn release_cached_memory(&mut self) {}
    /// A communicator of exactly this group, for the NCCL back end to use instead of making its own.
    #[doc(hidden)]
    fn communicator(&self) -> Option<Arc<Communicator>> {
        None
    }
}
