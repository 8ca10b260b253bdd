//! The streams behind a plan's lanes.

use te_overlap_device::{Device, OwnedStream, Result, Stream};
use te_overlap_plan::Lane;

/// A stream for each lane, in the order of [`Lane::ALL`].
pub(super) type Streams<'a> = [Stream<'a>; Lane::ALL.len()];

/// An object's streams.
pub(crate) struct Lanes {
    signal: OwnedStream,
    copy: OwnedStream,
    sum: OwnedStream,
    gemm: Option<OwnedStream>,
}

impl Lanes {
    pub fn new(device: &dyn Device, gemm_priority: i32, comm_priority: i32) -> Result<Self> {
        let priority = match (gemm_priority, comm_priority) {
            (0, 0) => device.info().top_priority,
            _ => comm_priority,
        };
        Ok(Self {
            signal: device.create_stream(priority)?,
            copy: device.create_stream(priority)?,
            sum: device.create_stream(priority)?,
            gemm: (gemm_priority != 0)
                .then(|| device.create_stream(gemm_priority))
                .transpose()?,
        })
    }

    /// The main lane's stream for a call on `stream`. GEMMs that have a priority need their own. A call
    /// that runs beside `stream` has no sum, and takes the stream of that lane.
    pub(super) fn main<'a>(&'a self, stream: Stream<'a>, is_beside_stream: bool) -> Stream<'a> {
        let own = self.gemm.as_ref().or(is_beside_stream.then_some(&self.sum));
        own.map_or(stream, OwnedStream::stream)
    }

    /// The streams that signal and copy.
    pub fn for_transfers(&self) -> [Stream<'_>; 2] {
        [&self.signal, &self.copy].map(OwnedStream::stream)
    }

    pub(super) fn streams<'a>(&'a self, main: Stream<'a>) -> Streams<'a> {
        Lane::ALL.map(|lane| match lane {
            Lane::Main => main,
            Lane::Signal => self.signal.stream(),
            Lane::Copy => self.copy.stream(),
            Lane::Sum => self.sum.stream(),
        })
    }
}
