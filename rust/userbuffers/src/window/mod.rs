//! One buffer on every rank, and the signals between the ranks.

mod calls;
mod steps;
mod trust;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use te_overlap_device::{Address, Error, Finding, Result, lock};
use te_overlap_plan::Hardware;

use crate::group::Group;
use crate::setup::bootstrap::Bootstrap;
use crate::setup::{self, link::Link, path::Path};
use crate::watchdog::monitor::Monitor;
use calls::SkippedCalls;

/// A buffer on each rank of a group. Its owner must let all its work finish before dropping it.
///
/// # Safety
/// The `unsafe` methods queue steps of a plan. The plans of all ranks must pass the verifier
/// together, and addresses are subject to the rules of [`Device`](te_overlap_device::Device).
pub struct Window {
    monitor: Arc<Monitor>,
    pub(crate) link: Link,
    /// The number of the latest call that has signalled, where flags are in device memory.
    latest_signalled: AtomicU64,
    skipped: SkippedCalls,
    group: Arc<Group>,
}

impl Window {
    /// Sets up a buffer of `bytes` together with all other ranks, which must have the same `terms`.
    pub fn connect(
        group: &Arc<Group>,
        bootstrap: &mut dyn Bootstrap,
        bytes: usize,
        terms: &[(&str, String)],
    ) -> Result<Self> {
        setup::connect(group, bootstrap, bytes, terms).map(|link| Self::new(group, link))
    }

    /// A second window of the same object, whose ranks reach each other through NCCL alone. All ranks
    /// make it together. Its waits are not sampled, as no rank could see those of its peers.
    pub fn connect_by_nccl(&self, bootstrap: &mut dyn Bootstrap, bytes: usize) -> Result<Self> {
        let link = setup::connect_by_nccl(&self.group, bootstrap, bytes)?;
        let is_sampled = false;
        Ok(Self::numbered(&self.group, link, self.number(), is_sampled))
    }

    /// A window with no peers, for benchmarks: each signal comes back as the matching one of a peer,
    /// and every peer's buffer is said to be at `peers`.
    ///
    /// # Safety
    /// The group's device must intercept copies to and from there.
    pub unsafe fn mirrored(group: &Arc<Group>, bytes: usize, peers: Address) -> Result<Self> {
        Ok(Self::new(group, Link::mirrored(group, bytes, peers)?))
    }

    fn new(group: &Arc<Group>, link: Link) -> Self {
        let (object, is_sampled) = (group.objects.fetch_add(1, SeqCst), true);
        Self::numbered(group, link, object, is_sampled)
    }

    fn numbered(group: &Arc<Group>, link: Link, object: u64, is_sampled: bool) -> Self {
        let mut monitor = Monitor::new(link.signals.clone(), object, link.peers.clone());
        monitor.communicator = link.communicator.clone();
        monitor.is_sampled = is_sampled;
        let (name, monitor) = (monitor.name(), Arc::new(monitor));
        group.watchdog.watch(&monitor);
        for (way, reason) in &link.path.declined {
            log::info!("{name}: no {way}: {reason}");
        }
        let (bytes, device) = (link.layout.bytes, &group.device().info().name);
        log::info!("{name}: {bytes} bytes on {device}; {}", link.path);
        Self {
            monitor,
            link,
            latest_signalled: AtomicU64::new(0),
            skipped: SkippedCalls::default(),
            group: group.clone(),
        }
    }

    /// The group that it belongs to.
    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }

    /// How the ranks reach each other.
    pub fn path(&self) -> &Path {
        &self.link.path
    }

    /// False for one rank, and for a [`mirrored`](Self::mirrored) window.
    pub fn has_real_peers(&self) -> bool {
        self.link.group_ids.len() > 1
    }

    /// What all ranks plan for.
    pub fn hardware(&self) -> Hardware {
        self.link.hardware
    }

    /// The rank and the object, as reports name them.
    pub fn name(&self) -> String {
        self.monitor.name()
    }

    /// Its number among its group's windows.
    pub fn number(&self) -> u64 {
        self.monitor.object
    }

    /// Adds what the caller calls the object to its [`name`](Self::name).
    pub fn set_name(&self, name: &str) {
        self.monitor.set_name(name);
    }

    /// The word on the page that is not 0 once the window has failed.
    pub fn alarm_word(&self) -> Address {
        self.link.signals.page.alarm_word()
    }

    /// Proposes a value that is not 0, and returns the first that any rank has proposed for this
    /// window. It waits for nobody. `None` on all ranks if they share no page.
    pub fn first_proposal(&self, value: u64) -> Option<u64> {
        let signals = Some(&self.link.signals).filter(|signals| signals.are_on_page)?;
        let proposal = &signals.page.row(0).proposal;
        let earlier = proposal.compare_exchange(0, value, SeqCst, SeqCst);
        Some(earlier.err().unwrap_or(value))
    }

    /// Each rank's buffer. A peer's is there only if the path has a way of sharing.
    pub fn buffers(&self) -> &[Address] {
        &self.link.buffers
    }

    /// One of the [`buffers`](Self::buffers).
    pub fn buffer(&self, rank: usize) -> Address {
        self.buffers()[rank]
    }

    /// A word on the page. If one of this rank's kernels sets it, the watchdog logs `text`, once.
    pub fn warning_word(&self, text: impl FnOnce() -> String) -> Address {
        self.monitor.warning.get_or_init(text);
        let signals = &self.link.signals;
        signals.page.address_of(&signals.row().warning)
    }

    /// Where one of this rank's kernels may leave a [`Finding`], on the page.
    pub fn finding_words(&self) -> Address {
        let signals = &self.link.signals;
        signals.page.address_of(&signals.row().finding)
    }

    /// Has the watchdog fail the group on a finding, with the report that `explain` gives.
    pub fn explain_findings(&self, explain: impl Fn(Finding) -> String + Send + Sync + 'static) {
        self.monitor.explain.get_or_init(|| Box::new(explain));
    }

    /// As [`Group::check`], and it sees a peer's alarm before the watchdog does.
    pub fn check(&self) -> Result<()> {
        self.group.check()?;
        (self.monitor.relayed()).map_or(Ok(()), |report| Err(self.fail(report)))
    }

    /// Fails the group on all ranks, and returns the error for the caller.
    pub fn fail(&self, report: String) -> Error {
        Error::Failed(self.group.watchdog.fail(report).into())
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        lock(&self.monitor.silent_alarms).take();
        self.link.signals.row().closed.store(1, SeqCst);
    }
}
