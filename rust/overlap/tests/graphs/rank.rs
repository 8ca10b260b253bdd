//! One rank's data, and how it mixes replays with eager calls.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use te_overlap::{Array, Bootstrap, CpuGemm, DType, Device, DeviceKind, Operands, OwnedStream};
use te_overlap::{Result, Settings, Stream, Tensor, open_device};
use te_overlap_device::Graph;

pub const RANKS: usize = 3;
/// An input is `ROWS` x `COLS`, and a weight is square. All values are small integers, so every
/// result is exact until it is rounded.
pub const ROWS: usize = 32 * RANKS;
pub const COLS: usize = 16;
pub const DTYPE: DType = DType::Bf16;
/// Calls in a row, each with inputs of its own.
pub const ROUNDS: usize = 6;

pub fn slot(rank: usize) -> Range<usize> {
    rank * ROWS / RANKS..(rank + 1) * ROWS / RANKS
}

/// Seeded integers from -2 to 2.
fn integers(seed: usize, count: usize) -> Vec<f32> {
    let hash = |index: usize| {
        (seed << 20 | index)
            .pow(2)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            >> 40
    };
    (0..count)
        .map(|index| (hash(index) % 5) as f32 - 2.0)
        .collect()
}

pub fn weight(rank: usize) -> Vec<f32> {
    integers(rank, COLS * COLS)
}

pub fn input(rank: usize, round: usize) -> Vec<f32> {
    integers((round + 1) * RANKS + rank, ROWS * COLS)
}

pub fn slot_of(matrix: &[f32], rank: usize) -> Vec<f32> {
    let rows = slot(rank);
    matrix[rows.start * COLS..rows.end * COLS].to_vec()
}

/// Each rank's slot of its own input.
pub fn gathered(round: usize) -> Vec<f32> {
    (0..RANKS)
        .flat_map(|rank| slot_of(&input(rank, round), rank))
        .collect()
}

/// `matrix` times the transpose of a rank's weight.
pub fn product(matrix: &[f32], rank: usize) -> Vec<f32> {
    let weight = weight(rank);
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum();
    let rows = matrix.chunks(COLS);
    let products = rows.flat_map(|row| weight.chunks(COLS).map(move |column| dot(row, column)));
    rounded(products.collect())
}

fn rounded(mut values: Vec<f32>) -> Vec<f32> {
    let mut bytes = vec![0; values.len() * DTYPE.size()];
    DTYPE.encode(&values, &mut bytes);
    DTYPE.decode(&bytes, &mut values);
    values
}

pub fn sum_over_ranks(part: impl Fn(usize) -> Vec<f32>) -> Vec<f32> {
    let add = |a: Vec<f32>, b: Vec<f32>| a.iter().zip(b).map(|(a, b)| a + b).collect();
    rounded((0..RANKS).map(part).reduce(add).unwrap())
}

pub fn sum_of_products(round: usize) -> Vec<f32> {
    sum_over_ranks(|rank| product(&input(rank, round), rank))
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
    pub weight: Array,
}

impl Rank {
    pub fn new(bootstrap: &dyn Bootstrap) -> Result<Self> {
        let (rank, device) = (bootstrap.rank(), open_device(Some(DeviceKind::Host), 0)?);
        Ok(Self {
            rank,
            gemm: CpuGemm::new(&device)?,
            weight: Array::new(&device, COLS, COLS, DTYPE, &weight(rank))?,
            device,
        })
    }

    pub fn zeros(&self, rows: usize) -> Result<Array> {
        Array::zeros(&self.device, rows, COLS, DTYPE)
    }

    pub fn operands<'a>(&'a self, b: Tensor<'a>, d: Tensor<'a>) -> Operands<'a> {
        Operands::new(self.weight.tensor(), b, d)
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
}

/// A stream on which a call is made in each round, always from the same input to the same result.
/// The rounds' values are copied in and out on the stream, so that the host never waits.
pub struct Rounds<'a> {
    device: &'a dyn Device,
    stream: OwnedStream,
    pub input: Array,
    result: Tensor<'a>,
    inputs: Vec<Array>,
    results: Vec<Array>,
}

impl<'a> Rounds<'a> {
    /// The rounds get the inputs of `rounds`, as `dtype`.
    pub fn new(
        rank: &'a Rank,
        rounds: Range<usize>,
        dtype: DType,
        result: Tensor<'a>,
    ) -> Result<Self> {
        let device = &rank.device;
        let upload = |round| Array::new(device, ROWS, COLS, dtype, &input(rank.rank, round));
        let room = |_| Array::zeros(device, result.rows, result.cols, result.dtype);
        Ok(Self {
            device: &**device,
            stream: device.create_stream(0)?,
            input: Array::zeros(device, ROWS, COLS, dtype)?,
            result,
            inputs: rounds.clone().map(upload).collect::<Result<_>>()?,
            results: rounds.map(room).collect::<Result<_>>()?,
        })
    }

    pub fn stream(&self) -> Stream<'_> {
        self.stream.stream()
    }

    /// Queues a round, counted from 0, around `call`.
    pub fn queue(&self, round: usize, call: impl FnOnce() -> Result<()>) -> Result<()> {
        self.copy(self.input.tensor(), self.inputs[round].tensor())?;
        call()?;
        self.copy(self.results[round].tensor(), self.result)
    }

    pub fn results(&self) -> Result<Vec<Vec<f32>>> {
        self.results.iter().map(Array::read).collect()
    }

    fn copy(&self, to: Tensor, from: Tensor) -> Result<()> {
        let bytes = to.count() * to.dtype.size();
        // SAFETY: both have this size, and their owners wait for the device.
        unsafe {
            self.device
                .copy(to.rowwise.data, from.rowwise.data, bytes, self.stream())
        }
    }
}
