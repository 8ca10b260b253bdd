//! Calls back to back, each with data of its own and with ranks that dawdle, and their right results.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use te_overlap_device::{Sum, ensure};
use te_overlap_plan::Slots;
use te_overlap_userbuffers::{Bootstrap, Group, Path, agree};

use super::crowding::Crowding;
use crate::{
    Accumulation, Array, BufferShape, Collective, Core, DType, Device, Direction, Gemm, Operands,
    Options,
};
use crate::{OwnedStream, PointToPoint, Result, Stream, Tensor};

/// A buffer has about this many rows, which makes it 1 MiB.
const ROWS: usize = 1024;
const COLS: usize = 256;
/// Calls of one kind in a row. Each could spoil the data of its neighbours.
const REPEATS: usize = 3;
/// Far longer than a call, so that whoever fails to wait for a rank is sure to be too early.
pub(super) const SKEW: Duration = Duration::from_micros(500);

/// What multiplies.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Round {
    /// A stand-in for a library's GEMM, in every kind of call.
    Library,
    /// The fused GEMM, in the kinds that have it, on the ranks that have it.
    Fused,
}

impl Round {
    fn dtype(self) -> DType {
        match self {
            Self::Library => DType::F32,
            Self::Fused => DType::Bf16,
        }
    }

    fn calls(self) -> Range<usize> {
        match self {
            Self::Library => 0..CALLS,
            Self::Fused => 0..2 * REPEATS,
        }
    }

    /// An element of a rank's noise. It is an integer so small that the round's sums are exact.
    fn noise(self, rank: usize, index: usize) -> f32 {
        let bits = match self {
            Self::Library => 16,
            Self::Fused => 5,
        };
        let key = (rank << 24 | index) as u64;
        let mixed = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        f32::from(
            ((mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93) >> 48) as u16 >> (16 - bits),
        )
    }
}

/// Each way in which calls move data. A new way belongs here, in `queue` and in `expected`.
#[derive(Clone, Copy)]
enum Kind {
    GatherGemm,
    GemmScatter,
    BulkScatter,
    BulkGather,
}

impl Kind {
    const ALL: [Self; 4] = [
        Self::GatherGemm,
        Self::GemmScatter,
        Self::BulkScatter,
        Self::BulkGather,
    ];

    fn of(call: usize) -> Self {
        Self::ALL[call / REPEATS]
    }

    fn name(self) -> &'static str {
        match self {
            Self::GatherGemm => "an all-gather + GEMM",
            Self::GemmScatter => "a GEMM + reduce-scatter",
            Self::BulkScatter => "a bulk reduce-scatter",
            Self::BulkGather => "a bulk all-gather",
        }
    }
}

const CALLS: usize = Kind::ALL.len() * REPEATS;

/// A rank has one array of noise, and each call's input starts this many rows further into it. So
/// every place has other data in every call, for a twelfth of the work.
const ROWS_BETWEEN_INPUTS: usize = 7;

/// Multiplies by the identity, with a kernel that reads B and writes D as a GEMM's would. Loading a
/// GEMM library would take longer than the whole check.
struct TimesIdentity<'a>(&'a dyn Device);

impl Gemm for TimesIdentity<'_> {
    fn fused_accumulation(&self) -> Option<Accumulation> {
        Some(Accumulation::Split)
    }

    fn run(&self, operands: &Operands, _sms: usize, stream: Stream) -> Result<()> {
        let (from, to) = (operands.b.rowwise.data, operands.d.rowwise.data);
        let sum_of_one = Sum {
            ranks: 1,
            rank: 0,
            own: from,
            others: from,
            stride: 0,
            count: operands.d.count(),
            input_type: operands.b.dtype,
            scales: 0,
            invert_scales: false,
            output: to,
            output_type: operands.d.dtype,
        };
        // SAFETY: the burst's weight is square, so B and D have one size.
        unsafe { self.0.launch(&sum_of_one, stream) }
    }
}

