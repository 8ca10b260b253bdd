//! The layout of one rank's flags, which is the same in the page and in device memory.

use te_overlap_plan::Phase;

/// The size of a flag.
pub(crate) const FLAG_BYTES: usize = size_of::<u32>();

/// Each phase's flags start on a cache line of their own.
fn phase_bytes(ranks: usize) -> usize {
    (FLAG_BYTES * ranks).next_multiple_of(128)
}

/// The size of one rank's flags.
pub(crate) fn flags_bytes(ranks: usize) -> usize {
    Phase::ALL.len() * phase_bytes(ranks)
}

/// Where a flag lies among its owner's. Those at distances 2k and 2k + 1 share a 64-bit word.
pub(crate) fn flag_offset(ranks: usize, phase: Phase, distance: usize) -> usize {
    phase as usize * phase_bytes(ranks) + FLAG_BYTES * distance
}
