//! The *wait word*, in which a stream shows the watchdog what it is waiting for. The numbers are
//! bits, the highest first.
//!
//! ```text
//! | seen 1 | signature 29 | call number 16 | phase 2 | first distance 8 | last distance 8 |
//! ```
//!
//! The stream writes the word before it waits, and 0 before it lowers the flags. The watchdog sets
//! `seen`, and so can tell one long wait from many short ones that look alike, as replays of a graph do.

use std::ops::Range;

use te_overlap_plan::Phase;

use super::call_id::{CallId, SIGNATURE_BITS};

/// The largest group.
// A distance has 8 bits.
pub const MAX_RANKS: usize = 256;

pub(crate) const SEEN: u64 = 1 << 63;
const SIGNATURE_SHIFT: u32 = 63 - SIGNATURE_BITS;
const NUMBER_SHIFT: u32 = 18;
pub(crate) const NUMBER_MASK: u64 = (1 << (SIGNATURE_SHIFT - NUMBER_SHIFT)) - 1;

/// A stream's wait for its flags of one phase.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Wait {
    pub call: CallId,
    pub phase: Phase,
    pub distances: Range<usize>,
}

impl Wait {
    pub fn encode(&self) -> u64 {
        u64::from(self.call.signature) << SIGNATURE_SHIFT
            | (self.call.number & NUMBER_MASK) << NUMBER_SHIFT
            | (self.phase as u64) << 16
            | (self.distances.start as u64) << 8
            | (self.distances.end as u64 - 1)
    }

    /// `calls`, the number of calls queued so far, supplies the high bits of the call's number.
    pub fn decode(word: u64, calls: u64) -> Option<Self> {
        let [last, first, phase, ..] = word.to_le_bytes().map(usize::from);
        let signature = u32::try_from((word & !SEEN) >> SIGNATURE_SHIFT)
            .ok()
            .filter(|&signature| signature != 0)?;
        let number = calls.saturating_sub(calls.wrapping_sub(word >> NUMBER_SHIFT) & NUMBER_MASK);
        Some(Self {
            call: CallId { number, signature },
            phase: *Phase::ALL.get(phase & 3)?,
            distances: first..last + 1,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn call_numbers_past_32_bits_are_reported_exactly() {
        for number in [
            1,
            NUMBER_MASK,
            1 << 31,
            (1 << 32) - 1,
            1 << 32,
            (1 << 40) + 5,
        ] {
            for signature in [1, (1 << SIGNATURE_BITS) - 1] {
                let call = CallId { number, signature };
                let wait = Wait {
                    call,
                    phase: Phase::Close,
                    distances: 1..MAX_RANKS,
                };
                assert_eq!(
                    Wait::decode(wait.encode() | SEEN, number + 1000),
                    Some(wait)
                );
            }
        }
    }
}
