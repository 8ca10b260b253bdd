//! Which device something belongs to.

use std::fmt;

/// The two implementations of [`Device`](crate::Device).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// An NVIDIA GPU.
    Cuda,
    /// The CPU, with threads for streams. It shows nothing about a GPU's memory ordering or speed.
    Host,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Cuda => "cuda",
            Self::Host => "host",
        })
    }
}

/// Tells devices apart. Those with one id share their memory, and `finish_all` on any of them waits
/// for the streams of all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceId {
    pub(crate) kind: DeviceKind,
    /// The CUDA context's id, or a count of the host devices opened so far.
    pub(crate) number: usize,
}

impl DeviceId {
    /// Which implementation the device is.
    pub fn kind(self) -> DeviceKind {
        self.kind
    }
}

/// Tells a GPU from others.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct GpuIdentity {
    /// Its number among those that the process sees.
    pub ordinal: i32,
    /// Its PCI address, as in the driver's reports of faults: `0000:1b:00.0`.
    pub bus_id: String,
    /// Its compute capability, such as 90 for 9.0.
    pub capability: u32,
    /// Unique in the world, also among MIG instances.
    pub uuid: [u8; 16],
}
