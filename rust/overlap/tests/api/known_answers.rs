//! The known-answer calls, which the other tests rely on, fail when they should.

use te_overlap::check::{Batch, Call, Exercise, Key, Object, Operation, Spec};
use te_overlap::{Array, DType, Gemm, Operands, Result, Stream};

use crate::{Rank, threads};

struct Idle;

impl Gemm for Idle {
    fn run(&self, _: &Operands, _sms: usize, _: Stream) -> Result<()> {
        Ok(())
    }
}

#[test]
fn the_product_of_an_earlier_call_does_not_pass() {
    use Operation::{BulkAg, BulkRs, PipelineRs, RingAg, RingRs};
    threads::run(2, |bootstrap| {
        let rank = Rank::new(bootstrap, |_| ());
        for operation in [RingAg, RingRs, PipelineRs, BulkAg, BulkRs] {
            let spec = Spec::new(operation, [32, 32, 32], DType::Bf16);
            let object = Object::new(&rank.group, bootstrap, operation, &spec.options());
            let exercise = Exercise::new(&object.unwrap(), spec).unwrap();
            let wrong = |seed, gemm: &dyn Gemm| {
                let call = exercise.call(Key(seed), Stream::NULL);
                let mut batch = Batch::new(&**rank.group.device(), [call])?;
                batch.queue(|_, stream| exercise.queue(gemm, stream))?;
                batch.compare(0).map(|tally| tally.wrong)
            };
            assert_eq!(wrong(1, &rank.gemm), Ok(0));
            // The smallest result is a slot's sum, of 512 elements.
            assert!(wrong(2, &Idle).unwrap() > 384, "{operation:?}");
        }
    });
}

#[test]
fn any_difference_counts_and_the_first_is_described() {
    threads::run(1, |bootstrap| {
        let rank = Rank::new(bootstrap, |_| ());
        let device = rank.group.device();
        let array = Array::zeros(device, 2, 2, DType::F32).unwrap();
        let mut call = Call::new("nothing".into(), Stream::NULL);
        call.input(array.tensor(), || vec![1.0, 2.0, 3.5, f32::NAN]);
        call.output("D", array.tensor(), || vec![1.0, 2.0, 3.0, 4.0]);
        let mut batch = Batch::new(&**device, [Ok(call)]).unwrap();
        batch.queue(|_, _| Ok(())).unwrap();
        let tally = batch.compare(7).unwrap();
        assert_eq!((tally.elements, tally.wrong), (4, 2));
        assert_eq!(
            tally.first_wrong.unwrap(),
            "call 7 (nothing) gave 3.5 in row 1, column 0 of D, where 3 is right"
        );
    });
}
