//! Finds the first element that is not what it should be, and shows it to the CPU.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use super::values::{HEADERS, RawValues, Values};
use crate::dtype::DType;
use crate::error::Result;
use crate::kernel::{Argument, Grid, HostTwin, Kernel, Launcher, Program};
use crate::memory::Address;
use crate::{Word, source};

pub(super) static PROGRAM: Program = Program {
    headers: HEADERS,
    ..Program::portable(
        source!("compare.cu"),
        &[c"te_overlap_compare", c"te_overlap_show_finding"],
    )
};

/// Compares two arrays. On a difference it holds its stream until the CPU has sounded an alarm, so
/// that no later work takes the wrong values for a result.
#[derive(Clone, Copy, Debug)]
pub struct Compare {
    /// What there is.
    pub actual: Values,
    /// As many values of the same type and scale.
    pub expected: Address,
    /// An `f32` for each, by which the two may differ; an infinite one allows anything. With 0 they
    /// must have the same bits, or both be NaN.
    pub bounds: Address,
    /// 64 bits of device memory, which are 0 before and after.
    pub scratch: Address,
    /// [`FindingWords`] in host memory. They keep the first finding.
    pub finding: Address,
    /// What a finding says of this comparison. It is not 0.
    pub tag: u64,
    /// The number of the call, which a finding has too.
    pub call: u64,
    /// 32 bits, which are 0 until the CPU has acted.
    pub alarm: Address,
    /// Whether the stream is held even after that, as the process is about to end.
    pub holds_for_ever: bool,
}

/// A wrong element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Finding {
    /// See [`Compare::tag`].
    pub tag: u64,
    /// See [`Compare::call`].
    pub call: u64,
    /// Which element.
    pub index: u64,
    /// Its value, divided by any scale.
    pub actual: f32,
    /// What it should be.
    pub expected: f32,
    /// How far from that it may be.
    pub bound: f32,
}

/// The fields of a [`Finding`], in order. The tag is written last.
#[repr(C)]
pub struct FindingWords([AtomicU64; 6]);

// SAFETY: it consists of atomic integers.
unsafe impl Word for FindingWords {}

impl FindingWords {
    /// `None` while nothing has been found.
    #[allow(clippy::cast_possible_truncation, reason = "they have 32 bits")]
    pub fn read(&self) -> Option<Finding> {
        let word = |index: usize| self.0[index].load(SeqCst);
        let value = |index| f32::from_bits(word(index) as u32);
        let tag = word(0);
        (tag != 0).then(|| Finding {
            tag,
            call: word(1),
            index: word(2),
            actual: value(3),
            expected: value(4),
            bound: value(5),
        })
    }

    fn write(&self, it: Finding) {
        let [actual, expected, bound] =
            [it.actual, it.expected, it.bound].map(|value| value.to_bits().into());
        let words = [it.tag, it.call, it.index, actual, expected, bound];
        for (place, word) in self.0.iter().zip(words).rev() {
            place.store(word, SeqCst);
        }
    }
}

/// The same as `CompareArguments` in `compare.cu`.
#[repr(C)]
struct CompareArguments {
    actual: RawValues,
    expected: RawValues,
    count: usize,
    bounds: Address,
    remaining: Address,
    finding: Address,
    tag: u64,
    call: u64,
    alarm: Address,
    holds_for_ever: u64,
}

impl Kernel for Compare {
    unsafe fn launch(&self, gpu: &dyn Launcher) -> Result<()> {
        let arguments = CompareArguments {
            actual: self.actual.raw(),
            expected: self.actual.at(self.expected).raw(),
            count: self.actual.count,
            bounds: self.bounds,
            remaining: self.scratch,
            finding: self.finding,
            tag: self.tag,
            call: self.call,
            alarm: self.alarm,
            holds_for_ever: self.holds_for_ever.into(),
        };
        let (variant, arguments) = (PROGRAM.variant(&[]), [Argument::of(&arguments)]);
        // SAFETY: the struct is each kernel's one parameter, and the caller vouches for the addresses.
        unsafe {
            gpu.launch(variant, 0, self.actual.grid()?, &arguments)?;
            gpu.launch(variant, 1, Grid::new(1, 1), &arguments)
        }
    }

    unsafe fn host_twin(&self) -> HostTwin {
        let it = *self;
        // SAFETY: the caller keeps all ranges and words valid until the work has run.
        Box::new(move || unsafe {
            let Some(finding) = it.first_wrong() else {
                return;
            };
            let words = &*(it.finding as *const FindingWords);
            if words.read().is_none() {
                words.write(finding);
            }
            while it.holds_for_ever || AtomicU32::from_ptr(it.alarm as _).load(SeqCst) == 0 {
                std::thread::sleep(Duration::from_millis(1));
            }
        })
    }
}

impl Compare {
    /// # Safety
    /// The arrays and the scale must be valid host memory.
    unsafe fn first_wrong(&self) -> Option<Finding> {
        let (values, size) = (self.actual, self.actual.dtype.size());
        let bounds = (self.bounds != 0).then(|| Values::new(self.bounds, values.count, DType::F32));
        // SAFETY: the caller's promise is passed on.
        let ((actual_bytes, actual), (expected_bytes, expected), bounds, scale) = unsafe {
            let bounds = bounds.map(|bounds| bounds.read().1);
            let expected = values.at(self.expected).read();
            (values.read(), expected, bounds, values.factor())
        };
        let is_right = |index: usize| match &bounds {
            None => {
                let bytes = index * size..(index + 1) * size;
                actual_bytes[bytes.clone()] == expected_bytes[bytes]
                    || actual[index].is_nan() && expected[index].is_nan()
            }
            Some(bounds) => {
                bounds[index] == f32::INFINITY
                    || (actual[index] - expected[index]).abs() / scale <= bounds[index]
            }
        };
        let index = (0..values.count).find(|&index| !is_right(index))?;
        Some(Finding {
            tag: self.tag,
            call: self.call,
            index: index as u64,
            actual: actual[index] / scale,
            expected: expected[index] / scale,
            bound: bounds.map_or(0.0, |bounds| bounds[index]),
        })
    }
}
