//! What one rank's windows have in common.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use te_overlap_device::{Device, Error, Result, ensure, lock};

use crate::config::{Config, OnFailure};
use crate::nccl::Communicator;
use crate::registry::register;
use crate::signals::wait_word::MAX_RANKS;
use crate::trust::Trust;
use crate::watchdog::waits::Waits;
use crate::watchdog::{Watchdog, WatchdogThread};

/// One rank's place in a group, with its device and watchdog.
///
/// Making one involves no other rank. Once any of its windows has failed, they all have.
pub struct Group {
    device: Arc<dyn Device>,
    pub(crate) config: Config,
    rank: usize,
    ranks: usize,
    /// How many windows it has had.
    pub(crate) objects: AtomicU64,
    trust: Mutex<Trust>,
    /// Whether its owner makes a new group when set-up retires this one.
    pub(crate) is_replaceable: bool,
    pub(crate) is_retired: AtomicBool,
    /// Random, so that peers can tell this group from an earlier one.
    pub(crate) id: u64,
    /// The id of each rank's group when they first met.
    pub(crate) peer_ids: OnceLock<Vec<u64>>,
    /// An NCCL communicator, which later windows use again if their ranks have these group ids.
    pub(crate) communicator: Mutex<Option<(Vec<u64>, Arc<Communicator>)>>,
    /// The sum of the signatures of all calls so far. Ranks that are in step have the same.
    pub(crate) call_sum: AtomicU64,
    pub(crate) watchdog: Arc<Watchdog>,
    _watchdog_thread: WatchdogThread,
}

impl Group {
    /// Takes place `rank` among `ranks`.
    ///
    /// `is_replaceable` is for a caller that picks a group for each new window without knowing what the
    /// other ranks pick. If any rank's group has failed, is out of step, or is not the group that the
    /// others know, set-up then fails on all ranks and leaves their groups [retired](Self::is_retired).
    pub fn new(
        device: Arc<dyn Device>,
        config: Config,
        rank: usize,
        ranks: usize,
        is_replaceable: bool,
    ) -> Result<Arc<Self>> {
        let mut group = Self::unregistered(device, config, rank, ranks)?;
        // Where a failure ends the process, it cannot reach later windows.
        group.is_replaceable = is_replaceable && group.config.on_failure != OnFailure::Abort;
        Ok(register(group))
    }

    /// A second group of the same ranks that takes the same path, and fails separately.
    pub fn sibling(&self, config: Config) -> Result<Arc<Self>> {
        let mut sibling = Self::unregistered(self.device.clone(), config, self.rank, self.ranks)?;
        sibling.communicator = Mutex::new(lock(&self.communicator).clone());
        sibling.trust = Mutex::new(self.trust().clone());
        sibling.id = self.id;
        Ok(register(sibling))
    }

    fn unregistered(
        device: Arc<dyn Device>,
        config: Config,
        rank: usize,
        ranks: usize,
    ) -> Result<Self> {
        ensure!(
            (1..=MAX_RANKS).contains(&ranks),
            "a group has 1 to {MAX_RANKS} ranks, not {ranks}"
        );
        ensure!(
            rank < ranks,
            "there is no rank {rank} in a group of {ranks}"
        );
        let watchdog = Arc::new(Watchdog::new(device.clone(), &config));
        Ok(Self {
            _watchdog_thread: WatchdogThread::start(&watchdog)?,
            watchdog,
            device,
            config,
            rank,
            ranks,
            objects: AtomicU64::new(0),
            id: RandomState::new().hash_one(std::process::id()),
            communicator: Mutex::default(),
            trust: Mutex::default(),
            is_replaceable: false,
            is_retired: AtomicBool::new(false),
            peer_ids: OnceLock::new(),
            call_sum: AtomicU64::new(0),
        })
    }

    /// The device that all its work runs on.
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// Changes how long a peer may be late, also in the waits that are under way.
    pub fn set_timeout(&self, timeout: Duration) {
        *lock(&self.watchdog.timeout) = Some(timeout);
    }

    /// The record of its ranks' waits, which the watchdog keeps up for as long as the group works.
    pub fn waits(&self) -> Arc<Mutex<Waits>> {
        lock(&self.watchdog.sampler).waits.clone()
    }

    /// [`Error::Failed`] with the report, once the group has failed.
    pub fn check(&self) -> Result<()> {
        if let Err(fault) = self.device.check() {
            self.watchdog.fail(fault.to_string());
        }
        let failure = self.watchdog.failure.get();
        failure.map_or(Ok(()), |report| Err(Error::Failed(report.clone())))
    }

    /// Whether all ranks have agreed to put no further object in it.
    pub fn is_retired(&self) -> bool {
        self.is_retired.load(Relaxed)
    }

    pub(crate) fn trust(&self) -> MutexGuard<'_, Trust> {
        lock(&self.trust)
    }
}
