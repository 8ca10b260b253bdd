//! The CUDA device. These need a GPU and NVRTC, and those of `jit` compute capability 9.0:
//!
//! ```text
//! cargo test -p te-overlap-device --test gpu -- --ignored
//! ```

#[path = "../common/mod.rs"]
mod common;
mod jit;
mod twins;

use std::sync::{Arc, Mutex, PoisonError};

use common::{Buffer, graphs as rules};
use te_overlap_device::{Device, DeviceKind, Result, Transfer, open_device};

/// Runs one test at a time, since a capture forbids calls on other threads too.
fn on_gpu(test: impl FnOnce(&Arc<dyn Device>) -> Result<()>) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    test(&open_device(Some(DeviceKind::Cuda), 0).unwrap()).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn devices_on_one_context_are_the_same_and_the_host_is_another() {
    on_gpu(|first| {
        let (stream, event) = (first.create_stream(0)?, first.create_event()?);
        let record = |kind| {
            let reach = te_overlap_device::Reach::Local;
            open_device(Some(kind), 0)
                .unwrap()
                .record(&event, stream.stream(), reach)
        };
        assert!(record(DeviceKind::Host).is_err());
        record(DeviceKind::Cuda)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn nothing_runs_until_a_replay_and_then_in_order() {
    on_gpu(rules::nothing_runs_until_a_replay_and_then_in_order);
}

#[test]
#[ignore = "needs a GPU"]
fn an_external_event_orders_replays_and_other_streams() {
    on_gpu(rules::an_external_event_orders_replays_and_other_streams);
}

#[test]
#[ignore = "needs a GPU"]
fn a_forbidden_call_is_an_error_and_spoils_the_capture() {
    on_gpu(rules::a_forbidden_call_is_an_error_and_spoils_the_capture);
}

#[test]
#[ignore = "needs a GPU"]
fn work_that_is_not_joined_fails_the_capture() {
    on_gpu(rules::work_that_is_not_joined_fails_the_capture);
}

#[test]
#[ignore = "needs a GPU"]
fn what_needs_a_capture_is_refused_without_one() {
    on_gpu(rules::what_needs_a_capture_is_refused_without_one);
}

/// More copies than go to the driver at once.
#[test]
#[ignore = "needs a GPU"]
fn a_batch_makes_every_copy() {
    const COPIES: u8 = 11;
    on_gpu(|gpu| {
        let bytes = Vec::from_iter(1..=COPIES);
        let (from, to) = (
            Buffer::new(gpu, &bytes),
            Buffer::new(gpu, &[0; COPIES as usize]),
        );
        let transfers = Vec::from_iter((0..bytes.len()).map(|index| Transfer {
            to: to.address() + bytes.len() - 1 - index,
            from: from.address() + index,
            bytes: 1,
        }));
        let stream = gpu.create_stream(0)?;
        // SAFETY: all ranges lie in the buffers, which wait for the device.
        unsafe { gpu.copy_all(&transfers, stream.stream())? };
        assert!(to.read().into_iter().eq((1..=COPIES).rev()));
        Ok(())
    });
}
