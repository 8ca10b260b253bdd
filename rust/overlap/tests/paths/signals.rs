//! Signals on machines that lack a kind of stream operation, or cannot register host memory.

use std::time::Duration;

use te_overlap::engine::Engine;
use te_overlap::{Bootstrap, Stream};

use crate::quirky::{Quirk, Quirky};
use crate::{RANKS, construct, expect_exact_gathers, group_on, threads};

#[test]
fn one_rank_that_cannot_use_the_page_has_all_copy_their_signals() {
    for (quirk, words) in [
        (Quirk::NoRegistering, "registering is not supported"),
        (Quirk::NoWritesToHostMemory, "does not reach host memory"),
    ] {
        threads::run(RANKS, |bootstrap| {
            let quirk = if bootstrap.rank() == 1 {
                quirk
            } else {
                Quirk::None
            };
            let group = group_on(Quirky::open(quirk), bootstrap, |_| ());
            let object = construct(&group, bootstrap).unwrap();
            let (path, (_, reason)) = (object.path(), &object.path().declined[0]);
            assert!(path.copies_signals);
            assert!(
                reason.starts_with("on rank 1") && reason.contains(words),
                "{reason}"
            );
            expect_exact_gathers(&object);
        });
    }
}

/// Four ranks have flags that would be awaited in pairs.
#[test]
fn without_operations_of_64_bits_calls_are_exact_and_a_late_peer_is_named() {
    for separate_hosts in [false, true] {
        threads::run(4, |bootstrap| {
            let device = Quirky::open(Quirk::NoWideSignals);
            let mut object_with = |timeout| {
                let group = group_on(device.clone(), bootstrap, |settings| {
                    (settings.separate_hosts, settings.timeout) = (separate_hosts, Some(timeout));
                });
                construct(&group, bootstrap).unwrap()
            };
            expect_exact_gathers(&object_with(Duration::from_secs(30)));

            let object = object_with(Duration::from_millis(200));
            if bootstrap.rank() == 2 {
                let error = object
                    .all_gather(&[], Stream::NULL)
                    .unwrap_err()
                    .to_string();
                assert!(error.contains("rank 3 has not answered"), "{error}");
                assert!(
                    error.ends_with("call 1, bulk all-gather of [4, 512] fp32"),
                    "{error}"
                );
            }
            bootstrap.all_gather(&[0], &mut [0; 4]).unwrap();
        });
    }
}

/// On one host they travel on the page, in one kernel.
#[test]
fn amaxes_are_gathered_between_other_calls_and_a_late_peer_is_named() {
    for separate_hosts in [false, true] {
        threads::run(RANKS, |bootstrap| {
            let (device, rank) = (Quirky::open(Quirk::None), bootstrap.rank());
            let mut object_with = |timeout| {
                let group = group_on(device.clone(), bootstrap, |settings| {
                    (settings.separate_hosts, settings.timeout) = (separate_hosts, Some(timeout));
                });
                construct(&group, bootstrap).unwrap()
            };
            let object = object_with(Duration::from_secs(30));
            let engine: &Engine = (*object).as_ref();
            for call in 0..20 {
                let (table, amax) = (engine.scale_table(), |rank| (10 * call + rank) as f32);
                // SAFETY: the table is the host device's memory, on whose default stream work runs at once.
                let gathered = unsafe {
                    table.own_slot().store(&[amax(rank)]);
                    engine.gather_scale_table(Stream::NULL).unwrap();
                    table.matrix().load()
                };
                assert_eq!(gathered, Vec::from_iter((0..RANKS).map(amax)));
                if call % 5 == 0 {
                    expect_exact_gathers(&object);
                }
            }

            let object = object_with(Duration::from_millis(200));
            if rank == 1 {
                let engine: &Engine = (*object).as_ref();
                let error = engine.gather_scale_table(Stream::NULL).unwrap_err();
                assert!(error.to_string().contains("not answered"), "{error}");
            }
            bootstrap.all_gather(&[0], &mut [0; RANKS]).unwrap();
        });
    }
}
