//! The streams behind a plan's lanes.

use std::sync::Arc;

use te_overlap_device::{Device, OwnedStream, Result, Stream};
use te_overlap_plan::Lane;

use crate::{Group, Options};

/// A stream for each lane, in the order of [`Lane::ALL`].
pub(super) type Streams<'a> = [Stream<'a>; Lane::ALL.len()];

/// The streams of the lanes beside the main one. Several objects may share them.
pub(crate) struct SideStreams {
    signal: OwnedStream,
    copy: OwnedStream,
    sum: OwnedStream,
}

impl SideStreams {
    pub fn new(device: &dyn Device, priority: i32) -> Result<Self> {
        Ok(Self {
            signal: device.create_stream(priority)?,
            copy: device.create_stream(priority)?,
            sum: device.create_stream(priority)?,
        })
    }
}

/// An object's streams.
pub(crate) struct Lanes {
    side: Arc<SideStreams>,
    gemm: Option<OwnedStream>,
}

impl Lanes {
    pub fn new(group: &Group, options: &Options) -> Result<Self> {
        let (device, gemm_priority) = (&**group.device(), options.gemm_priority);
        let priority = match (gemm_priority, options.comm_priority) {
            (0, 0) => device.info().top_priority,
            _ => options.comm_priority,
        };
        Ok(Self {
            side: match options.shares_streams {
                true => group.shared_streams(priority)?,
                false => SideStreams::new(device, priority)?.into(),
            },
            gemm: (gemm_priority != 0)
                .then(|| device.create_stream(gemm_priority))
                .transpose()?,
        })
    }

    /// The main lane's stream for a call on `stream`. GEMMs that have a priority need their own. A call
    /// that runs beside `stream` has no sum, and takes the stream of that lane.
    pub(super) fn main<'a>(&'a self, stream: Stream<'a>, is_beside_stream: bool) -> Stream<'a> {
        let own = self
            .gemm
            .as_ref()
            .or(is_beside_stream.then_some(&self.side.sum));
        own.map_or(stream, OwnedStream::stream)
    }

    /// The streams that signal and copy.
    pub fn for_transfers(&self) -> [Stream<'_>; 2] {
        [&self.side.signal, &self.side.copy].map(OwnedStream::stream)
    }

    pub(super) fn streams<'a>(&'a self, main: Stream<'a>) -> Streams<'a> {
        Lane::ALL.map(|lane| match lane {
            Lane::Main => main,
            Lane::Signal => self.side.signal.stream(),
            Lane::Copy => self.side.copy.stream(),
            Lane::Sum => self.side.sum.stream(),
        })
    }
}
