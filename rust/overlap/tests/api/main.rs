//! The safe API on the host device, with threads for ranks.

mod block_scales;
mod drawn;
mod failures;
mod fused;
mod known_answers;
mod neighbour_ring;
mod own_facts;
mod refusals;
mod results;
mod setup;
mod soundness;
#[path = "../../examples/mlp/threads.rs"]
mod threads;

use std::sync::Arc;
use std::time::Duration;

use te_overlap::{Array, Bootstrap, CpuGemm, DType, DeviceKind, Group, Settings, open_device};

/// A rank's place in a group on a host device of its own.
struct Rank {
    group: Arc<Group>,
    gemm: CpuGemm,
}

impl Rank {
    fn new(bootstrap: &dyn Bootstrap, adjust: impl FnOnce(&mut Settings)) -> Self {
        let device = open_device(Some(DeviceKind::Host), 0).unwrap();
        let mut settings = Settings::default();
        settings.timeout = Some(Duration::from_secs(30));
        adjust(&mut settings);
        Self {
            gemm: CpuGemm::new(&device).unwrap(),
            group: Group::new(device, settings, bootstrap.rank(), bootstrap.ranks()).unwrap(),
        }
    }

    fn ones(&self, rows: usize, cols: usize, dtype: DType) -> Array {
        Array::new(
            self.group.device(),
            rows,
            cols,
            dtype,
            &vec![1.0; rows * cols],
        )
        .unwrap()
    }
}