/// One rank's objects.
pub(super) struct Objects {
    ring: PointToPoint,
    collective: Collective,
    rows: usize,
}

/// One rank's part in a round.
pub(super) struct Burst<'a> {
    ring: &'a PointToPoint,
    collective: &'a Collective,
    round: Round,
    data: Data,
    /// For the fused GEMM.
    crowding: Option<Crowding>,
}

struct Data {
    rows: usize,
    noise: Array,
    identity: Array,
    /// It has `rows` for each call.
    results: Array,
    /// The products of bulk calls, which nothing checks.
    spare: Array,
    stream: OwnedStream,
}

impl Data {
    fn new(group: &Group, rows: usize, round: Round) -> Result<Self> {
        let (device, dtype, calls) = (group.device(), round.dtype(), round.calls().len());
        let noise_rows = rows + calls * ROWS_BETWEEN_INPUTS;
        let noise = (0..noise_rows * COLS).map(|index| round.noise(group.rank(), index));
        let identity = (0..COLS * COLS).map(|index| f32::from(index / COLS == index % COLS));
        Ok(Self {
            rows,
            noise: Array::new(device, noise_rows, COLS, dtype, &Vec::from_iter(noise))?,
            identity: Array::new(device, COLS, COLS, dtype, &Vec::from_iter(identity))?,
            results: Array::zeros(device, calls * rows, COLS, dtype)?,
            spare: Array::zeros(device, rows, COLS, dtype)?,
            stream: device.create_stream(0)?,
        })
    }
}

impl Objects {
    /// Constructs them together with all other ranks. If one fails, all do.
    pub fn new(group: &Arc<Group>, bootstrap: &mut dyn Bootstrap) -> Result<Self> {
        let rows = ROWS.next_multiple_of(group.ranks());
        let options = Options::new(rows, COLS, Round::Library.dtype());
        Ok(Self {
            ring: PointToPoint::new(group, bootstrap, &options, Direction::AllGather)?,
            collective: Collective::new(group, bootstrap, &options)?,
            rows,
        })
    }

    /// Prepares a round together with all other ranks. If one fails, all do.
    pub fn burst(&self, round: Round, bootstrap: &mut dyn Bootstrap) -> Result<Burst<'_>> {
        let Self {
            ring,
            collective,
            rows,
        } = self;
        let prepare = || {
            ring.set_shape(BufferShape::new(*rows, COLS, round.dtype()))?;
            let crowding = (round == Round::Fused).then(|| Crowding::new(ring));
            Ok((
                Data::new(ring.group(), *rows, round)?,
                crowding.transpose()?,
            ))
        };
        let (data, crowding) = agree(bootstrap, prepare(), &[])?;
        Ok(Burst {
            ring,
            collective,
            round,
            data,
            crowding,
        })
    }
}

