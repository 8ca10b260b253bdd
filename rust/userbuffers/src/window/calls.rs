//! Numbers a window's calls, and gives each the signature that its flags carry.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use te_overlap_device::lock;

use super::Window;
use crate::signals::call_id::CallId;
use crate::watchdog::tags::Tag;

/// The calls that this rank has [skipped](Window::skip).
#[derive(Default)]
pub(super) struct SkippedCalls {
    since_latest_call: AtomicU64,
    /// The capture of the latest captured call, and the total skipped at that call.
    at_latest_captured: Mutex<(Option<u64>, u64)>,
}

impl Window {
    /// Counts `calls` that have queued nothing, because they were refused or empty.
    ///
    /// If the other ranks have made such a call, this rank is now a call behind, and its next must not
    /// pass for the one that they are in. So the count is part of the next signature.
    pub fn skip(&self, calls: u64, reason: &str) {
        self.skipped.since_latest_call.fetch_add(calls, SeqCst);
        let (row, number) = (self.link.signals.row(), self.monitor.calls.load(SeqCst) + 1);
        // A watchdog that sees the new total also sees the reason and the number.
        row.skip_reason.write(reason);
        row.latest_skipped.store(number, SeqCst);
        row.total_skipped.fetch_add(calls, SeqCst);
    }

    /// How many calls this rank has [skipped](Self::skip) since set-up.
    pub fn total_skipped(&self) -> u64 {
        self.link.signals.row().total_skipped.load(SeqCst)
    }

    /// The number of the latest call that has [begun](Self::begin).
    pub fn latest_call(&self) -> u64 {
        self.monitor.calls.load(SeqCst)
    }

    /// Counts a call. Ranks pass each other's waits only if they agree on the window, on the `terms`
    /// and on how many calls they have skipped. `describe` puts the terms in words for a report.
    pub fn begin(
        &self,
        terms: &[usize],
        capture: Option<u64>,
        describe: impl FnOnce() -> String,
    ) -> CallId {
        let number = self.monitor.calls.fetch_add(1, SeqCst) + 1;
        let skipped = match capture {
            None => self.skipped.since_latest_call.swap(0, SeqCst),
            // A graph may run any number of times, or never. So it takes only what was skipped
            // between its own calls, and the rest is left to the next eager call.
            Some(_) => {
                let total = self.total_skipped();
                let latest = &mut *lock(&self.skipped.at_latest_captured);
                let (earlier, before) = std::mem::replace(latest, (capture, total));
                let within = total - if earlier == capture { before } else { total };
                let within = within.min(self.skipped.since_latest_call.load(SeqCst));
                self.skipped.since_latest_call.fetch_sub(within, SeqCst);
                within
            }
        };
        let terms = terms.iter().map(|&term| term as u64);
        let call = CallId::new(number, terms.chain([self.link.id.into(), skipped]));
        self.monitor.remember(call.signature, || match skipped {
            0 => describe(),
            _ => format!("{}, after {skipped} refused or empty", describe()),
        });
        self.group.call_sum.fetch_add(call.signature.into(), SeqCst);
        call
    }

    /// Has this rank's waits in `call` summed under `tag`, in [`Waits::own`](crate::Waits::own).
    pub fn tag(&self, call: CallId, is_captured: bool, tag: Tag) {
        self.monitor.tags.set(call, is_captured, tag);
    }

    /// `call` as made by a rank whose GEMM has been refused. It passes only the waits of ranks that
    /// have no product to send either.
    pub fn without_data(&self, call: CallId) -> CallId {
        let emptied = CallId::new(call.number, [call.signature.into()]);
        let description = self.monitor.description(call.signature) + ", whose GEMM was refused";
        self.monitor.remember(emptied.signature, || description);
        emptied
    }
}
