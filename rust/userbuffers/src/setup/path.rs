//! What set-up has chosen, as the caller sees it.

use std::fmt;

use te_overlap_device::Sharing;
use te_overlap_plan::Transport;

/// How a window's ranks reach each other.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// How data travels.
    pub transport: Transport,
    /// How the buffers are mapped, if they are.
    pub sharing: Option<Sharing>,
    /// What was tried first, and why each failed.
    pub declined: Vec<(String, String)>,
    /// Whether signals are copied to flags in device memory, as they are between hosts.
    pub copies_signals: bool,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.transport, self.sharing) {
            (Transport::Messages, _) => write!(f, "NCCL"),
            (_, None) => write!(f, "userbuffers, with no peer"),
            (Transport::Copies, Some(how)) => write!(f, "userbuffers, shared by {how}"),
            (Transport::Multicast, Some(how)) => {
                write!(f, "userbuffers, shared by {how}, with multicast")
            }
        }?;
        match self.copies_signals {
            true => write!(f, ", with copied signals"),
            false => Ok(()),
        }
    }
}
