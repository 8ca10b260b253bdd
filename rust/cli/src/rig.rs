//! What a rank of `selftest` or `soak` works with: its device, its GEMM and its groups.

use std::rc::Rc;
use std::sync::Arc;

use te_overlap::check::{Batch, Object, Operation, Tally};
use te_overlap::process::start_log;
use te_overlap::{Bootstrap, CpuGemm, CublasLt, Device, DeviceKind, Error, Gemm, Group, Operands};
use te_overlap::{Options, Result, Settings, Stream, open_device};

use crate::options::Cuts;

pub struct Rig {
    pub device: Arc<dyn Device>,
    pub gemm: Box<dyn Gemm>,
    /// One for each kind of [`Cuts`].
    groups: [Arc<Group>; 2],
}

/// For all-gathers alone, which must run where cuBLASLt is not installed.
struct NoGemm;

impl Gemm for NoGemm {
    fn run(&self, _: &Operands, _sms: usize, _: Stream) -> Result<()> {
        Err(Error::Invalid("no GEMM has been loaded".into()))
    }
}

impl Rig {
    /// Takes the device and settings that the environment names. `wrap` may wrap the device.
    pub fn new(
        peers: &dyn Bootstrap,
        needs_gemm: bool,
        wrap: impl FnOnce(Arc<dyn Device>) -> Arc<dyn Device>,
    ) -> Result<Self> {
        let (rank, ranks, settings) = (peers.rank(), peers.ranks(), Settings::from_env()?);
        start_log(settings.log);
        let device = wrap(open_device(settings.device, rank)?);
        let gemm: Box<dyn Gemm> = match device.info().kind {
            _ if !needs_gemm => Box::new(NoGemm),
            DeviceKind::Host => Box::new(CpuGemm::new(&device)?),
            _ => Box::new(CublasLt::new(&device)?),
        };
        let group = |cuts| {
            let mut settings = settings.clone();
            settings.finest_cuts = cuts == Cuts::Finest;
            Group::new(device.clone(), settings, rank, ranks)
        };
        Ok(Self {
            gemm,
            groups: [group(Cuts::Auto)?, group(Cuts::Finest)?],
            device,
        })
    }

    /// Constructs an object for `operation`, together with all other ranks.
    pub fn object(
        &self,
        peers: &mut dyn Bootstrap,
        cuts: Cuts,
        operation: Operation,
        options: &Options,
    ) -> Result<Rc<Object>> {
        Object::new(&self.groups[cuts as usize], peers, operation, options)
    }

    /// Waits for a batch whose calls are numbered from `first`, and compares its results.
    pub fn finish(&self, batch: Batch, first: usize) -> Result<Tally> {
        let mut tally = batch.compare(first)?;
        self.groups.iter().try_for_each(|group| group.check())?;
        let rank = self.groups[0].rank();
        tally.first_wrong = tally.first_wrong.map(|it| format!("on rank {rank}, {it}"));
        Ok(tally)
    }
}
