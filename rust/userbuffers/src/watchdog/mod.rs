//! The thread that gives every wait of a group its deadline, and samples who is waited for.
//!
//! It reads only host memory, so it works when the GPU's queues are blocked, during replays of a
//! graph, and when the caller never calls again.

pub(crate) mod monitor;
mod release;
mod sampler;
pub(crate) mod tags;
pub(crate) mod waits;

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Once, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use te_overlap_device::{Device, Error, Result, lock};

use crate::config::{Config, OnFailure};
use monitor::{Deadline, Monitor};
use sampler::Sampler;

/// The time between two looks at the waits.
pub const TICK: Duration = Duration::from_millis(25);
/// Time for which this process was suspended, perhaps with the whole job, is not a peer's fault.
const LONGEST_TICK: Duration = Duration::from_millis(250);
/// How long a wait may last once a job that restarts in its processes has begun to destroy its
/// objects. The peer may have raised an exception that keeps this one object alive, and the restart
/// has a deadline too.
const RESTART_DEADLINE: Deadline = Deadline {
    timeout: Duration::from_secs(3),
    advice: "With TE_OVERLAP_ON_FAILURE=restart no wait lasts longer while objects are being destroyed",
};

/// What the thread shares with its group.
pub(crate) struct Watchdog {
    device: Arc<dyn Device>,
    pub timeout: Mutex<Option<Duration>>,
    on_failure: OnFailure,
    /// Each destructor holds a clone while it waits for the device.
    pub destructors: Arc<()>,
    monitors: Mutex<Vec<Weak<Monitor>>>,
    pub sampler: Mutex<Sampler>,
    /// The first report.
    pub failure: OnceLock<String>,
    announced: Once,
    /// Set once all that can be done to tell other hosts of the failure has been done.
    has_told_other_hosts: AtomicBool,
    stopping: AtomicBool,
}

/// Runs a watchdog until it is dropped.
pub(crate) struct WatchdogThread(Arc<Watchdog>, Option<JoinHandle<()>>);

impl WatchdogThread {
    pub fn start(watchdog: &Arc<Watchdog>) -> Result<Self> {
        let (thread, shared) = (std::thread::Builder::new(), watchdog.clone());
        let thread = (thread.name("te-overlap-dog".into())).spawn(move || shared.run());
        let thread = thread.map_err(Error::os("starting the watchdog"))?;
        Ok(Self(watchdog.clone(), Some(thread)))
    }
}

impl Drop for WatchdogThread {
    fn drop(&mut self) {
        self.0.stopping.store(true, SeqCst);
        if let Some(thread) = self.1.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl Watchdog {
    pub fn new(device: Arc<dyn Device>, config: &Config) -> Self {
        Self {
            device,
            timeout: Mutex::new(config.timeout),
            on_failure: config.on_failure,
            destructors: Arc::default(),
            monitors: Mutex::default(),
            sampler: Mutex::new(Sampler::new()),
            failure: OnceLock::new(),
            announced: Once::new(),
            has_told_other_hosts: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
        }
    }

    pub fn watch(&self, monitor: &Arc<Monitor>) {
        lock(&self.sampler).meet(monitor);
        let mut monitors = lock(&self.monitors);
        monitors.retain(|monitor| monitor.strong_count() > 0);
        monitors.push(Arc::downgrade(monitor));
    }

    /// One for each of the group's windows.
    pub fn monitors(&self) -> Vec<Arc<Monitor>> {
        Vec::from_iter(lock(&self.monitors).iter().filter_map(Weak::upgrade))
    }

    /// Acts at once on any alarm, for a caller that is about to destroy a window or to exit. The
    /// thread's next look would come too late.
    pub fn look_a_last_time(&self) {
        let monitors = self.monitors();
        monitors.iter().for_each(|monitor| monitor.log_warning());
        let alarm = || monitors.iter().find_map(|monitor| monitor.relayed());
        if let Some(report) = self.failure.get().cloned().or_else(alarm) {
            self.announce(self.fail(report));
            self.await_other_hosts_told();
        }
    }

    /// Fails the group, and returns its first report. A released stream goes on with garbage and
    /// passes it to its peers, so every alarm sounds before any wait is released.
    pub fn fail(&self, report: String) -> &str {
        let report = self.failure.get_or_init(|| report);
        for monitor in self.monitors() {
            monitor.signals.page.sound_alarm(report);
        }
        report
    }

    fn run(&self) {
        let Some(report) = self.await_failure() else {
            return;
        };
        // Another thread may be failing the group, and not have sounded every alarm yet.
        self.announce(self.fail(report.into()));
        std::thread::scope(|scope| self.release_all_waits(report, scope));
    }

    fn announce(&self, report: &str) {
        self.announced.call_once(|| match self.on_failure {
            OnFailure::Abort => abort(report),
            OnFailure::Nan | OnFailure::Restart => log::warn!("{report}"),
        });
    }

    fn is_running(&self) -> bool {
        !self.stopping.load(SeqCst)
    }

    /// Inspects the windows until the group fails, and returns the report, or until it is dropped.
    fn await_failure(&self) -> Option<&str> {
        while self.is_running() && self.failure.get().is_none() {
            let before = Instant::now();
            std::thread::park_timeout(TICK);
            let interval = before.elapsed().min(LONGEST_TICK);
            let deadline = self.deadline();
            let inspect = |monitor: &Arc<Monitor>| monitor.inspect(interval, deadline);
            let monitors = self.monitors();
            monitors.iter().for_each(|monitor| monitor.log_warning());
            let timeout = deadline.map(|deadline| deadline.timeout);
            let warnings = lock(&self.sampler).sample(&monitors, interval, timeout);
            warnings.iter().for_each(|warning| log::warn!("{warning}"));
            let device_fault = || Some(self.device.check().err()?.to_string());
            if let Some(report) = device_fault().or_else(|| monitors.iter().find_map(inspect)) {
                self.fail(report);
            }
        }
        self.failure.get().map(String::as_str)
    }

    /// This rank may never reach a destructor, as its blocked thread can hold Python's lock. A few
    /// objects that a peer has dropped sooner are no sign of a restart.
    fn peers_have_destroyed_most(&self) -> bool {
        let monitors = self.monitors();
        let closed = monitors.iter().filter(|it| it.is_closed_at_a_peer());
        2 * closed.count() > monitors.len()
    }

    fn deadline(&self) -> Option<Deadline> {
        let usual = lock(&self.timeout).map(Deadline::usual);
        let is_leaving = self.on_failure == OnFailure::Restart
            && (Arc::strong_count(&self.destructors) > 1 || self.peers_have_destroyed_most());
        let deadlines = [usual, is_leaving.then_some(RESTART_DEADLINE)];
        deadlines.into_iter().flatten().min_by_key(|it| it.timeout)
    }
}

fn abort(report: &str) -> ! {
    let _ = std::io::stderr().write_all(format!("te-overlap: {report}. Aborting.\n").as_bytes());
    std::process::abort()
}