impl Burst<'_> {
    /// Makes all calls, which must take `path`, and waits for them.
    pub fn run_on(&self, path: &Path) -> Result<()> {
        for taken in [self.ring.path(), self.collective.path()].map(Path::to_string) {
            ensure!(taken == path.to_string(), "a second set-up gave {taken}");
        }
        let queued = self.round.calls().try_for_each(|call| self.queue(call));
        let crowd = |crowding: &Crowding| crowding.run(self.ring, self.data.stream.stream());
        let queued = queued.and_then(|()| self.crowding.as_ref().map_or(Ok(()), crowd));
        let finished = self.ring.group().device().finish_all();
        queued.and(self.ring.check()).and(self.collective.check())?;
        finished
    }

    /// Checks every element of every call's result.
    pub fn compare(&self) -> Result<()> {
        self.round
            .calls()
            .try_for_each(|call| self.compare_call(call))
    }

    fn result(&self, call: usize) -> Result<Tensor<'_>> {
        let rows = self.data.rows;
        let all = self.data.results.tensor();
        all.slice(call * rows..(call + 1) * rows)
    }

    fn slots(&self) -> Slots {
        Slots::new(self.data.rows, self.ring.group().ranks())
    }

    fn queue(&self, call: usize) -> Result<()> {
        let (group, data, stream) = (self.ring.group(), &self.data, self.data.stream.stream());
        let (device, rank) = (&**group.device(), group.rank());
        let (first_row, own) = (call * ROWS_BETWEEN_INPUTS, self.slots().of(rank));
        let input = data.noise.tensor();
        let input = input.slice(first_row..first_row + data.rows)?;
        let result = self.result(call)?;
        let (own_input, own_result) = (input.slice(own.clone())?, result.slice(own)?);
        let weight = data.identity.tensor();
        let unchecked = Operands::new(weight, input, data.spare.tensor());

        let gemm = &TimesIdentity(device);
        let dawdle_if = |turn: usize| match turn % group.ranks() == rank {
            true => device.call_host(stream, Box::new(|| std::thread::sleep(SKEW))),
            false => Ok(()),
        };
        let fill_slot = |object: &Core| object.copy_into_buffer(own_input, true, true, stream);
        // A rank that reads late shows a peer that has gone on to write too early.
        let read_back = |from: Tensor, to: Tensor| {
            dawdle_if(call + 1)?;
            let (from, to) = (from.rowwise.data, to.extent(to.rowwise));
            // SAFETY: both have this size, and their owners wait for the device.
            unsafe { device.copy(to.start, from, to.len(), stream) }
        };
        dawdle_if(call)?;
        match Kind::of(call) {
            Kind::GatherGemm => {
                fill_slot(self.ring)?;
                let operands = Operands::new(weight, input, result);
                self.ring.all_gather_gemm(gemm, &operands, None, stream)
            }
            Kind::GemmScatter => self
                .collective
                .gemm_reduce_scatter(gemm, &unchecked, own_result, stream),
            Kind::BulkScatter => {
                self.collective
                    .copy_into_buffer(input, false, true, stream)?;
                self.collective
                    .bulk_reduce_scatter(gemm, &unchecked, stream)?;
                read_back(self.collective.slot(rank)?, own_result)
            }
            Kind::BulkGather => {
                fill_slot(self.collective)?;
                self.collective.bulk_all_gather(gemm, &unchecked, stream)?;
                read_back(self.collective.buffer(), result)
            }
        }
    }

    /// The rows of a call's result that this rank gets, each as the sum of which ranks' inputs.
    fn expected(&self, kind: Kind) -> Vec<Summed> {
        let (group, slots) = (self.ring.group(), self.slots());
        let from_owner = |owner| Summed {
            rows: slots.of(owner),
            ranks: owner..owner + 1,
        };
        match kind {
            Kind::GatherGemm | Kind::BulkGather => (0..group.ranks()).map(from_owner).collect(),
            Kind::GemmScatter | Kind::BulkScatter => {
                vec![Summed {
                    rows: slots.of(group.rank()),
                    ranks: 0..group.ranks(),
                }]
            }
        }
    }

    /// It reads one part at a time. The host's memory is then used again, and a first touch of
    /// fresh pages would cost more than the comparison.
    fn compare_call(&self, call: usize) -> Result<()> {
        let (kind, device) = (Kind::of(call), &**self.ring.group().device());
        let input_start = call * ROWS_BETWEEN_INPUTS * COLS;
        for Summed { rows, ranks } in self.expected(kind) {
            let values = self.result(call)?.slice(rows.clone())?.read(device)?;
            for (index, found) in (rows.start * COLS..).zip(values) {
                let of_rank = |rank| self.round.noise(rank, input_start + index);
                let right: f32 = ranks.clone().map(of_rank).sum();
                let is_right = found == right;
                ensure!(
                    is_right,
                    "{} gave {found} in row {}, column {}, where {right} is right",
                    kind.name(),
                    index / COLS,
                    index % COLS
                );
            }
        }
        Ok(())
    }
}

struct Summed {
    rows: Range<usize>,
    ranks: Range<usize>,
}
