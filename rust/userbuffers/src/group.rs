//! What one rank's objects have in common.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::Duration;

use te_overlap_device::{Device, DeviceKind, Error, Result, ensure};
use te_overlap_plan::{Hardware, Topology};

use crate::nccl::Communicator;
use crate::registry::register;
use crate::settings::{FirstContact, GemmChoice, OnFailure, Settings};
use crate::signals::wait_word::MAX_RANKS;
use crate::staging::borrower::StagingBorrower;
use crate::staging::pool::StagingPool;
use crate::trust::Trust;
use crate::watchdog::Watchdog;

/// The ranks of a trial have just left an all-gather together, and its calls are tiny.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// A tile of a trial gives up only where its rows cannot arrive, and not for a busy CPU.
const TRIAL_TILE_TIMEOUT: Duration = Duration::from_millis(250);

/// An NCCL communicator that a later object of the same ranks can use again.
#[derive(Clone)]
pub(crate) struct KnownCommunicator {
    /// The id of the group at each of its ranks.
    pub group_ids: Vec<u64>,
    pub communicator: Arc<Communicator>,
}

/// One rank's place in a group, with its device, watchdog and staging space.
///
/// Making one involves no other rank. Once any of its objects has failed, they all have.
pub struct Group {
    device: Arc<dyn Device>,
    settings: Settings,
    rank: usize,
    ranks: usize,
    objects: AtomicU64,
    staging: Mutex<Weak<StagingPool>>,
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
    pub fn new(
        device: Arc<dyn Device>,
        settings: Settings,
        rank: usize,
        ranks: usize,
    ) -> Result<Arc<Self>> {
        Self::unregistered(device, settings, rank, ranks).map(Self::register)
    }

    /// As [`new`](Self::new), for a caller that picks a group for each new object without knowing
    /// what the other ranks pick. If that of any rank has failed, is out of step, or is not the one that the others
    /// know, the constructor fails on all and leaves their groups [retired](Self::is_retired).
    #[doc(hidden)]
    pub fn replaceable(
        device: Arc<dyn Device>,
        settings: Settings,
        rank: usize,
        ranks: usize,
    ) -> Result<Arc<Self>> {
        let mut group = Self::unregistered(device, settings, rank, ranks)?;
        // Where a failure ends the process, none can reach later objects.
        group.is_replaceable = group.settings.on_failure != OnFailure::Abort;
        Ok(group.register())
    }

    /// A group of the same ranks that takes the same path, and whose failure harms nothing.
    #[doc(hidden)]
    pub fn for_trial(&self) -> Result<Arc<Self>> {
        let settings = Settings {
            on_failure: OnFailure::Nan,
            first_contact: FirstContact::Off,
            timeout: Some(TRIAL_TIMEOUT),
            tile_timeout: TRIAL_TILE_TIMEOUT,
            finest_cuts: true,
            gemm: match self.gemm_choice() {
                GemmChoice::Library => GemmChoice::Library,
                GemmChoice::Auto | GemmChoice::Fused => GemmChoice::Fused,
            },
            ..self.settings.clone()
        };
        let mut trial = Self::unregistered(self.device.clone(), settings, self.rank, self.ranks)?;
        let communicator = self
            .communicator
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        trial.communicator = Mutex::new(communicator.clone());
        trial.trust = Mutex::new(self.trust().clone());
        trial.id = self.id;
        Ok(trial.register())
    }

    /// What may run the GEMMs: the setting, where the device has the fused one and that is trusted.
    #[doc(hidden)]
    pub fn gemm_choice(&self) -> GemmChoice {
        let (info, wanted) = (self.device.info(), self.settings.gemm);
        // The host's twin is there for tests, and is no faster than the CPU's GEMM.
        let has_twin = info.kind == DeviceKind::Host && wanted == GemmChoice::Fused;
        match (info.gpu.as_ref().is_some_and(|gpu| gpu.capability == 90) || has_twin)
            && !self.trust().distrusts_fused_gemm
        {
            true => wanted,
            false => GemmChoice::Library,
        }
    }

    /// Has the group's later objects use library GEMMs.
    #[doc(hidden)]
    pub fn distrust_fused_gemm(&self) {
        self.trust().distrusts_fused_gemm = true;
    }

    fn register(self) -> Arc<Self> {
        let group = Arc::new(self);
        register(&group);
        group
    }

    fn unregistered(
        device: Arc<dyn Device>,
        mut settings: Settings,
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
        let (info, margin) = (device.info(), settings.margin_sms);
        if info.kind == DeviceKind::Host && !settings.host_as_gpu {
            settings.margin_sms = 0;
            if settings.on_failure == OnFailure::Abort {
                settings.on_failure = OnFailure::Nan;
            }
        }
        let sms = info.sms;
        ensure!(
            settings.margin_sms < sms,
            "NVTE_EXT_MARGIN_SM is {margin}, and the GPU has {sms} SMs"
        );
        Ok(Self {
            watchdog: Watchdog::start(device.clone(), settings.timeout, settings.on_failure)?,
            device,
            settings,
            rank,
            ranks,
            objects: AtomicU64::new(0),
            staging: Mutex::default(),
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

    /// The settings in force.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// Gives peers as long as the job's process group gives them, unless `UB_TIMEOUT` is set.
    #[doc(hidden)]
    pub fn follow_job_timeout(&self, timeout: Duration) {
        if !self.settings.has_own_timeout {
            self.watchdog.set_timeout(timeout);
        }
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

    /// The device and link, as the settings modify them.
    pub(crate) fn hardware(&self) -> Hardware {
        let own = crate::hardware::hardware_of(self.device.info());
        let own = self.settings.cost_model.map_or(own, |fit| fit.apply(own));
        let mut hardware = own.on(&Topology::ALONE, self.settings.all_gather);
        hardware.sms -= self.settings.margin_sms;
        hardware.with_link_gbps(self.settings.link_gbps.unwrap_or(hardware.link_gbps))
    }

    /// Whether all ranks have agreed to put no further object in it.
    #[doc(hidden)]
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
        self.trust.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Frees the number of a window that the caller never got.
    pub(crate) fn take_back_object(&self) {
        self.objects.fetch_sub(1, Relaxed);
    }

    pub(crate) fn next_object(&self) -> u64 {
        self.objects.fetch_add(1, Relaxed)
    }
}

impl StagingBorrower {
    /// Borrows from the group's pool, or from a new one if that is smaller than `bytes`. Older objects keep
    /// the one that they have, as graphs may hold its address.
    pub fn of(group: &Group, bytes: usize) -> Result<Self> {
        let mut largest = group.staging.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(staging) = largest.upgrade().filter(|staging| staging.bytes >= bytes) {
            return Self::new(staging);
        }
        let staging = Arc::new(StagingPool::new(group.device.clone(), bytes)?);
        *largest = Arc::downgrade(&staging);
        Self::new(staging)
    }
}
