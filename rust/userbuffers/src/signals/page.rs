//! The *page*: pinned host memory through which a window's streams, watchdogs and peers see each
//! other. The numbers are bytes.
//!
//! ```text
//! | alarm 4 | report length 4 | report ... | row of rank 0 | row of rank 1 | ...
//!
//! row:  | wait word 8 | closed 4 | far alarm 4 | probe 8 | proposal 8 | refusals 8 | starved 4 | ... | Open, Head, Close flags |
//! ```
//!
//! Ranks on one host share one page. A CPU can then release a waiting stream, which no other stream
//! can do under `CUDA_DEVICE_MAX_CONNECTIONS=1`. Otherwise each rank has its own, and the flags
//! that peers raise are in device memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use te_overlap_device::Mapping;
use te_overlap_plan::Phase;

use super::flags::{flag_offset, flags_bytes};

// Offsets in the page.
pub(super) const ALARM: usize = 0;
const REPORT_LENGTH: usize = 4;
const REPORT: usize = 8;
const FIRST_ROW: usize = 1024;
// Offsets in a row.
const CLOSED: usize = 8;
const FAR_ALARM: usize = 12;
const PROBE: usize = 16;
const PROPOSAL: usize = 24;
const REFUSALS: usize = 32;
const STARVED: usize = 40;
const FLAGS: usize = 128;

/// What the CPU stores in the alarm word. A report follows it.
const REPORTED: u32 = 1;
/// What a kernel stores in the alarm word if the ranks' FP8 scales differ.
pub const UNEQUAL_SCALES: u32 = 2;

/// The page, as the CPU sees it.
#[derive(Clone)]
pub(crate) struct Page {
    pub mapping: Arc<Mapping>,
    pub ranks: usize,
    /// Whether peers raise their flags here, where the watchdog can read and raise them too.
    pub holds_flags: bool,
}

impl Page {
    pub fn bytes(ranks: usize) -> usize {
        (FIRST_ROW + ranks * (FLAGS + flags_bytes(ranks))).next_multiple_of(4096)
    }

    pub fn wait_word_offset(&self, rank: usize) -> usize {
        FIRST_ROW + rank * (FLAGS + flags_bytes(self.ranks))
    }

    pub fn flags_offset(&self, rank: usize) -> usize {
        self.wait_word_offset(rank) + FLAGS
    }

    /// Of 64 bits on which set-up tries the rank's signals.
    pub fn probe_offset(&self, rank: usize) -> usize {
        self.wait_word_offset(rank) + PROBE
    }

    /// Of the word to which each call copies the alarm in the rank's device memory.
    pub fn far_alarm_offset(&self, rank: usize) -> usize {
        self.wait_word_offset(rank) + FAR_ALARM
    }

    /// Of the word that the rank's fused GEMM sets if it keeps giving up its waits.
    pub fn starved_offset(&self, rank: usize) -> usize {
        self.wait_word_offset(rank) + STARVED
    }

    /// The rank that has sounded the alarm in `rank`'s device memory, if a call has seen that.
    pub fn far_alarm(&self, rank: usize) -> Option<usize> {
        let word = self.mapping.word::<AtomicU32>(self.far_alarm_offset(rank));
        (word.load(SeqCst) as usize)
            .checked_sub(1)
            .filter(|&peer| peer < self.ranks)
    }

    /// What the rank's stream is waiting for; see [`super::wait_word`].
    pub fn wait_word(&self, rank: usize) -> &AtomicU64 {
        self.mapping.word(self.wait_word_offset(rank))
    }

    /// The first value that any rank has proposed, or 0. Only rank 0's row has it.
    pub fn proposal(&self) -> &AtomicU64 {
        self.mapping.word(self.wait_word_offset(0) + PROPOSAL)
    }

    /// How many calls the rank's window has refused.
    pub fn refusals(&self, rank: usize) -> &AtomicU64 {
        self.mapping.word(self.wait_word_offset(rank) + REFUSALS)
    }

    /// Not 0 once the rank has finished its work and destroyed its window.
    pub fn closed(&self, rank: usize) -> &AtomicU32 {
        self.mapping.word(self.wait_word_offset(rank) + CLOSED)
    }

    pub fn flag(&self, rank: usize, phase: Phase, distance: usize) -> &AtomicU32 {
        self.mapping
            .word(self.flags_offset(rank) + flag_offset(self.ranks, phase, distance))
    }

    /// Tells all ranks that no result on this window can be trusted any more. The first report stays.
    pub fn sound_alarm(&self, report: &str) {
        let alarm = self.mapping.word::<AtomicU32>(ALARM);
        if alarm.compare_exchange(0, REPORTED, SeqCst, SeqCst).is_err() {
            return;
        }
        let mut length = 0;
        for (offset, byte) in (REPORT..FIRST_ROW).zip(report.bytes()) {
            self.mapping.word::<AtomicU8>(offset).store(byte, SeqCst);
            length += 1;
        }
        self.mapping
            .word::<AtomicU32>(REPORT_LENGTH)
            .store(length, SeqCst);
    }

    /// The report, if any rank has sounded the alarm.
    pub fn alarm(&self) -> Option<String> {
        match self.mapping.word::<AtomicU32>(ALARM).load(SeqCst) {
            0 => return None,
            UNEQUAL_SCALES => {
                let report = "the ranks gave an FP8 all-gather different values of B's scale_inv. Only \
                              its bytes are gathered, so all must quantize with one scale: reduce the \
                              amax over the group. TE's fused linear operations (te.ops) do not with current \
                              scaling, unless te-overlap's Python layer is on: use `te-overlap run` or \
                              `te_overlap.enable()`";
                return Some(report.into());
            }
            _ => {}
        }
        let length = || self.mapping.word::<AtomicU32>(REPORT_LENGTH).load(SeqCst) as usize;
        if length() == 0 {
            // It is being written.
            std::thread::sleep(Duration::from_millis(100));
        }
        let offsets = (REPORT..FIRST_ROW).take(length());
        let text: Vec<_> = offsets
            .map(|offset| self.mapping.word::<AtomicU8>(offset).load(SeqCst))
            .collect();
        Some(String::from_utf8_lossy(&text).into())
    }
}
