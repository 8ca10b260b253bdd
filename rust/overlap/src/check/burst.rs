//! The calls of the first-contact check: a few of each kind back to back, with one rank late to each.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use te_overlap_device::{Sum, ensure};
use te_overlap_userbuffers::{Bootstrap, Path, Window, agree};

use super::crowding::Crowding;
use super::{Batch, Exercise, Key, Object, Operation, Spec, Weights, pause};
use crate::{Accumulation, DType, Device, Error, Gemm, Group, Operands, Options};
use crate::{OwnedStream, Result, Stream};

/// In fp32 a buffer has about 1 MiB.
const ROWS: usize = 1024;
const COLS: usize = 256;
/// Calls of one kind in a row. Each could spoil the data of its neighbours.
const REPEATS: usize = 3;
/// Far longer than a call, so that a rank that fails to wait for a late peer is sure to be too early.
pub(super) const SKEW: Duration = Duration::from_micros(500);

/// Which GEMM a burst tries.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Round {
    /// A stand-in for a library's GEMM, in every way in which calls move data.
    Library,
    /// The fused GEMM, in the operations that have it, on the ranks that have it.
    Fused,
}

/// Multiplies by the identity, with a kernel that reads B and writes D as a GEMM's would. Loading a
/// GEMM library would take longer than the whole check.
pub(super) struct TimesIdentity<'a>(pub &'a dyn Device);

impl Gemm for TimesIdentity<'_> {
    fn fused_accumulation(&self) -> Option<Accumulation> {
        Some(Accumulation::Split)
    }

    fn run(&self, operands: &Operands, _sms: usize, stream: Stream) -> Result<()> {
        // The weight of `Crowding` is not square. Where that gets no fused GEMM, there is nothing
        // to find out.
        if operands.b.count() != operands.d.count() {
            return Ok(());
        }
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
        // SAFETY: B and D have one size.
        unsafe { self.0.launch(&sum_of_one, stream) }
    }
}

/// One rank's objects for the check.
pub(super) struct Burst {
    ring: Rc<Object>,
    collective: Rc<Object>,
}

impl Burst {
    /// Constructs them together with all other ranks. If one fails, all do.
    pub fn new(group: &Arc<Group>, bootstrap: &mut dyn Bootstrap) -> Result<Self> {
        let rows = ROWS.next_multiple_of(group.ranks());
        let options = Options::new(rows, COLS, DType::F32);
        Ok(Self {
            ring: Object::new(group, bootstrap, Operation::RingAg, &options)?,
            collective: Object::new(group, bootstrap, Operation::BulkAg, &options)?,
        })
    }

    /// Makes a round's calls on the path of `window`, and returns what was wrong on any rank.
    pub fn find_fault(
        &self,
        round: Round,
        window: &Window,
        bootstrap: &mut dyn Bootstrap,
    ) -> Result<Option<String>> {
        let start = Instant::now();
        let log_time = |stage| {
            let (name, time) = (window.name(), start.elapsed());
            log::debug!("{name}: the first-contact check has {stage} after {time:.0?}");
        };
        let group = self.ring.group();
        let device = &**group.device();

        // Whatever can fail on one rank alone comes before the first call.
        let mut operands = None;
        let prepared = self.operands(round).and_then(|made| {
            let made @ (exercises, _, stream) = &*operands.insert(made);
            let (key, stream) = (Key(round as u64), stream.stream());
            let call = |index: usize| exercises[index / REPEATS].call(key.and(index), stream);
            let batch = Batch::new(device, (0..exercises.len() * REPEATS).map(call))?;
            Ok((made, stream, batch))
        });
        let ((exercises, crowding, _), stream, mut batch) = agree(bootstrap, prepared, &[])?;

        let mut queue = || {
            let path = window.path().to_string();
            for taken in [self.ring.path(), self.collective.path()].map(Path::to_string) {
                ensure!(taken == path, "a second set-up gave {taken}");
            }
            batch.queue(|index, stream| {
                let pause_if_turn = |turn: usize| match turn % group.ranks() == group.rank() {
                    true => pause(device, stream, SKEW),
                    false => Ok(()),
                };
                pause_if_turn(index)?;
                exercises[index / REPEATS].queue(&TimesIdentity(device), stream)?;
                // A rank that reads its results late shows a peer that overwrites them too early.
                pause_if_turn(index + 1)
            })?;
            let ring = self.ring.point_to_point();
            crowding.iter().try_for_each(|it| it.run(ring, stream))
        };
        let (queued, finished) = (queue(), device.finish_all());
        let checked = self.ring.check().and(self.collective.check());
        let outcome = queued.and(checked).and(finished);
        log_time("made its calls");
        if outcome.is_err() {
            // The caller's all-gather might wait for ever for a dead rank.
            window.all_survive()?;
        }

        let outcome = outcome.and_then(|()| match batch.compare(0)?.first_wrong {
            Some(wrong) => Err(Error::Invalid(wrong)),
            None => Ok(()),
        });
        log_time("compared their results");
        match agree(bootstrap, outcome, &[]) {
            Ok(()) => Ok(None),
            Err(Error::Setup(fault)) => Ok(Some(fault)),
            Err(from_bootstrap) => Err(from_bootstrap),
        }
    }

    fn operands(&self, round: Round) -> Result<(Vec<Exercise>, Option<Crowding>, OwnedStream)> {
        use Operation::{BulkAg, BulkRs, PipelineRs, RingAg};
        let (dtype, operations) = match round {
            Round::Library => (DType::F32, &[RingAg, PipelineRs, BulkRs, BulkAg][..]),
            Round::Fused => (DType::Bf16, &[RingAg, PipelineRs][..]),
        };
        let rows = self.ring.shape().rows;
        let exercise = |&operation| {
            let spec = Spec {
                weights: Weights::Identity,
                bias: false,
                copy: false,
                bulk_rows: 16,
                ..Spec::new(operation, [rows, COLS, COLS], dtype)
            };
            match operation {
                RingAg => Exercise::new(&self.ring, spec),
                _ => Exercise::new(&self.collective, spec),
            }
        };
        let crowding = (round == Round::Fused).then(|| Crowding::new(self.ring.point_to_point()));
        Ok((
            operations.iter().map(exercise).collect::<Result<_>>()?,
            crowding.transpose()?,
            self.ring.group().device().create_stream(0)?,
        ))
    }
}
