//! Says when the modelled link has not kept its speed, which other users of the host can upset.

use crate::case::{Case, Dtype, Op, Suite};

const TOLERANCE: f64 = 0.05;
/// What starting a copy may add.
const START_US: f64 = 3.0;

/// `copy_gbps` has the rate from which each contender has made its link.
pub fn note(case: &Case, link_gbps: f64, link_us: f64, copy_gbps: &[f64]) -> Option<String> {
    let copies = f64::from(case.ranks - 1);
    let due_us = copies * slot_bytes(case) / (1e3 * link_gbps);
    let allowed = due_us * (1.0 - TOLERANCE)..=due_us * (1.0 + TOLERANCE) + copies * START_US;
    let alike = |rate: &f64| (rate / copy_gbps[0] - 1.0).abs() <= TOLERANCE;
    (!allowed.contains(&link_us) || !copy_gbps.iter().all(alike)).then(|| {
        format!(
            "on some rows the modelled link did not keep to {link_gbps} GB/s for every \
             contender, as the speed of copies to the host varied; run it again"
        )
    })
}

fn slot_bytes(case: &Case) -> f64 {
    let width = match (case.suite, case.op) {
        (Suite::Ring | Suite::Pipeline, Op::Scatter) => case.m,
        _ => case.k,
    };
    let element = match (case.op, case.dtype) {
        (Op::Gather, Dtype::Fp8) => 1.0,
        _ => 2.0,
    };
    f64::from(case.tokens / case.ranks) * f64::from(width) * element
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_that_is_too_fast_too_slow_or_uneven_is_noted() {
        // Seven copies of 16 MiB take 317 µs at 370 GB/s.
        let case = Case {
            suite: Suite::Ring,
            set: None,
            layout: crate::case::Layout::TN,
            name: String::new(),
            op: Op::Scatter,
            ranks: 8,
            dtype: Dtype::Fp8,
            tokens: 8192,
            m: 8192,
            k: 3584,
        };
        let noted = |link_us, other| note(&case, 370.0, link_us, &[54.0, other]).is_some();
        assert!(!noted(328.0, 55.0));
        assert!(noted(146.0, 55.0) && noted(400.0, 55.0) && noted(328.0, 38.0));
    }
}
