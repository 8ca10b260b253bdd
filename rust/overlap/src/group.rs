//! What one rank's objects have in common.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use te_overlap_device::{Device, DeviceKind, Result, ensure, lock};
use te_overlap_userbuffers::{self as userbuffers, FirstContact, OnFailure};

use crate::bench_hooks::BenchHooks;
use crate::check::in_flight::ScratchPool;
use crate::executor::SideStreams;
use crate::settings::{GemmChoice, Settings};
use crate::staging::StagingPool;

/// The ranks of a first-contact check have just left an all-gather together, and its calls are tiny.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// Long enough that a tile of the check gives up only if its rows cannot arrive, not for a busy CPU.
const TRIAL_TILE_TIMEOUT: Duration = Duration::from_millis(250);

/// One rank's place in a group, with its device, watchdog and staging space.
///
/// Making one involves no other rank. Once any of its objects has failed, they all have.
pub struct Group {
    pub(crate) protocol: Arc<userbuffers::Group>,
    pub(crate) bench_hooks: Option<&'static dyn BenchHooks>,
    pub(crate) check_memory: ScratchPool,
    settings: Settings,
    largest_staging: Mutex<Weak<StagingPool>>,
    /// By their priority.
    shared_streams: Mutex<BTreeMap<i32, Weak<SideStreams>>>,
    /// The fused GEMM has failed the first-contact check, on a path that is sound without it.
    distrusts_fused_gemm: AtomicBool,
}

impl Group {
    /// Takes place `rank` among `ranks`.
    pub fn new(
        device: Arc<dyn Device>,
        settings: Settings,
        rank: usize,
        ranks: usize,
    ) -> Result<Arc<Self>> {
        Self::build(device, settings, (rank, ranks), false, None)
    }

    /// See [`userbuffers::Group::new`] for `is_replaceable`. With `bench_hooks`, they must have
    /// given the `device`.
    pub(crate) fn build(
        device: Arc<dyn Device>,
        mut settings: Settings,
        (rank, ranks): (usize, usize),
        is_replaceable: bool,
        bench_hooks: Option<&'static dyn BenchHooks>,
    ) -> Result<Arc<Self>> {
        if device.info().kind == DeviceKind::Host && !settings.host_as_gpu {
            settings.margin_sms = 0;
            if settings.on_failure == OnFailure::Abort {
                settings.on_failure = OnFailure::Nan;
            }
        }
        let (sms, margin) = (device.info().sms, settings.margin_sms);
        ensure!(
            margin < sms,
            "NVTE_EXT_MARGIN_SM is {margin}, and the GPU has {sms} SMs"
        );
        let config = settings.config(device.info());
        let protocol = userbuffers::Group::new(device, config, rank, ranks, is_replaceable)?;
        Ok(Self::on(protocol, settings, bench_hooks))
    }

    fn on(
        protocol: Arc<userbuffers::Group>,
        settings: Settings,
        bench_hooks: Option<&'static dyn BenchHooks>,
    ) -> Arc<Self> {
        Arc::new(Self {
            check_memory: ScratchPool::new(protocol.device().clone()),
            protocol,
            bench_hooks,
            settings,
            largest_staging: Mutex::default(),
            shared_streams: Mutex::default(),
            distrusts_fused_gemm: AtomicBool::new(false),
        })
    }

    /// A group for the first-contact check. It has the same ranks and path, and its failure harms nothing.
    pub(crate) fn for_trial(&self) -> Result<Arc<Self>> {
        let settings = Settings {
            on_failure: OnFailure::Nan,
            first_contact: FirstContact::Off,
            check: None,
            timeout: Some(TRIAL_TIMEOUT),
            tile_timeout: TRIAL_TILE_TIMEOUT,
            finest_cuts: true,
            gemm: match self.gemm_choice() {
                GemmChoice::Library => GemmChoice::Library,
                GemmChoice::Auto | GemmChoice::Fused => GemmChoice::Fused,
            },
            ..self.settings.clone()
        };
        let config = settings.config(self.device().info());
        Ok(Self::on(self.protocol.sibling(config)?, settings, None))
    }

    /// The device that all its work runs on.
    pub fn device(&self) -> &Arc<dyn Device> {
        self.protocol.device()
    }

    /// The settings in force.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.protocol.rank()
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.protocol.ranks()
    }

    /// [`Error::Failed`](crate::Error::Failed) with the report, once the group has failed.
    pub fn check(&self) -> Result<()> {
        self.protocol.check()
    }

    /// Lets peers be late by the timeout of the job's process group, unless `UB_TIMEOUT` is set.
    pub fn follow_job_timeout(&self, timeout: Duration) {
        if !self.settings.has_own_timeout {
            self.protocol.set_timeout(timeout);
        }
    }

    /// Whether all ranks have agreed to put no further object in it. Only the groups that TE's
    /// classes make for themselves can be retired.
    pub fn is_retired(&self) -> bool {
        self.protocol.is_retired()
    }

    /// What may run the GEMMs: the setting, if the device has the fused GEMM and that is trusted.
    pub fn gemm_choice(&self) -> GemmChoice {
        let (info, wanted) = (self.device().info(), self.settings.gemm);
        // The host twin is there for tests, and is no faster than the CPU's GEMM.
        let is_wanted = info.kind != DeviceKind::Host || wanted == GemmChoice::Fused;
        let is_there = te_overlap_fused::Generation::of(info).is_some();
        match is_there && is_wanted && !self.distrusts_fused_gemm.load(Relaxed) {
            true => wanted,
            false => GemmChoice::Library,
        }
    }

    /// Makes the group's later objects use library GEMMs.
    pub(crate) fn distrust_fused_gemm(&self) {
        self.distrusts_fused_gemm.store(true, Relaxed);
    }

    /// The streams of the objects that [share](crate::Options::shares_streams) theirs.
    pub(crate) fn shared_streams(&self, priority: i32) -> Result<Arc<SideStreams>> {
        let mut all = lock(&self.shared_streams);
        if let Some(streams) = all.get(&priority).and_then(Weak::upgrade) {
            return Ok(streams);
        }
        let streams = Arc::new(SideStreams::new(&**self.device(), priority)?);
        all.insert(priority, Arc::downgrade(&streams));
        Ok(streams)
    }

    /// The group's staging pool, or a new one if that is smaller than `bytes`. Older objects keep their
    /// pool, as graphs may hold its address.
    pub(crate) fn staging(&self, bytes: usize) -> Result<Arc<StagingPool>> {
        let mut largest = lock(&self.largest_staging);
        if let Some(pool) = largest.upgrade().filter(|pool| pool.bytes >= bytes) {
            return Ok(pool);
        }
        let pool = Arc::new(StagingPool::new(self.device().clone(), bytes)?);
        *largest = Arc::downgrade(&pool);
        Ok(pool)
    }
}
