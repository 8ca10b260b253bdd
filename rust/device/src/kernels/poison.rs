//! Turns a result into NaN after a failure.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::error::Result;
use crate::kernel::{Argument, Grid, HostTwin, Kernel, Launcher, Program};
use crate::memory::Address;
use crate::{host_memory, source};

pub(super) static PROGRAM: Program =
    Program::portable(source!("poison.cu"), &[c"te_overlap_poison"]);

/// One block decides for all bytes. Speed matters only when it has nothing to do.
const GRID: Grid = Grid::new(1, 1024);

/// Sets every bit of a range if an alarm has been raised. That is NaN in every floating-point type.
#[derive(Clone, Copy, Debug)]
pub struct Poison {
    /// 32 bits, which are 0 while all is well.
    pub alarm: Address,
    /// The start of the range.
    pub at: Address,
    /// Its length.
    pub bytes: usize,
}

impl Kernel for Poison {
    unsafe fn launch(&self, gpu: &dyn Launcher) -> Result<()> {
        let arguments = [&self.alarm, &self.at, &self.bytes].map(Argument::of);
        // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
        unsafe { PROGRAM.launch(gpu, GRID, &arguments) }
    }

    unsafe fn host_twin(&self) -> HostTwin {
        const ONES: [u8; 1024] = [u8::MAX; 1024];
        let Self { alarm, at, bytes } = *self;
        // SAFETY: the caller keeps the word and the range valid until the work has run.
        Box::new(move || unsafe {
            if AtomicU32::from_ptr(alarm as _).load(SeqCst) == 0 {
                return;
            }
            for offset in (0..bytes).step_by(ONES.len()) {
                host_memory::write(at + offset, &ONES[..ONES.len().min(bytes - offset)]);
            }
        })
    }
}
