//! Set-up takes few rounds, and succeeds or fails on all ranks together.

use te_overlap::{Backend, SharingChoice};
use te_overlap::{Bootstrap, Collective, CublasLt, DType, Error, Options, Result, Sharing};

use crate::{Rank, threads};

struct Counting<'a>(&'a mut dyn Bootstrap, usize);

impl Bootstrap for Counting<'_> {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn ranks(&self) -> usize {
        self.0.ranks()
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        self.1 += 1;
        self.0.all_gather(mine, all)
    }
}

#[test]
fn the_number_of_rounds_does_not_grow_with_the_group() {
    for (multicast, expected) in [(false, 2), (true, 7)] {
        for ranks in [2, 3, 8, 16] {
            let rounds = threads::run(ranks, |bootstrap| {
                let rank = Rank::new(bootstrap, |it| it.multicast = multicast);
                let (mut counting, options) =
                    (Counting(bootstrap, 0), Options::new(48, 8, DType::Bf16));
                let object = Collective::new(&rank.group, &mut counting, &options).unwrap();
                assert_eq!(object.path().declined, []);
                counting.1
            });
            assert_eq!(rounds, vec![expected; ranks]);
        }
    }
}

/// The one error that three ranks get, where only the last has `odd` options.
fn error_with(odd: &Options) -> String {
    let usual = Options::new(6, 8, DType::Bf16);
    let errors = threads::run(3, |bootstrap| {
        let rank = Rank::new(bootstrap, |_| ());
        let options = if bootstrap.rank() == 2 { odd } else { &usual };
        let error = Collective::new(&rank.group, bootstrap, options)
            .err()
            .unwrap();
        // The group is none the worse.
        Collective::new(&rank.group, bootstrap, &usual).unwrap();
        error
    });
    assert!(
        errors
            .iter()
            .all(|it| matches!(it, Error::Setup(_)) && *it == errors[0])
    );
    errors[0].to_string()
}

#[test]
fn one_rank_with_other_options_fails_all_alike() {
    let cases = [
        (
            6,
            4,
            DType::Bf16,
            "rank 0 has [6, 8], and rank 2 has [6, 4]",
        ),
        (6, 8, DType::F16, "rank 0 has bf16, and rank 2 has fp16"),
        (7, 8, DType::Bf16, "3 ranks cannot share equally"),
        (6, 0, DType::Bf16, "is empty"),
        (6, usize::MAX, DType::Bf16, "too large"),
    ];
    for (rows, cols, dtype, words) in cases {
        let error = error_with(&Options::new(rows, cols, dtype));
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_way_that_is_not_to_be_had_gives_way_to_the_next() {
    let paths = threads::run(2, |bootstrap| {
        let rank = Rank::new(bootstrap, |it| {
            it.sharing = SharingChoice::Prefer(Sharing::Fabric)
        });
        let object = Collective::new(&rank.group, bootstrap, &Options::new(2, 2, DType::F32));
        object.unwrap().path().clone()
    });
    assert_eq!(paths[0], paths[1]);
    assert_eq!(paths[0].sharing, Some(Sharing::Descriptor));
    assert_eq!(paths[0].declined[0].0, "fabric");
}

#[test]
fn with_no_way_left_set_up_says_why() {
    threads::run(2, |bootstrap| {
        let adjust = |it: &mut te_overlap::Settings| {
            (it.sharing, it.backend) = (SharingChoice::Off, Backend::Userbuffers)
        };
        let rank = Rank::new(bootstrap, adjust);
        let object = Collective::new(&rank.group, bootstrap, &Options::new(2, 2, DType::F32));
        let error = object.err().unwrap().to_string();
        assert!(error.contains("sharing is switched off"), "{error}");
    });
}

#[test]
fn cublaslt_refuses_the_host_device() {
    threads::run(1, |bootstrap| {
        let error = CublasLt::new(Rank::new(bootstrap, |_| ()).group.device()).err();
        assert!(matches!(error, Some(Error::Invalid(it)) if it.contains("cuda")));
    });
}
