//! The fused GEMM's twin.

use crate::common::fused::{Call, Peers, cases, variants};
use crate::host;

#[test]
fn tiles_wait_for_their_rows_or_give_up_and_are_made_again() {
    let calls = [Peers::Prompt, Peers::Late, Peers::Prompt].map(|peers| Call::alone(1, peers));
    for variant in variants().into_iter().step_by(2) {
        for case in cases(variant, 1) {
            case.check(&host(), &calls).unwrap();
        }
    }
}
