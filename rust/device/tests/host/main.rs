//! The host device.

#[path = "../common/mod.rs"]
mod common;
mod graphs;
mod streams;

use std::sync::Arc;
use std::time::Duration;

use te_overlap_device::{Device, DeviceKind, open_device};

/// How long a test waits for what must happen.
const PATIENCE: Duration = Duration::from_secs(30);

fn host() -> Arc<dyn Device> {
    open_device(Some(DeviceKind::Host), 0).unwrap()
}
