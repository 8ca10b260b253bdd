//! Records the verdict of the first-contact check on a window's path.

use std::sync::atomic::Ordering::SeqCst;

use te_overlap_device::Result;
use te_overlap_plan::Transport;

use super::Window;
use crate::process::all_survive;
use crate::trust::Feature;

impl Window {
    /// Whether the path is to be tried with real calls before it is used. All ranks get one answer.
    pub fn needs_check(&self) -> bool {
        self.link.needs_check
    }

    /// An error if a peer has exited, or is about to. It takes seconds, so it is for explaining a failure.
    pub fn all_survive(&self) -> Result<()> {
        all_survive(&self.link.peers)
    }

    /// Spares the group's later windows the check.
    pub fn trust_path(&self) {
        self.group.trust().proven = Some((self.link.group_ids.clone(), self.path().sharing));
    }

    /// Has the group's later windows do without the least safe part of this one's path, and names
    /// that part. `None` if there is nothing safer.
    pub fn distrust_path(self, fault: &str) -> Option<&'static str> {
        let feature = match self.path().transport {
            Transport::Multicast => Feature::Multicast,
            Transport::Copies if self.path().copies_signals => Feature::SharedBuffers,
            Transport::Copies => Feature::PageFlags,
            Transport::Messages => return None,
        };
        self.group.trust().distrusted.push((feature, fault.into()));
        // The caller never gets this window, so the next takes its number.
        self.group.objects.fetch_sub(1, SeqCst);
        Some(feature.name())
    }
}
