//! One rank, and how it captures and checks calls.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use te_overlap::check::{Batch, Call, Key, Operation, Spec, Weights};
use te_overlap::{Bootstrap, CpuGemm, DType, Device, DeviceKind, OwnedStream};
use te_overlap::{Result, Settings, Stream, open_device};
use te_overlap_device::Graph;

pub const RANKS: usize = 3;
/// A buffer is `ROWS` x `COLS`, and a weight is square.
pub const ROWS: usize = 32 * RANKS;
pub const COLS: usize = 16;
pub const DTYPE: DType = DType::Bf16;
/// Calls in a row, each with inputs of its own.
pub const ROUNDS: usize = 6;

pub fn slot_rows(rank: usize) -> Range<usize> {
    rank * ROWS / RANKS..(rank + 1) * ROWS / RANKS
}

pub fn spec(operation: Operation) -> Spec {
    Spec {
        weights: Weights::Dense,
        ..Spec::new(operation, [ROWS, COLS, COLS], DTYPE)
    }
}

pub fn settings() -> Settings {
    let mut settings = Settings::default();
    settings.timeout = Some(Duration::from_secs(30));
    settings.finest_cuts = true;
    settings
}

/// A rank on a host device of its own.
pub struct Rank {
    pub rank: usize,
    pub device: Arc<dyn Device>,
    pub gemm: CpuGemm,
    stream: OwnedStream,
}

impl Rank {
    pub fn new(bootstrap: &dyn Bootstrap) -> Result<Self> {
        let device = open_device(Some(DeviceKind::Host), 0)?;
        Ok(Self {
            rank: bootstrap.rank(),
            gemm: CpuGemm::new(&device)?,
            stream: device.create_stream(0)?,
            device,
        })
    }

    pub fn stream(&self) -> Stream<'_> {
        self.stream.stream()
    }

    /// Captures what `queue` puts on the stream. The tests drop a graph before all that it uses.
    pub fn capture(
        &self,
        stream: Stream,
        queue: impl FnOnce() -> Result<()>,
    ) -> Result<Box<dyn Graph>> {
        // SAFETY: as said above, and arrays and objects wait for replays when they are dropped.
        unsafe { self.device.begin_capture(stream)? };
        let queued = queue();
        let graph = self.device.end_capture(stream);
        queued.and(graph)
    }

    /// Has `queue` make `calls` back to back, and expects their results to be exact.
    #[track_caller]
    pub fn check<'a>(
        &'a self,
        calls: impl IntoIterator<Item = Result<Call<'a>>>,
        queue: impl FnMut(usize, Stream<'a>) -> Result<()>,
    ) -> Result<()> {
        let mut batch = Batch::new(&*self.device, calls)?;
        batch.queue(queue)?;
        assert_eq!(batch.compare(0)?.first_wrong, None);
        Ok(())
    }

    /// Captures `queue` and replays it among eager calls. In each round one rank calls eagerly while
    /// the others replay.
    #[track_caller]
    pub fn check_replays<'a>(
        &'a self,
        call: impl Fn(Key) -> Result<Call<'a>>,
        queue: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let mut graph = self.capture(self.stream(), &queue)?;
        let calls = (0..ROUNDS).map(|round| call(Key(1).and(round)));
        self.check(calls, |round, stream| match round % RANKS == self.rank {
            true => queue(),
            false => graph.replay(stream),
        })
    }
}
