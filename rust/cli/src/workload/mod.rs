//! Calls whose right results are known, for `selftest`, `soak` and `doctor`.

mod batch;
mod bulk;
mod data;
mod fused;
mod layer;

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use te_overlap::{Bootstrap, Collective, Core, CpuGemm, CublasLt, DType, Device, DeviceKind};
use te_overlap::{Direction, Error, Gemm, Group, Options, PointToPoint, Result, Settings};
use te_overlap::{Stream, Tensor, open_device};
use te_overlap_userbuffers::start_log;

pub use batch::{Batch, Call, Tally};
pub use bulk::{Bulk, External};
pub use data::{Key, widened};
pub use fused::{Gather, Mlp, Scatter};

/// An element type, as options name it.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Type {
    Bf16,
    Fp16,
    Fp32,
    E4m3,
    E5m2,
}

impl From<Type> for DType {
    fn from(it: Type) -> Self {
        match it {
            Type::Bf16 => Self::Bf16,
            Type::Fp16 => Self::F16,
            Type::Fp32 => Self::F32,
            Type::E4m3 => Self::E4M3,
            Type::E5m2 => Self::E5M2,
        }
    }
}

/// Where GEMMs are cut.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Cuts {
    /// Where the cost model chooses
    Auto,
    /// Twice in each slot, which takes small sizes through the steps that large ones need
    Finest,
}

/// A tensor that a call reads or writes, and what it holds in the call with a given key.
pub struct Port<'a> {
    name: &'static str,
    tensor: Tensor<'a>,
    values: Box<dyn Fn(Key) -> Vec<f32> + 'a>,
}

fn port<'a>(
    name: &'static str,
    tensor: Tensor<'a>,
    values: impl Fn(Key) -> Vec<f32> + 'a,
) -> Port<'a> {
    let values = Box::new(values);
    Port {
        name,
        tensor,
        values,
    }
}

/// An operation on an object, with its operands.
pub trait Exercise {
    fn object(&self) -> &Core;
    fn inputs(&self) -> Result<Vec<Port<'_>>>;
    fn queue(&self, rig: &Rig, stream: Stream) -> Result<()>;
    fn outputs(&self) -> Result<Vec<Port<'_>>>;
}

/// An object's buffer is `rows` x `cols`. A GEMM's other side is `width` on each rank.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sizes {
    pub rows: usize,
    pub cols: usize,
    pub width: usize,
}

/// What a rank works with.
pub struct Rig {
    pub device: Arc<dyn Device>,
    pub rank: usize,
    pub ranks: usize,
    /// Its absence matters only to those who use it.
    gemm: Result<Box<dyn Gemm>>,
    /// One for each kind of [`Cuts`].
    groups: [Arc<Group>; 2],
}

impl Rig {
    /// Takes the device and settings that the environment names. `surround` may wrap the device.
    pub fn new(
        peers: &dyn Bootstrap,
        surround: impl FnOnce(Arc<dyn Device>) -> Arc<dyn Device>,
    ) -> Result<Self> {
        let (rank, ranks, settings) = (peers.rank(), peers.ranks(), Settings::from_env()?);
        start_log(settings.log);
        let device = surround(open_device(settings.device, rank)?);
        let group = |finest_cuts| {
            let mut settings = settings.clone();
            settings.finest_cuts = finest_cuts;
            Group::new(device.clone(), settings, rank, ranks)
        };
        Ok(Self {
            gemm: match device.info().kind {
                DeviceKind::Host => CpuGemm::new(&device).map(|it| Box::new(it) as _),
                _ => CublasLt::new(&device).map(|it| Box::new(it) as _),
            },
            groups: [group(false)?, group(true)?],
            device,
            rank,
            ranks,
        })
    }

    fn gemm(&self) -> Result<&dyn Gemm> {
        self.gemm.as_deref().map_err(Error::clone)
    }

    /// Says whether either group has failed.
    fn check(&self) -> Result<()> {
        self.groups.iter().try_for_each(|it| it.check())
    }

    pub fn point_to_point(
        &self,
        peers: &mut dyn Bootstrap,
        (cuts, options): (Cuts, &Options),
        direction: Direction,
    ) -> Result<PointToPoint> {
        PointToPoint::new(&self.groups[cuts as usize], peers, options, direction)
    }

    pub fn collective(
        &self,
        peers: &mut dyn Bootstrap,
        (cuts, options): (Cuts, &Options),
    ) -> Result<Rc<Collective>> {
        Collective::new(&self.groups[cuts as usize], peers, options).map(Rc::new)
    }
}

/// The rows that this rank owns.
fn own_rows(object: &Core) -> Range<usize> {
    let (group, rows) = (object.group(), object.buffer().rows);
    let block = rows / group.ranks();
    group.rank() * block..(group.rank() + 1) * block
}

/// This rank's slot before an all-gather.
fn own_slot(object: &Core) -> Result<Port<'_>> {
    let slot = object.slot(object.group().rank())?;
    Ok(port("the slot", slot, move |key| {
        key.rows(own_rows(object), slot.cols)
    }))
}

/// `tensor` as the result of an all-gather.
fn gathered<'a>(name: &'static str, tensor: Tensor<'a>) -> Port<'a> {
    port(name, tensor, move |key| {
        key.rows(0..tensor.rows, tensor.cols)
    })
}

/// `tensor` as an input that each rank has its own values for.
fn private<'a>(name: &'static str, tensor: Tensor<'a>, rank: usize) -> Port<'a> {
    port(name, tensor, move |key| {
        key.and(rank).rows(0..tensor.rows, tensor.cols)
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use te_overlap::Operands;

    use super::*;

    struct Alone;

    impl Bootstrap for Alone {
        fn rank(&self) -> usize {
            0
        }

        fn ranks(&self) -> usize {
            1
        }

        fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
            all.copy_from_slice(mine);
            Ok(())
        }
    }

    struct Idle;

    impl Gemm for Idle {
        fn run(&self, _: &Operands, _: usize, _: Stream) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    fn the_result_of_an_earlier_call_does_not_pass() -> Result<()> {
        let mut rig = Rig::new(&Alone, |device| device)?;
        let object =
            rig.collective(&mut Alone, (Cuts::Auto, &Options::new(32, 32, DType::Bf16)))?;
        let exercise = Scatter::new(&rig, object, Key(0), 32)?;
        let run = |rig: &Rig, number| {
            let call = Call {
                exercise: &exercise,
                number,
                key: Key(1).and(number),
                stream: Stream::NULL,
                pause: Duration::ZERO,
            };
            Batch::new(rig, [call.exercise], 1)?.run(&[call])
        };
        assert_eq!(run(&rig, 1)?.wrong, 0);
        rig.gemm = Ok(Box::new(Idle));
        let stale = run(&rig, 2)?;
        assert!(stale.wrong > stale.elements * 3 / 4);
        Ok(())
    }
}
