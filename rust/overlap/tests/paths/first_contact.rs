//! A device that passes set-up's probes and spoils real calls is caught before any result is used.

use te_overlap::Transport;
use te_overlap::{Backend, Bootstrap, FirstContact, GemmChoice, Path, Settings};

use crate::quirky::{Quirk, Quirky};
use crate::{RANKS, construct, expect_exact_gathers, group_on, stand_in, threads};

/// The path on which all ranks end up, where those in `afflicted` have the quirk.
fn path_with(quirk: Quirk, afflicted: &[usize], adjust: fn(&mut Settings)) -> Path {
    let paths = threads::run(RANKS, |bootstrap| {
        let quirk = if afflicted.contains(&bootstrap.rank()) {
            quirk
        } else {
            Quirk::None
        };
        let group = group_on(Quirky::open(quirk), bootstrap, |settings| {
            settings.first_contact = FirstContact::Always;
            adjust(settings);
        });
        let objects = [(); 2].map(|()| construct(&group, bootstrap).unwrap());
        objects.iter().for_each(expect_exact_gathers);
        assert_eq!(objects[0].path(), objects[1].path());
        objects[0].path().clone()
    });
    assert!(paths.iter().all(|path| *path == paths[0]));
    paths[0].clone()
}

#[track_caller]
fn expect_declined(path: &Path, way: &str, words: &str) {
    let (declined, reason) = &path.declined[0];
    assert_eq!(declined, way);
    assert!(
        reason.contains("first-contact check") && reason.contains(words),
        "{reason}"
    );
}

#[test]
fn a_sound_machine_keeps_its_path() {
    let path = path_with(Quirk::None, &[], |settings| settings.multicast = true);
    assert_eq!(
        (path.transport, path.declined),
        (Transport::Multicast, vec![])
    );
}

#[test]
fn a_multicast_that_loses_a_word_gives_way_to_copies() {
    let path = path_with(Quirk::ShortMulticasts, &[2], |settings| {
        settings.multicast = true
    });
    assert_eq!(
        (path.transport, path.copies_signals),
        (Transport::Copies, false)
    );
    expect_declined(&path, "multicast", "column 255");
}

#[test]
fn waits_that_pass_too_early_give_way_to_copied_signals() {
    let path = path_with(Quirk::NoWaitsOnHostMemory, &[0, 1, 2], |_| ());
    assert_eq!(
        (path.transport, path.copies_signals),
        (Transport::Copies, true)
    );
    expect_declined(&path, "signals in host memory", "");
}

#[test]
fn one_rank_whose_copies_lose_a_word_takes_all_to_nccl() {
    stand_in::load_nccl("paths");
    let path = path_with(Quirk::ShortPeerCopies, &[1], |_| ());
    assert_eq!(path.transport, Transport::Messages);
    expect_declined(&path, "descriptor", "column 255");
}

#[test]
fn a_fault_that_only_the_fused_gemm_meets_takes_all_to_library_gemms() {
    for (quirk, left) in [
        (Quirk::None, GemmChoice::Fused),
        (Quirk::ShortPitchedCopies, GemmChoice::Library),
        (Quirk::NoCopiesBesideKernels, GemmChoice::Library),
    ] {
        threads::run(RANKS, |bootstrap| {
            let device = Quirky::open(if bootstrap.rank() == 1 {
                quirk
            } else {
                Quirk::None
            });
            let group = group_on(device, bootstrap, |settings| {
                settings.first_contact = FirstContact::Always;
                settings.gemm = GemmChoice::Fused;
            });
            let object = construct(&group, bootstrap).unwrap();
            assert_eq!(
                (group.gemm_choice(), &object.path().declined),
                (left, &vec![])
            );
        });
    }
}

#[test]
fn with_no_safer_path_allowed_the_constructor_fails_on_all() {
    threads::run(2, |bootstrap| {
        let group = group_on(
            Quirky::open(Quirk::ShortPeerCopies),
            bootstrap,
            |settings| {
                settings.first_contact = FirstContact::Always;
                settings.backend = Backend::Userbuffers;
            },
        );
        let error = construct(&group, bootstrap).err().unwrap().to_string();
        assert!(error.contains("failed the first-contact check"), "{error}");
    });
}

#[test]
fn by_default_only_ranks_on_distinct_gpus_are_checked() {
    for (gpus, copies_signals) in [([7, 7, 7], false), ([7, 7, 8], true)] {
        threads::run(RANKS, |bootstrap| {
            let device = Quirky::open_as_gpu(Quirk::NoWaitsOnHostMemory, gpus[bootstrap.rank()]);
            let object = construct(&group_on(device, bootstrap, |_| ()), bootstrap).unwrap();
            assert_eq!(object.path().copies_signals, copies_signals);
        });
    }
}
