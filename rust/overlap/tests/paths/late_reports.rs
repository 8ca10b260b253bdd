//! Failures that come to light when no rank is waiting, and constructors that meet calls in flight.

use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use te_overlap::process::{self, CurrentDevice};
use te_overlap::{
    Array, Bootstrap, CpuGemm, DType, DeviceKind, Direction, Group, OnFailure, Operands,
};
use te_overlap::{Options, PointToPoint, Result, Settings};
use te_overlap_device::open_host;

use crate::{child_case, construct, expect_exact_gathers, group_on, run_as_child, threads};

fn fp8_ring(group: &Arc<Group>, bootstrap: &mut dyn Bootstrap) -> PointToPoint {
    let options = Options::new(group.ranks(), 16, DType::E4M3);
    PointToPoint::new(group, bootstrap, &options, Direction::AllGather).unwrap()
}

/// The call has returned before any of its work runs.
fn gather_with_scale(ring: &PointToPoint, scale: f32) -> Result<Vec<f32>> {
    let (group, device) = (ring.group(), ring.group().device());
    let filled =
        |rows, cols, dtype, value| Array::new(device, rows, cols, dtype, &vec![value; rows * cols]);
    let (weight, input) = (
        filled(16, 16, DType::E4M3, 1.0)?,
        filled(1, 16, DType::E4M3, 1.0)?,
    );
    let product = filled(group.ranks(), 16, DType::F32, 0.0)?;
    let one = filled(1, 1, DType::F32, 1.0)?;
    let scale = filled(1, 1, DType::F32, scale)?;
    let operands = Operands::new(
        weight.tensor().with_scale_inv(one.tensor())?,
        input.tensor().with_scale_inv(scale.tensor())?,
        product.tensor(),
    );
    let (gemm, stream) = (CpuGemm::new(device)?, device.create_stream(0)?);
    let (returned, hold) = std::sync::mpsc::channel::<()>();
    device.call_host(stream.stream(), Box::new(move || _ = hold.recv()))?;
    let queued = ring.all_gather_gemm(&gemm, &operands, None, stream.stream());
    drop(returned);
    queued.and(product.read())
}

#[test]
fn unequal_scales_give_nothing_readable_and_are_reported_even_in_the_last_call() {
    const NAME: &str =
        "late_reports::unequal_scales_give_nothing_readable_and_are_reported_even_in_the_last_call";
    let Some(case) = child_case() else {
        for case in ["abort, drop", "abort, exit", "nan, drop", "nan, exit"] {
            let output = run_as_child(NAME, case);
            assert!(
                String::from_utf8_lossy(&output.stderr).contains("scale_inv"),
                "{case}"
            );
            let printed = String::from_utf8_lossy(&output.stdout);
            assert!(!printed.contains("has read Some"), "{case}: {printed}");
            assert_eq!(
                output.status.signal().is_some(),
                case.starts_with("abort"),
                "{case}"
            );
        }
        return;
    };
    te_overlap::process::settings().unwrap();
    let rings = threads::run(2, |bootstrap| {
        let group = group_on(open_host(1), bootstrap, |settings| {
            settings.host_as_gpu = true;
            if case.starts_with("nan") {
                settings.on_failure = OnFailure::Nan;
            }
        });
        let ring = fp8_ring(&group, bootstrap);
        if let Ok(result) = gather_with_scale(&ring, [1.0, 2.0][group.rank()]) {
            println!("has read {:?}", result.iter().find(|value| !value.is_nan()));
        }
        case.ends_with("exit").then_some(ring)
    });
    std::mem::forget(rings);
    std::process::exit(0)
}

/// Rank 0's device fails between calls.
#[test]
fn a_rank_that_is_not_stuck_tells_other_hosts_of_its_failure() {
    threads::run(4, |bootstrap| {
        let group = group_on(open_host(1), bootstrap, |settings| {
            settings.separate_hosts = true
        });
        let ring = fp8_ring(&group, bootstrap);
        if group.rank() == 0 {
            let (device, crash) = (group.device(), Box::new(|| panic!("on purpose")));
            let stream = device.create_stream(0).unwrap();
            device.call_host(stream.stream(), crash).unwrap();
            assert!(device.finish_all().is_err() && group.check().is_err());
        }
        let ring = (group.rank() > 0).then_some(ring);
        bootstrap.all_gather(&[0], &mut [0; 4]).unwrap();
        if let Some(ring) = ring {
            let result = gather_with_scale(&ring, 1.0);
            assert!(result.is_err() || result.unwrap().iter().all(|value| value.is_nan()));
            let report = ring.check().unwrap_err().to_string();
            assert!(report.contains("has found a failure"), "{report}");
        }
    });
}

/// Rank 0 calls and then constructs. Rank 1 constructs, and then either calls or has skipped the call.
#[test]
fn a_constructor_neither_waits_for_a_call_in_flight_nor_shares_its_failure() {
    for is_skipped in [false, true] {
        threads::run(2, |bootstrap| {
            let current = CurrentDevice::of_kind(DeviceKind::Host).unwrap();
            let (device, rank) = (&current.device, bootstrap.rank());
            let new_group = || {
                let mut settings = Settings::default();
                settings.timeout = Some(Duration::from_secs(60));
                process::group(current.clone(), settings, rank, 2).unwrap()
            };
            let (group, stream) = (new_group(), device.create_stream(0).unwrap());
            let (old, start) = (construct(&group, bootstrap).unwrap(), Instant::now());
            if rank == 0 {
                old.all_gather(&[], stream.stream()).unwrap();
            }
            // As TE's constructors do.
            assert!(construct(&group, bootstrap).is_err() && group.is_retired());
            let new = construct(&new_group(), bootstrap).unwrap();
            assert_eq!(group.check(), Ok(()), "after {:?}", start.elapsed());
            bootstrap.all_gather(&[0], &mut [0; 2]).unwrap();

            if rank == 1 && !is_skipped {
                old.all_gather(&[], stream.stream()).unwrap();
            }
            drop(old);
            assert_eq!(group.check().is_err(), is_skipped && rank == 0);
            expect_exact_gathers(&new);
        });
    }
}
