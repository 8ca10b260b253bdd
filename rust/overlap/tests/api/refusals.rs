//! A rank whose call was refused goes on to its next call, and so is one behind its peer.

use te_overlap::{Bootstrap, Collective, DType, Error, OnRefusal, Operands, Options};
use te_overlap::{BufferShape, Result, Stream};

use crate::{Rank, threads};

const STEPS: [f32; 3] = [1.0, 2.0, 3.0];

/// The part of a step that rank 1 gets wrong.
#[derive(Clone, Copy, Debug)]
enum Mistake {
    Shape,
    Copy,
    Call,
}

/// A loop that catches errors. In each step all ranks gather that step's value, and rank 1 makes a
/// mistake in the second. Returns what each step gave each rank.
fn gathered(on_refusal: OnRefusal, mistake: Mistake) -> Vec<Vec<Result<Vec<f32>>>> {
    threads::run(2, |bootstrap| {
        let rank = Rank::new(bootstrap, |settings| settings.on_refusal = on_refusal);
        let options = Options::new(2, 1, DType::F32);
        let object = Collective::new(&rank.group, bootstrap, &options).unwrap();
        let (device, stream) = (&**rank.group.device(), Stream::NULL);
        let (own, wide) = (rank.ones(1, 1, DType::F32), rank.ones(1, 3, DType::F32));
        let make_mistake = || match mistake {
            Mistake::Shape => object.set_shape(BufferShape::new(4, 1, DType::F32)),
            Mistake::Copy => object.copy_into_buffer(wide.tensor(), true, true, stream),
            Mistake::Call => {
                let operands = Operands::new(wide.tensor(), own.tensor(), own.tensor());
                object.bulk_all_gather(&rank.gemm, &operands, stream)
            }
        };
        let step = |value: f32| {
            if bootstrap.rank() == 1 && value == STEPS[1] {
                make_mistake()?;
            }
            own.tensor().write(device, &[value])?;
            object.copy_into_buffer(own.tensor(), true, true, stream)?;
            object.all_gather(&[], stream)?;
            object.buffer().read(device)
        };
        STEPS.map(step).into()
    })
}

#[test]
fn if_refusals_fail_the_group_no_step_is_wrong() {
    for mistake in [Mistake::Shape, Mistake::Copy, Mistake::Call] {
        for steps in gathered(OnRefusal::Fail, mistake) {
            // Rank 1 may fail the group before rank 0 has ended its first step.
            assert!(steps[0].is_err() || steps[0] == Ok(vec![STEPS[0]; 2]));
            for outcome in &steps[1..] {
                let names_cause = |report: &str| report.contains("was refused on rank 1");
                let is_reported = matches!(outcome, Err(Error::Failed(it)) if names_cause(it));
                assert!(is_reported, "{mistake:?}: {outcome:?}");
            }
        }
    }
}

#[test]
fn otherwise_the_peers_last_call_fails_and_its_report_casts_doubt_on_the_earlier_ones() {
    for mistake in [Mistake::Shape, Mistake::Copy, Mistake::Call] {
        let ranks = gathered(OnRefusal::Warn, mistake);
        assert!(matches!(ranks[1][1], Err(Error::Invalid(_))));
        let report = ranks[0][2].as_ref().unwrap_err().to_string();
        let doubt = "rank 1 had a call on this object refused";
        assert!(report.contains(doubt), "{mistake:?}: {report}");
    }
}
