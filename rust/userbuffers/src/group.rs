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
use crate::watchdog::Watchdog;

/// An NCCL communicator that a later object of the same ranks can use again.
#[derive(Clone)]
pub(crate) struct KnownCommunicator {
    /// The id of the group at each of its ranks.
    pub group_ids: Vec<u64>,
    pub communicator: Arc<Communicator>,
}

/// One rank's place in a group, with its device and watchdog.
///
/// Making one involves no other rank. Once any of its windows has failed, they all have.
pub struct Group {
    device: Arc<dyn Device>,
    config: Config,
    rank: usize,
    ranks: usize,
    objects: AtomicU64,
    trust: Mutex<Trust>,
    /// Whether its owner makes a new group when set-up retires this one.
    is_replaceable: bool,
    is_retired: AtomicBool,
    /// The id of each rank's group when they first met.
    peers: OnceLock<Vec<u64>>,
    /// Random, so that peers can tell this group from an earlier one.
    pub(crate) id: u64,
    pub(crate) communicator: Mutex<Option<KnownCommunicator>>,
    /// The sum of the signatures of all calls so far. Ranks that are in step have the same.
    pub(crate) call_sum: AtomicU64,
    pub(crate) watchdog: Watchdog,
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
        Ok(group.register())
    }

    /// A second group of the same ranks that takes the same path, and fails separately.
    pub fn sibling(&self, config: Config) -> Result<Arc<Self>> {
        let mut sibling = Self::unregistered(self.device.clone(), config, self.rank, self.ranks)?;
        sibling.communicator = Mutex::new(lock(&self.communicator).clone());
        sibling.trust = Mutex::new(self.trust().clone());
        sibling.id = self.id;
        Ok(sibling.register())
    }

    fn register(self) -> Arc<Self> {
        let group = Arc::new(self);
        register(&group);
        group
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
        Ok(Self {
            watchdog: Watchdog::start(device.clone(), config.timeout, config.on_failure)?,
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
            peers: OnceLock::new(),
            call_sum: AtomicU64::new(0),
        })
    }

    /// The device that all its work runs on.
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.device
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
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
        self.watchdog.set_timeout(timeout);
    }

    /// [`Error::Failed`] with the report, once the group has failed.
    pub fn check(&self) -> Result<()> {
        if let Err(fault) = self.device.check() {
            self.watchdog.fail(fault.to_string());
        }
        self.watchdog
            .failure()
            .map_or(Ok(()), |report| Err(Error::Failed(report.into())))
    }

    /// Whether all ranks have agreed to put no further object in it.
    pub fn is_retired(&self) -> bool {
        self.is_retired.load(Relaxed)
    }

    pub(crate) fn retire(&self) {
        self.is_retired.store(true, Relaxed);
    }

    pub(crate) fn is_replaceable(&self) -> bool {
        self.is_replaceable
    }

    pub(crate) fn remember_peers(&self, group_ids: &[u64]) {
        self.peers.get_or_init(|| group_ids.into());
    }

    /// Whether it should be replaced because a peer has come in another group than before.
    pub(crate) fn has_lost_a_peer(&self, group_ids: &[u64]) -> bool {
        self.is_replaceable && self.peers.get().is_some_and(|known| known != group_ids)
    }

    pub(crate) fn trust(&self) -> MutexGuard<'_, Trust> {
        lock(&self.trust)
    }

    /// Frees the number of a window that the caller never got.
    pub(crate) fn take_back_object(&self) {
        self.objects.fetch_sub(1, Relaxed);
    }

    pub(crate) fn next_object(&self) -> u64 {
        self.objects.fetch_add(1, Relaxed)
    }
}
