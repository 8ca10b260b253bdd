//! On the neighbour ring a rank hears of most peers only through others.

use std::time::Duration;

use te_overlap::AllGather;
use te_overlap::{Bootstrap, Collective, DType, Error, Options, Stream};

use crate::{Rank, threads};

const RANKS: usize = 5;

#[test]
fn every_rank_names_a_peer_that_skips_a_call_and_gets_nan() {
    threads::run(RANKS, |bootstrap| {
        let rank = Rank::new(bootstrap, |settings| {
            (settings.all_gather, settings.link_gbps) = (AllGather::Ring, Some(0.01));
            settings.timeout = Some(Duration::from_secs(1));
        });
        let options = Options::new(8 * RANKS, 64, DType::F32);
        let object = Collective::new(&rank.group, bootstrap, &options).unwrap();
        bootstrap.all_gather(&[0], &mut [0; RANKS]).unwrap();
        if bootstrap.rank() != 2 {
            let error = object
                .all_gather(&[], Stream::NULL)
                .unwrap_err()
                .to_string();
            assert!(
                error.contains("rank 2") && error.contains("not answered"),
                "{error}"
            );
        }
        bootstrap.all_gather(&[0], &mut [0; RANKS]).unwrap();
        // Released ranks go on sending, also to those that have finished or never began.
        for slot in (0..RANKS).filter(|&slot| (bootstrap.rank(), slot) != (2, 2)) {
            let values = object.slot(slot).unwrap().read(&**rank.group.device());
            assert!(
                values.unwrap().iter().all(|value| value.is_nan()),
                "slot {slot}"
            );
        }
    });
}

#[test]
fn ranks_that_choose_differently_fail_at_set_up() {
    threads::run(2, |bootstrap| {
        let choice = [AllGather::Ring, AllGather::Direct][bootstrap.rank()];
        let rank = Rank::new(bootstrap, |settings| settings.all_gather = choice);
        let error = Collective::new(&rank.group, bootstrap, &Options::new(2, 2, DType::F32)).err();
        let names_it = matches!(&error, Some(Error::Setup(text)) if text.contains("ALL_GATHER"));
        assert!(names_it, "{error:?}");
    });
}
