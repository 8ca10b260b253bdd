//! Streams and events of either device.

use std::marker::PhantomData;
use std::sync::Arc;

use crate::ensure;
use crate::error::Result;
use crate::identity::DeviceId;
use crate::memory::Guard;

/// A borrowed stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream<'a> {
    raw: usize,
    /// `None` where the stream is taken on trust.
    device: Option<DeviceId>,
    owner: PhantomData<&'a ()>,
}

impl Stream<'_> {
    /// CUDA's default stream. On the host device it is the calling thread, so that work on it has
    /// finished when the call returns.
    pub const NULL: Self = Self {
        raw: 0,
        device: None,
        owner: PhantomData,
    };

    /// Wraps a `CUstream`, or what [`raw`](Self::raw) gave for a host stream.
    ///
    /// # Safety
    /// The stream must outlive the result, and be used only with the device that it belongs to.
    pub unsafe fn from_raw(raw: usize) -> Self {
        Self { raw, ..Self::NULL }
    }

    /// The `CUstream`, or the host stream's handle.
    pub fn raw(self) -> usize {
        self.raw
    }

    /// As [`raw`](Self::raw), but an error for a stream of any other device. Whoever frees a
    /// device's memory waits only for that device's streams.
    pub fn raw_on(self, device: DeviceId) -> Result<usize> {
        let owner = self.device.unwrap_or(device);
        ensure!(
            owner == device,
            "the stream belongs to another {} device",
            owner.kind
        );
        Ok(self.raw)
    }
}

/// A handle, and what destroys it when dropped.
pub(crate) struct Owned {
    pub raw: usize,
    pub device: DeviceId,
    pub _owner: Guard,
}

impl Owned {
    /// A handle that is the address of `value`.
    pub fn pointer_to<T: Send + Sync + 'static>(value: T, device: DeviceId) -> Self {
        // Unlike a `Box`, an `Arc` can be moved while a pointer to its value is in use.
        let owner = Arc::new(value);
        Self {
            raw: Arc::as_ptr(&owner) as usize,
            device,
            _owner: Box::new(owner),
        }
    }
}

/// A stream that is destroyed when dropped.
pub struct OwnedStream(pub(crate) Owned);

impl OwnedStream {
    /// Borrows the stream.
    pub fn stream(&self) -> Stream<'_> {
        Stream {
            raw: self.0.raw,
            device: Some(self.0.device),
            owner: PhantomData,
        }
    }
}

/// A point in a stream, for which other streams can wait.
pub struct Event(pub(crate) Owned);

impl Event {
    /// The `CUevent`, or the host event's handle.
    pub fn raw(&self) -> usize {
        self.0.raw
    }

    pub(crate) fn raw_on(&self, device: DeviceId) -> Result<usize> {
        ensure!(
            self.0.device == device,
            "the event belongs to another device"
        );
        Ok(self.0.raw)
    }
}
