//! What tells one call from another in flags and in reports.

/// A signature fits this many bits, which is what a wait word has room for.
pub(super) const SIGNATURE_BITS: u32 = 29;
/// The largest prime of that size.
const MODULUS: u64 = (1 << SIGNATURE_BITS) - 3;
/// Any large number below the modulus would do.
const BASE: u64 = 331_804_471;

/// Identifies one call on a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallId {
    /// Counts from 1. It is for reports alone: no wait depends on it.
    pub(crate) number: u64,
    /// The value of the call's flags, never 0. A rank that makes another call raises another value,
    /// which passes no wait.
    pub(crate) signature: u32,
}

impl CallId {
    /// The signature is a polynomial in the `terms`, modulo a prime. So calls that differ in one term,
    /// such as the length, never share it, and any other two do once in 500 million.
    pub(crate) fn new(number: u64, terms: impl IntoIterator<Item = u64>) -> Self {
        let horner = |hash: u64, term: u64| (hash * BASE + term % MODULUS) % MODULUS;
        let hash = terms.into_iter().fold(1, horner);
        let signature = u32::try_from(hash + 1).expect("it is at most the modulus");
        Self { number, signature }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_two_lengths_or_widths_share_a_signature() {
        for place in 0..4 {
            let signature = |size| {
                let mut terms = [7, 1024, 8192, 2];
                terms[place] = size;
                CallId::new(1, terms).signature
            };
            let signatures: HashSet<_> = (0..1 << 18).map(signature).collect();
            assert_eq!(signatures.len(), 1 << 18);
            assert!(!signatures.contains(&0));
        }
    }
}
