//! Identifies a rank's process, so that its death is noticed.

use std::fs;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Process {
    /// Identifies the running kernel.
    boot: String,
    network_namespace: String,
    pid: u32,
    /// Tells it from a later process with the same number.
    started: u64,
}

/// The start time of a live process.
fn started(pid: u32) -> std::io::Result<Option<u64>> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    // The name, which may hold anything, ends at the last bracket. The state is the third field.
    let fields: Vec<_> = stat
        .rsplit(')')
        .next()
        .unwrap_or_default()
        .split_whitespace()
        .collect();
    let field = |number: usize| fields.get(number - 3).copied().unwrap_or_default();
    let ended = matches!(field(3), "Z" | "X") && matches!(field(20), "0" | "1");
    Ok(field(22).parse().ok().filter(|_| !ended))
}

impl Process {
    /// Whatever `/proc` does not tell is left empty.
    pub fn current() -> Self {
        let link = |path| {
            fs::read_link(path)
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned()
        };
        let pid = link("/proc/self").parse().unwrap_or_default();
        Self {
            boot: fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            network_namespace: link("/proc/thread-self/ns/net"),
            pid,
            started: started(pid).ok().flatten().unwrap_or_default(),
        }
    }

    /// False if Unix sockets cannot connect the two, so that trying would only cost a timeout.
    pub fn may_reach(&self, other: &Self) -> bool {
        self.boot == other.boot && self.network_namespace == other.network_namespace
    }

    /// `other`, if this process can see it now, and so will be able to tell when it has gone.
    pub fn watch(&self, other: &Self) -> Option<Self> {
        let seen = started(other.pid).is_ok_and(|it| it == Some(other.started));
        (self.boot == other.boot && seen).then(|| other.clone())
    }

    pub fn is_gone(&self) -> bool {
        match started(self.pid) {
            Ok(started) => started != Some(self.started),
            Err(error) => matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)),
        }
    }
}
