//! Identifies a rank's process, so that its death is noticed.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use te_overlap_device::{Error, Result, lock};

use crate::identity::{Identity, host_name};

/// How long after closing its sockets a dying process may still seem alive.
const DYING: Duration = Duration::from_secs(2);

/// One pidfd for each peer, however many objects watch it.
static PIDFDS: Mutex<BTreeMap<Process, Weak<OwnedFd>>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Process {
    /// Identifies the running kernel, except among virtual machines from one snapshot.
    boot: String,
    host: String,
    network_namespace: PathBuf,
    pid_namespace: PathBuf,
    pid: i32,
}

/// Tells when a process has ended.
#[derive(Clone)]
pub(crate) enum Watch {
    /// It cannot be told from here.
    Blind,
    Pidfd(Arc<OwnedFd>),
    /// Where there is no pidfd. The end is then seen only once the parent has reaped the process.
    Number(Pid),
}

/// A rank of the group, as another knows it.
#[derive(Clone)]
pub(crate) struct Peer {
    pub identity: Identity,
    pub watch: Watch,
}

impl Process {
    /// Whatever `/proc` does not tell is left empty.
    pub fn current() -> Self {
        let link = |path| fs::read_link(path).unwrap_or_default();
        Self {
            boot: fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            host: host_name(),
            network_namespace: link("/proc/thread-self/ns/net"),
            pid_namespace: link("/proc/self/ns/pid"),
            pid: Pid::this().as_raw(),
        }
    }

    /// False if Unix sockets cannot connect the two, so that trying would only cost a timeout.
    pub fn may_reach(&self, other: &Self) -> bool {
        self.boot == other.boot && self.network_namespace == other.network_namespace
    }

    /// Whether a number is sure to mean the same process to both.
    pub fn shares_numbers_with(&self, other: &Self) -> bool {
        let is_known = !self.boot.is_empty() && self.pid_namespace != PathBuf::new();
        is_known
            && (&self.boot, &self.host, &self.pid_namespace)
                == (&other.boot, &other.host, &other.pid_namespace)
    }

    /// A pidfd of a process that shares this one's numbers.
    pub fn open_pidfd(&self) -> Option<OwnedFd> {
        // SAFETY: the call takes no pointer.
        let result = unsafe { libc::syscall(libc::SYS_pidfd_open, self.pid, 0) };
        let descriptor = i32::try_from(result).ok().filter(|&raw| raw >= 0)?;
        // SAFETY: the descriptor is new.
        Some(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }

    /// Watches `other` by its number. Ranks that are threads of one process need no watching.
    pub fn watch(&self, other: &Self) -> Watch {
        if !self.shares_numbers_with(other) || self.pid == other.pid {
            return Watch::Blind;
        }
        match other.watch_through(|| other.open_pidfd()) {
            Watch::Blind => Watch::Number(Pid::from_raw(other.pid)),
            watch => watch,
        }
    }

    /// Watches it through the pidfd that is open already, or else through a `new` one.
    pub fn watch_through(&self, new: impl FnOnce() -> Option<OwnedFd>) -> Watch {
        let mut pidfds = lock(&PIDFDS);
        // The number of a process that has ended may be another's by now.
        pidfds.retain(|_, pidfd| pidfd.upgrade().is_some_and(|pidfd| !has_ended(&pidfd)));
        let known = pidfds.get(self).and_then(Weak::upgrade);
        let Some(pidfd) = known.or_else(|| new().map(Arc::new)) else {
            return Watch::Blind;
        };
        pidfds.insert(self.clone(), Arc::downgrade(&pidfd));
        Watch::Pidfd(pidfd)
    }
}

fn has_ended(pidfd: &OwnedFd) -> bool {
    let mut polled = [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)];
    let is_readable = |events: PollFlags| events.contains(PollFlags::POLLIN);
    poll(&mut polled, PollTimeout::ZERO).is_ok() && polled[0].revents().is_some_and(is_readable)
}

impl Peer {
    pub fn new(identity: Identity) -> Self {
        let watch = Watch::Blind;
        Self { identity, watch }
    }

    /// The report that it has exited, if it is known to have.
    pub fn exit(&self) -> Option<String> {
        let is_gone = match &self.watch {
            Watch::Blind => false,
            Watch::Pidfd(pidfd) => has_ended(pidfd),
            Watch::Number(pid) => nix::sys::signal::kill(*pid, None) == Err(Errno::ESRCH),
        };
        let report = || self.identity.who("has exited") + ". Its own output should say why";
        is_gone.then(report)
    }
}

/// A set-up error if one of the `peers` is known to have exited.
pub(crate) fn all_alive(peers: &[Peer]) -> Result<()> {
    let exit = peers.iter().find_map(Peer::exit);
    exit.map_or(Ok(()), |report| Err(Error::Setup(report)))
}

/// As [`all_alive`], after a failure that a death would explain. It waits until the death would show.
pub(crate) fn all_survive(peers: &[Peer]) -> Result<()> {
    let since = Instant::now();
    while since.elapsed() < DYING {
        all_alive(peers)?;
        std::thread::sleep(DYING / 100);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn an_exit_is_seen_by_pidfd_and_by_number_but_not_from_another_host() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let own = Process::current();
        let other = Process {
            pid: child.id().try_into().unwrap(),
            ..own.clone()
        };
        let far = Process {
            host: "elsewhere".into(),
            ..other.clone()
        };
        let by_number = Watch::Number(Pid::from_raw(other.pid));
        let peers = [own.watch(&other), by_number, own.watch(&far)].map(|watch| Peer {
            watch,
            identity: Identity::default(),
        });
        let gone = || peers.each_ref().map(|peer| peer.exit().is_some());
        assert_eq!(gone(), [false; 3]);
        child.wait().unwrap();
        assert_eq!(gone(), [true, true, false]);
    }
}
