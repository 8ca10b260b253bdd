//! The *page*: pinned host memory through which a window's streams, watchdogs and peers see each
//! other. The numbers are bytes.
//!
//! ```text
//! | alarm 4 | report | row of rank 0 | row of rank 1 | ...
//!
//! row:  | wait word 8 | closed 4 | far alarm 4 | probe 8 | proposal 8 | skipped call 8 | skipped calls 8 |
//!       | warning 4 | described signature 4 | its description | why a call was skipped | Open, Head, Close flags |
//! ```
//!
//! Ranks on one host share one page. A CPU can then release a waiting stream, which no other stream
//! can do under `CUDA_DEVICE_MAX_CONNECTIONS=1`. Otherwise each rank has its own, and the flags
//! that peers raise are in device memory.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use te_overlap_device::Mapping;
use te_overlap_plan::Phase;

use super::flags::{flag_offset, flags_bytes};

// Offsets in the page.
pub(super) const ALARM: usize = 0;
const REPORT: Range<usize> = 4..FIRST_ROW;
const FIRST_ROW: usize = 2048;
// Offsets in a row.
const CLOSED: usize = 8;
const FAR_ALARM: usize = 12;
const PROBE: usize = 16;
const PROPOSAL: usize = 24;
const SKIPPED: usize = 32;
const TOTAL_SKIPPED: usize = 40;
const WARNING: usize = 48;
const DESCRIBED: usize = 52;
const DESCRIPTION: Range<usize> = 56..256;
const SKIP_REASON: Range<usize> = 256..FLAGS;
const FLAGS: usize = 512;

/// What the CPU stores in the alarm word. A report follows it.
const REPORTED: u32 = 1;
/// What a kernel stores in the alarm word if the ranks' FP8 scales differ.
pub const UNEQUAL_SCALES: u32 = 2;

/// The calls that a rank has skipped. Both are 0 if it has skipped none.
pub(crate) struct Skipped {
    /// What the latest would have had.
    pub number: u64,
    pub total: u64,
}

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

    /// Of the word that a kernel of the rank sets to have the watchdog log a warning.
    pub fn warning_offset(&self, rank: usize) -> usize {
        self.wait_word_offset(rank) + WARNING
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

    pub fn warning(&self, rank: usize) -> &AtomicU32 {
        self.mapping.word(self.warning_offset(rank))
    }

    /// Shows the peers that `rank` has skipped a call, and why.
    pub fn show_skipped(&self, rank: usize, skipped: Skipped, reason: &str) {
        self.write_text(self.in_row(rank, SKIP_REASON), reason);
        self.count(rank, SKIPPED).store(skipped.number, SeqCst);
        self.count(rank, TOTAL_SKIPPED).store(skipped.total, SeqCst);
    }

    pub fn skipped(&self, rank: usize) -> Skipped {
        let [total, number] =
            [TOTAL_SKIPPED, SKIPPED].map(|field| self.count(rank, field).load(SeqCst));
        Skipped { number, total }
    }

    pub fn skip_reason(&self, rank: usize) -> String {
        self.read_text(self.in_row(rank, SKIP_REASON))
    }

    fn count(&self, rank: usize, field: usize) -> &AtomicU64 {
        self.mapping.word(self.wait_word_offset(rank) + field)
    }

    /// Shows the peers what the call with `signature`, in which `rank` is waiting, looks like.
    pub fn show_description(&self, rank: usize, signature: u32, description: &str) {
        self.described(rank).store(0, SeqCst);
        self.write_text(self.in_row(rank, DESCRIPTION), description);
        self.described(rank).store(signature, SeqCst);
    }

    /// What `rank` has shown, if that is of `signature`.
    pub fn description(&self, rank: usize, signature: u32) -> Option<String> {
        let is_shown = self.described(rank).load(SeqCst) == signature;
        is_shown.then(|| self.read_text(self.in_row(rank, DESCRIPTION)))
    }

    fn described(&self, rank: usize) -> &AtomicU32 {
        self.mapping.word(self.wait_word_offset(rank) + DESCRIBED)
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
        self.write_text(REPORT, report);
    }

    /// The report, if any rank has sounded the alarm.
    pub fn alarm(&self) -> Option<String> {
        match self.mapping.word::<AtomicU32>(ALARM).load(SeqCst) {
            0 => return None,
            UNEQUAL_SCALES => {
                let report = "the ranks gave an FP8 all-gather different values of its scale \
                              (scale_inv in TE). Only its bytes are gathered, so all must quantize \
                              with one scale: reduce the amax over the group";
                return Some(report.into());
            }
            _ => {}
        }
        if self.read_text(REPORT).is_empty() {
            // It is being written.
            std::thread::sleep(Duration::from_millis(100));
        }
        Some(self.read_text(REPORT))
    }

    fn in_row(&self, rank: usize, field: Range<usize>) -> Range<usize> {
        let row = self.wait_word_offset(rank);
        row + field.start..row + field.end
    }

    /// A text field is its length, which is written last, and as much of the text as fits.
    fn write_text(&self, field: Range<usize>, text: &str) {
        let (length_word, mut length) = (self.mapping.word::<AtomicU32>(field.start), 0);
        length_word.store(0, SeqCst);
        for (offset, byte) in field.skip(size_of::<u32>()).zip(text.bytes()) {
            self.mapping.word::<AtomicU8>(offset).store(byte, SeqCst);
            length += 1;
        }
        length_word.store(length, SeqCst);
    }

    fn read_text(&self, field: Range<usize>) -> String {
        let length = self.mapping.word::<AtomicU32>(field.start).load(SeqCst);
        let offsets = field.skip(size_of::<u32>()).take(length as usize);
        let bytes = offsets.map(|offset| self.mapping.word::<AtomicU8>(offset).load(SeqCst));
        String::from_utf8_lossy(&Vec::from_iter(bytes)).into()
    }
}
