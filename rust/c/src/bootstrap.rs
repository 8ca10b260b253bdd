//! The caller's all-gather as a [`Bootstrap`].

use std::ffi::{c_int, c_void};
use std::sync::{Arc, OnceLock};

use te_overlap::{Bootstrap, Error, Result};
use te_overlap_device::ensure;
use te_overlap_userbuffers::MAX_RANKS;

/// `NVTEOverlapAllGather`.
pub type AllGather = unsafe extern "C" fn(
    user: *mut c_void,
    mine: *const c_void,
    all: *mut c_void,
    bytes: usize,
) -> c_int;

/// Has the caller's allocator give back what it caches.
pub type ReleaseCache = unsafe extern "C" fn();

pub struct Callback {
    rank: usize,
    ranks: usize,
    function: AllGather,
    user: *mut c_void,
    /// It must last as long as `self`.
    pub release_cache: Arc<OnceLock<ReleaseCache>>,
}

// SAFETY: the callback runs on whichever thread calls the group, and its owner chooses that thread.
unsafe impl Send for Callback {}

impl Callback {
    /// # Safety
    /// For as long as the result lasts, `function` must take `user` and write at most `ranks` records.
    pub unsafe fn new(
        rank: c_int,
        ranks: c_int,
        function: AllGather,
        user: *mut c_void,
    ) -> Result<Self> {
        ensure!(
            (0..ranks).contains(&rank),
            "rank is {rank}, and ranks is {ranks}"
        );
        let (rank, ranks) = (rank.unsigned_abs() as usize, ranks.unsigned_abs() as usize);
        ensure!(
            ranks <= MAX_RANKS,
            "ranks is {ranks}, and the limit is {MAX_RANKS}"
        );
        Ok(Self {
            rank,
            ranks,
            function,
            user,
            release_cache: Arc::default(),
        })
    }
}

impl Bootstrap for Callback {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn release_cached_memory(&mut self) {
        if let Some(release) = self.release_cache.get() {
            // SAFETY: whoever set it has vouched for it.
            unsafe { release() }
        }
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        let (sent, received) = (mine.as_ptr().cast(), all.as_mut_ptr().cast());
        // SAFETY: `all` has room for a record from each rank, and the maker vouched for the rest.
        match unsafe { (self.function)(self.user, sent, received, mine.len()) } {
            0 => Ok(()),
            code => Err(Error::System(format!("all_gather returned {code}"))),
        }
    }
}
