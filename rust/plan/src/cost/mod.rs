//! The cost model: how long steps take, and so when each step of a plan runs. All in microseconds.

mod fitted;
mod fused;
mod hardware;
mod timeline;

pub use fitted::{Fit, Overheads};
pub use hardware::Hardware;
pub use timeline::Timeline;
pub(crate) use timeline::whole_gemm_us;

pub(crate) use fused::{PROGRESS_US, TileCost};
