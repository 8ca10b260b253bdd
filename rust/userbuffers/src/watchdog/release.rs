//! Frees the streams of a failed group, so that its objects can be destroyed.

use std::sync::atomic::Ordering::SeqCst;
use std::thread::{Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use te_overlap_device::Result;

use super::monitor::Release;
use super::{TICK, Watchdog, abort};

/// Every queued wait has to be released, one after another.
const BUSY_TICK: Duration = Duration::from_millis(1);
/// After so long without a wait, the queues are taken to be empty.
const QUIET: Duration = Duration::from_secs(1);
/// How long a wait may resist release before the process is aborted after all.
const PATIENCE: Duration = Duration::from_secs(5);
/// The same for a wait on device memory, for which a second CUDA context has to be made first.
const PATIENCE_WITH_SIDE_CHANNEL: Duration = Duration::from_secs(20);

impl Watchdog {
    /// Releases each wait as a stream reaches it, until the group is dropped.
    pub(super) fn release_all_waits<'a>(&'a self, report: &str, scope: &'a Scope<'a, '_>) {
        let (mut last_wait, mut last_progress) = (Instant::now(), Instant::now());
        // A thread of its own, as the driver may never return from a call.
        let mut helper: Option<ScopedJoinHandle<()>> = None;
        while self.is_running() {
            self.fail(report.into());
            let monitors = self.monitors();
            let states: Vec<_> = monitors.iter().map(|monitor| monitor.release()).collect();
            drop(monitors);
            let has_peers_to_tell = self.has_peers_to_tell();
            (self.has_told_other_hosts).fetch_or(!has_peers_to_tell, SeqCst);
            let needs_helper = states.contains(&Release::NeedsSideChannel);
            if (needs_helper || has_peers_to_tell)
                && helper.as_ref().is_none_or(ScopedJoinHandle::is_finished)
            {
                let thread = std::thread::Builder::new().name("te-overlap-side".into());
                helper = thread.spawn_scoped(scope, || self.help()).ok();
            }

            if states.iter().any(|&state| state != Release::NoWait) {
                last_wait = Instant::now();
            }
            let is_stuck = needs_helper || states.contains(&Release::Impossible);
            let patience = match needs_helper {
                true => PATIENCE_WITH_SIDE_CHANNEL,
                false => PATIENCE,
            };
            if !is_stuck || states.contains(&Release::Moving) {
                last_progress = Instant::now();
            } else if last_progress.elapsed() > patience {
                abort(&format!("{report}. The wait cannot be released"));
            }
            let is_busy = last_wait.elapsed() < QUIET;
            std::thread::park_timeout(if is_busy { BUSY_TICK } else { TICK });
        }
    }

    /// Whether ranks on other hosts may know nothing of the failure, and can still be told.
    fn has_peers_to_tell(&self) -> bool {
        !self.has_told_other_hosts.load(SeqCst)
            && self.monitors().iter().any(|it| it.has_peers_to_tell())
    }

    pub(super) fn await_other_hosts_told(&self) {
        let start = Instant::now();
        while self.has_peers_to_tell() && start.elapsed() < PATIENCE_WITH_SIDE_CHANNEL {
            std::thread::sleep(BUSY_TICK);
        }
    }

    fn help(&self) {
        if let Err(error) = self.raise_flags_in_device_memory() {
            log::warn!("waits on GPU memory cannot be released, nor other hosts be told: {error}");
            self.has_told_other_hosts.store(true, SeqCst);
            std::thread::sleep(PATIENCE);
        }
    }

    /// Ends when the streams are quiet, as the side channel holds much memory.
    fn raise_flags_in_device_memory(&self) -> Result<()> {
        let channel = self.device.open_side_channel()?;
        let mut last_wait = Instant::now();
        while self.is_running() && last_wait.elapsed() < QUIET {
            let monitors = self.monitors();
            // As on the page, every alarm sounds before any wait is released.
            for monitor in &monitors {
                monitor.sound_device_alarms(&*channel)?;
            }
            for monitor in monitors {
                if monitor.raise_device_flags(&*channel)? {
                    last_wait = Instant::now();
                }
            }
            std::thread::sleep(BUSY_TICK);
        }
        Ok(())
    }
}
