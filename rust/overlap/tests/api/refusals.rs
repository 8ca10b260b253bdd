//! Ranks that catch the error of a call, and go on to their next.

use std::panic::{AssertUnwindSafe, catch_unwind};

use te_overlap::{Bootstrap, BufferShape, Collective, DType, Error, Gemm, Operands, Options};
use te_overlap::{Result, Stream};

use crate::{Rank, threads};

const STEPS: [f32; 3] = [1.0, 2.0, 3.0];

/// The part of a step that goes wrong.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Mistake {
    Shape,
    Copy,
    Call,
    GemmRefuses,
    GemmPanics,
}

const REFUSALS: [Mistake; 4] = [
    Mistake::Shape,
    Mistake::Copy,
    Mistake::Call,
    Mistake::GemmRefuses,
];

impl Gemm for Mistake {
    fn run(&self, _: &Operands, _sms: usize, _: Stream) -> Result<()> {
        assert_ne!(*self, Self::GemmPanics);
        Err(Error::Invalid("the GEMM has no kernel".into()))
    }
}

/// In each step all ranks gather that step's value, and the `erring` ones make a mistake in the second.
/// Returns what each step gave each rank.
fn gathered(erring: &[usize], mistake: Mistake) -> Vec<Vec<Result<Vec<f32>>>> {
    threads::run(2, |bootstrap| {
        let rank = Rank::new(bootstrap, |_| ());
        let options = Options::new(2, 1, DType::F32);
        let object = Collective::new(&rank.group, bootstrap, &options).unwrap();
        let (device, stream) = (&**rank.group.device(), Stream::NULL);
        let [own, wide, product] = [1, 3, 1].map(|cols| rank.ones(1, cols, DType::F32));
        let step = |value: f32| {
            let mistake =
                (erring.contains(&bootstrap.rank()) && value == STEPS[1]).then_some(mistake);
            let or_wide = |wrong| if mistake == Some(wrong) { &wide } else { &own }.tensor();
            let rows = if mistake == Some(Mistake::Shape) {
                4
            } else {
                2
            };
            object.set_shape(BufferShape::new(rows, 1, DType::F32))?;
            own.tensor().write(device, &[value])?;
            object.copy_into_buffer(or_wide(Mistake::Copy), true, true, stream)?;
            let operands = Operands::new(or_wide(Mistake::Call), own.tensor(), product.tensor());
            let gemm = mistake
                .as_ref()
                .map_or(&rank.gemm as &dyn Gemm, |mistake| mistake);
            object.bulk_all_gather(gemm, &operands, stream)?;
            object.buffer().read(device)
        };
        let catching = |value| catch_unwind(AssertUnwindSafe(|| step(value)));
        let panicked = |_| Err(Error::System("a panic".into()));
        STEPS
            .map(|value| catching(value).unwrap_or_else(panicked))
            .into()
    })
}

#[test]
fn if_all_ranks_were_refused_they_go_on() {
    for mistake in REFUSALS {
        for steps in gathered(&[0, 1], mistake) {
            assert!(matches!(steps[1], Err(Error::Invalid(_))), "{mistake:?}");
            assert_eq!(steps[2], Ok(vec![STEPS[2]; 2]), "{mistake:?}");
        }
    }
}

#[test]
fn if_one_was_refused_no_step_is_wrong_and_the_next_is_a_report() {
    for mistake in REFUSALS.into_iter().chain([Mistake::GemmPanics]) {
        for steps in gathered(&[1], mistake) {
            for (outcome, value) in steps.iter().zip(STEPS) {
                assert!(
                    outcome.is_err() || *outcome == Ok(vec![value; 2]),
                    "{mistake:?}: {steps:?}"
                );
            }
            let cause = match mistake {
                Mistake::GemmPanics => "has panicked",
                _ => "after 1 refused or empty",
            };
            let is_reported = matches!(&steps[2], Err(Error::Failed(it)) if it.contains(cause));
            assert!(is_reported, "{mistake:?}: {steps:?}");
        }
    }
}

#[test]
fn a_rank_that_goes_on_to_another_object_is_reported_with_its_cause() {
    threads::run(2, |bootstrap| {
        let (rank, options) = (Rank::new(bootstrap, |_| ()), Options::new(2, 1, DType::F32));
        let objects = [(); 2].map(|()| Collective::new(&rank.group, bootstrap, &options).unwrap());
        if bootstrap.rank() == 1 {
            objects[0]
                .set_shape(BufferShape::new(4, 1, DType::F32))
                .unwrap_err();
        }
        let report = objects[bootstrap.rank()].all_gather(&[], Stream::NULL);
        let report = report.unwrap_err().to_string();
        assert!(
            report.contains("rank 1 has skipped this call")
                && report.contains("Its cause: the shape is [4, 1]"),
            "{report}"
        );
    });
}
