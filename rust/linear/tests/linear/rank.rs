//! One rank's device and buffers.

use std::num::NonZeroU64;
use std::sync::{Arc, Once};
use std::time::Duration;

use te_overlap::engine::Engine;
use te_overlap::{
    Array, Bootstrap, Collective, CpuGemm, DType, Device, DeviceKind, Group, Options,
};
use te_overlap::{GemmChoice, OwnedStream, Settings, open_device};
use te_overlap_linear::{Buffer, Gemms, HostKernels, Queue};
use te_overlap_plan::Fit;

pub struct Counted {
    pub object: Collective,
}

impl Counted {
    pub fn calls(&self) -> u64 {
        self.engine().account().calls()
    }
}

impl Buffer for Counted {
    fn engine(&self) -> &Engine {
        (*self.object).as_ref()
    }
}

pub struct Rank {
    pub group: Arc<Group>,
    kernels: HostKernels,
    gemms: Gemms,
    stream: OwnedStream,
    scratch: Array,
}

impl Rank {
    /// It plans for GEMMs whose time is their arithmetic alone, on a link of this speed.
    pub fn new(bootstrap: &dyn Bootstrap, link_gbps: f64) -> Self {
        Self::choosing(bootstrap, link_gbps, GemmChoice::Auto, false)
    }

    pub fn choosing(
        bootstrap: &dyn Bootstrap,
        link_gbps: f64,
        gemm: GemmChoice,
        is_checked: bool,
    ) -> Self {
        let device = open_device(Some(DeviceKind::Host), 0).unwrap();
        let mut settings = Settings::default();
        (settings.timeout, settings.link_gbps) = (Some(Duration::from_secs(60)), Some(link_gbps));
        settings.gemm = gemm;
        if is_checked {
            static LOADED: Once = Once::new();
            LOADED.call_once(|| crate::stand_in::load_nccl("../../overlap/tests/paths"));
            settings.check = Some(NonZeroU64::MIN);
        }
        settings.cost_model = Some(
            "sm_gflops=5,tile_bytes=0.001,idle_loss=0.001"
                .parse::<Fit>()
                .unwrap(),
        );
        Self {
            kernels: HostKernels(device.clone()),
            gemms: Gemms::Cpu(CpuGemm::new(&device).unwrap()),
            stream: device.create_stream(0).unwrap(),
            scratch: Array::zeros(&device, 33, 1 << 20, DType::Byte).unwrap(),
            group: Group::new(device, settings, bootstrap.rank(), bootstrap.ranks()).unwrap(),
        }
    }

    pub fn device(&self) -> &Arc<dyn Device> {
        self.group.device()
    }

    pub fn buffer(&self, bootstrap: &mut dyn Bootstrap, rows: usize, cols: usize) -> Counted {
        let mut options = Options::new(rows, cols, DType::Bf16);
        options.shares_streams = true;
        let object = Collective::new(&self.group, bootstrap, &options).unwrap();
        Counted { object }
    }

    pub fn queue(&self) -> Queue<'_> {
        Queue {
            device: &**self.device(),
            kernels: &self.kernels,
            gemms: &self.gemms,
            scratch: self.scratch.tensor().rowwise.data,
            stream: self.stream.stream(),
        }
    }
}
