//! Which paths a group has tried with real calls, and which it has found wanting.

use te_overlap_device::{Error, Result, Sharing};

/// A part of a path that a group can do without, in the order in which it gives them up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Feature {
    Multicast,
    /// Flags in host memory, which stream writes raise.
    PageFlags,
    SharedBuffers,
}

impl Feature {
    pub fn name(self) -> &'static str {
        match self {
            Self::Multicast => "multicast",
            Self::PageFlags => "signals in host memory",
            Self::SharedBuffers => "shared buffers",
        }
    }
}

/// What one rank knows. Set-up declines a feature on all ranks if any distrusts it.
#[derive(Clone, Default)]
pub(crate) struct Trust {
    /// The ranks' group ids and the way of sharing that have passed the check.
    pub proven: Option<(Vec<u64>, Option<Sharing>)>,
    /// Each with what went wrong.
    pub distrusted: Vec<(Feature, String)>,
}

impl Trust {
    /// [`Error::Unavailable`] if the feature has failed a check.
    pub fn allow(&self, feature: Feature) -> Result<()> {
        match self.distrusted.iter().find(|(known, _)| *known == feature) {
            Some((_, fault)) => Err(Error::Unavailable(format!(
                "it failed the first-contact check: {fault}"
            ))),
            None => Ok(()),
        }
    }
}
