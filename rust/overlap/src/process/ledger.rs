//! All that the process's report is made from: each layer's counts, and each group's waits.
//!
//! Entries are never freed, so callers keep references to them and the report outlives every object.
//! Their number is bounded instead.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use te_overlap_device::{Stream, lock};
use te_overlap_plan::Operation;
use te_overlap_userbuffers::{Tag, Waits};

use super::CurrentDevice;
use super::calls::Tally;

const MAX_LAYERS: usize = 256;
const MAX_REASONS: usize = 8;
const MAX_GROUPS: usize = 64;
const MAX_NAME_CHARS: usize = 100;
const MAX_REASON_CHARS: usize = 400;

/// What multiplies in an overlapped call.
#[derive(Clone, Copy)]
pub(super) enum Multiplier {
    Library,
    Fused,
}

/// What moves an overlapped call's data.
#[derive(Clone, Copy)]
pub(super) enum Carrier {
    SharedBuffers,
    Nccl,
    CublasMp,
}

impl Multiplier {
    pub const ALL: [Self; 2] = [Self::Library, Self::Fused];
}

impl Carrier {
    pub const ALL: [Self; 3] = [Self::SharedBuffers, Self::Nccl, Self::CublasMp];
}

/// The calls that go by one name.
pub struct Layer {
    pub(super) name: String,
    /// What the watchdog sums its waits by.
    pub(super) tag: Tag,
    overlapped: [[[Tally; Carrier::ALL.len()]; Multiplier::ALL.len()]; Operation::ALL.len()],
    /// Collectives that have run with no GEMM of the library's beside them.
    pub(super) alone: Tally,
    pub(super) checked: Tally,
    pub(super) fall_backs: Mutex<Vec<&'static FallBack>>,
}

/// A layer's calls that have not overlapped, for one reason.
#[derive(Default)]
pub struct FallBack {
    pub(super) reason: String,
    pub(super) calls: Tally,
    pub(super) has_uncounted: AtomicBool,
}

#[derive(Default)]
pub(super) struct Ledger {
    /// The process that it belongs to.
    owner: u32,
    pub layers: Mutex<BTreeMap<String, &'static Layer>>,
    pub groups: Mutex<Vec<Arc<Mutex<Waits>>>>,
    /// Whether the process has done anything that overlap is meant for. Launchers and data loaders have not.
    pub expects_calls: AtomicBool,
    pub has_ended: AtomicBool,
}

/// A forked child starts a new one. Its parent's calls are not its own, and a thread that the fork
/// has left behind may hold any of the locks.
pub(super) fn ledger() -> &'static Ledger {
    static LEDGER: AtomicPtr<Ledger> = AtomicPtr::new(std::ptr::null_mut());
    let owner = std::process::id();
    loop {
        let known = LEDGER.load(SeqCst);
        // SAFETY: it is null, or a box that has been leaked below.
        if let Some(ledger) = unsafe { known.as_ref() }.filter(|ledger| ledger.owner == owner) {
            return ledger;
        }
        let new = Box::leak(Box::<Ledger>::default());
        new.owner = owner;
        let _ = LEDGER.compare_exchange(known, new, SeqCst, SeqCst);
    }
}

/// How many operations the process has run or queued.
pub fn calls() -> u64 {
    let layers = lock(&ledger().layers);
    let paths = layers.values().flat_map(|layer| &layer.overlapped);
    let alone = layers.values().map(|layer| &layer.alone);
    paths
        .flatten()
        .flatten()
        .chain(alone)
        .map(Tally::total)
        .sum()
}

/// Has the process say so at its end, should none of its calls overlap.
pub fn expect_calls() {
    ledger().expects_calls.store(true, Relaxed);
}

/// A caller's text as one line of at most `limit` characters.
fn one_line(text: &str, limit: usize) -> String {
    let printable = |character: char| {
        if character.is_control() {
            ' '
        } else {
            character
        }
    };
    text.chars().take(limit).map(printable).collect()
}

impl Ledger {
    /// Puts a group's waits into the report, unless they are there.
    pub fn add_group(&self, new: Arc<Mutex<Waits>>) {
        let mut groups = lock(&self.groups);
        if groups.iter().any(|known| Arc::ptr_eq(known, &new)) {
            return;
        }
        // A job that restarts makes ever new groups of the same ranks. Each inherits from those that have gone.
        groups.retain_mut(|old| {
            let Some(gone) = Arc::get_mut(old).map(|old| lock(old)) else {
                return true;
            };
            let mut new = lock(&new);
            let inherits = new.is_of_same_ranks(&gone);
            if inherits {
                new.add(&gone);
            }
            !inherits
        });
        if groups.len() == MAX_GROUPS {
            groups.remove(0);
        }
        groups.push(new);
    }
}

impl Layer {
    /// The layer of this name. Once there are many, all further names share one.
    pub fn named(name: &str) -> &'static Self {
        expect_calls();
        let (mut layers, mut name) = (lock(&ledger().layers), one_line(name, MAX_NAME_CHARS));
        if layers.len() >= MAX_LAYERS && !layers.contains_key(&name) {
            name = "(further layers)".into();
        }
        let tag = Tag::try_from(layers.len()).expect("there are few layers");
        layers.entry(name).or_insert_with_key(|name| {
            Box::leak(Box::new(Self {
                name: name.clone(),
                tag,
                overlapped: Default::default(),
                alone: Tally::default(),
                checked: Tally::default(),
                fall_backs: Mutex::default(),
            }))
        })
    }

    /// The layer of the calls that have no name but their weight's shape, `k` x `n`.
    pub fn of_weight(k: usize, n: usize) -> &'static Self {
        Self::named(&format!("weight {k} x {n}"))
    }

    /// Its calls that do not overlap for `reason`. Once there are many, all further reasons share one.
    pub fn fall_back(&self, reason: &str) -> &'static FallBack {
        let (mut all, mut reason) = (lock(&self.fall_backs), one_line(reason, MAX_REASON_CHARS));
        if all.len() >= MAX_REASONS && all.iter().all(|known| known.reason != reason) {
            reason = "(further reasons)".into();
        }
        if let Some(known) = all.iter().find(|known| known.reason == reason) {
            return known;
        }
        let new = Box::leak(Box::new(FallBack {
            reason,
            ..FallBack::default()
        }));
        all.push(new);
        new
    }

    pub(super) fn path(&self, operation: Operation, gemm: Multiplier, carrier: Carrier) -> &Tally {
        &self.overlapped[operation as usize][gemm as usize][carrier as usize]
    }
}

impl FallBack {
    /// Counts a call whose work goes to `stream`, of the thread's CUDA device. One that is being
    /// captured counts in each replay, if the library has opened that device.
    pub fn count(&self, stream: Stream) {
        let graph = || {
            // The default stream, which stands for the CPU too, cannot be captured.
            let current = (stream.raw() != 0).then(CurrentDevice::if_open)??;
            let capture = current.device.capture_of(stream).ok()?;
            current.graph(capture, stream).ok()?
        };
        self.calls.add(graph());
    }

    /// Notes that it has calls which nothing counts, such as those of compiled code.
    pub fn note_uncounted(&self) {
        self.has_uncounted.store(true, Relaxed);
    }
}
