//! The *page*: pinned host memory through which a window's streams, watchdogs and peers see each
//! other.
//!
//! ```text
//! | Header | Row of rank 0 | its flags | Row of rank 1 | its flags | ...
//! ```
//!
//! Ranks on one host share one page. A CPU can then release a waiting stream, which no other stream
//! can do under `CUDA_DEVICE_MAX_CONNECTIONS=1`. Otherwise each rank has its own, and the flags
//! that peers raise are in device memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use te_overlap_device::{Address, FindingWords, Mapping, Memory, Word};
use te_overlap_plan::Phase;

use super::flags::{flag_offset, flags_bytes};

/// What the CPU stores in the alarm word. A report follows it.
const REPORTED: u32 = 1;
/// What a kernel stores in the alarm word if the ranks' FP8 scales differ.
pub const UNEQUAL_SCALES: u32 = 2;

#[repr(C)]
struct Header {
    /// Not 0 once the window has failed.
    alarm: AtomicU32,
    report: Text<2040>,
}

/// What one rank shows its watchdog and its peers.
#[repr(C, align(128))]
pub(crate) struct Row {
    /// What its stream is waiting for; see [`super::wait_word`].
    pub wait_word: AtomicU64,
    /// Not 0 once it has finished its work and destroyed its window.
    pub closed: AtomicU32,
    /// Ranks that share no page sound an alarm in each other's device memory. Each call copies this
    /// rank's to here, where the CPU can read it.
    pub far_alarm: AtomicU32,
    /// Set-up tries stream writes and waits on it.
    pub probe: AtomicU64,
    /// The first value that any rank has proposed, or 0. Only rank 0's is used.
    pub proposal: AtomicU64,
    /// The number that its latest skipped call would have had, or 0.
    pub latest_skipped: AtomicU64,
    pub total_skipped: AtomicU64,
    /// The first wrong element that one of its kernels has found.
    pub finding: FindingWords,
    /// Its part in an [exchange of words](crate::Window::exchange_words).
    pub shared: AtomicU32,
    /// A kernel sets it to have the watchdog log a warning.
    pub warning: AtomicU32,
    /// The signature of the call that `description` describes.
    pub described: AtomicU32,
    pub description: Text<192>,
    pub skip_reason: Text<252>,
}

// SAFETY: it consists of atomic integers.
unsafe impl Word for Header {}
// SAFETY: it consists of atomic integers.
unsafe impl Word for Row {}

/// As much of a text as fits. The length is written last.
#[repr(C)]
pub(crate) struct Text<const BYTES: usize> {
    length: AtomicU32,
    bytes: [AtomicU8; BYTES],
}

impl<const BYTES: usize> Text<BYTES> {
    pub fn write(&self, text: &str) {
        self.length.store(0, SeqCst);
        let mut length = 0;
        for (place, byte) in self.bytes.iter().zip(text.bytes()) {
            place.store(byte, SeqCst);
            length += 1;
        }
        self.length.store(length, SeqCst);
    }

    pub fn read(&self) -> String {
        let bytes = self.bytes.iter().take(self.length.load(SeqCst) as usize);
        String::from_utf8_lossy(&Vec::from_iter(bytes.map(|byte| byte.load(SeqCst)))).into()
    }
}

/// The page of a group of `ranks`.
#[derive(Clone)]
pub(crate) struct Page {
    mapping: Arc<Mapping>,
    /// Where it starts for the device, while it is pinned.
    pinned: Address,
    pub ranks: usize,
}

fn row_offset(rank: usize, ranks: usize) -> usize {
    size_of::<Header>() + rank * (size_of::<Row>() + flags_bytes(ranks))
}

impl Page {
    pub fn new(mapping: Arc<Mapping>, pinned: &Memory, ranks: usize) -> Self {
        Self {
            mapping,
            pinned: pinned.address(),
            ranks,
        }
    }

    pub fn bytes(ranks: usize) -> usize {
        row_offset(ranks, ranks).next_multiple_of(4096)
    }

    /// The address by which the device reaches a `word` of this page.
    pub fn address_of(&self, word: &impl Word) -> Address {
        self.pinned + (std::ptr::from_ref(word).addr() - self.mapping.address())
    }

    pub fn row(&self, rank: usize) -> &Row {
        self.mapping.word(row_offset(rank, self.ranks))
    }

    pub fn flag(&self, rank: usize, phase: Phase, distance: usize) -> &AtomicU32 {
        let flags = row_offset(rank, self.ranks) + size_of::<Row>();
        (self.mapping).word(flags + flag_offset(self.ranks, phase, distance))
    }

    fn header(&self) -> &Header {
        self.mapping.word(0)
    }

    /// The device's address of the word that is not 0 once the window has failed.
    pub fn alarm_word(&self) -> Address {
        self.address_of(&self.header().alarm)
    }

    /// Tells all ranks that no result on this window can be trusted any more. The first report stays.
    pub fn sound_alarm(&self, text: &str) {
        let Header { alarm, report } = self.header();
        if alarm.compare_exchange(0, REPORTED, SeqCst, SeqCst).is_ok() {
            report.write(text);
        }
    }

    /// The report, if any rank has sounded the alarm.
    pub fn alarm(&self) -> Option<String> {
        let Header { alarm, report } = self.header();
        match alarm.load(SeqCst) {
            0 => return None,
            UNEQUAL_SCALES => {
                let report = "the ranks gave an FP8 all-gather different values of its scale \
                              (scale_inv in TE). Only its bytes are gathered, so all must quantize \
                              with one scale: reduce the amax over the group";
                return Some(report.into());
            }
            // The report is being written.
            _ if report.read().is_empty() => std::thread::sleep(Duration::from_millis(100)),
            _ => {}
        }
        Some(report.read())
    }
}
