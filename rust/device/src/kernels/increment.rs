//! Adds one to a counter.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::error::Result;
use crate::kernel::{Argument, Grid, HostTwin, Kernel, Launcher, Program};
use crate::memory::Address;
use crate::source;

pub(super) static PROGRAM: Program =
    Program::portable(source!("increment.cu"), &[c"te_overlap_increment"]);

/// Adds one to the 32 bits at this address. It is not atomic on a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Increment(pub Address);

impl Kernel for Increment {
    unsafe fn launch(&self, gpu: &dyn Launcher) -> Result<()> {
        // SAFETY: it is the kernel's parameter, and the caller vouches for the word.
        unsafe { PROGRAM.launch(gpu, Grid::new(1, 1), &[Argument::of(&self.0)]) }
    }

    unsafe fn host_twin(&self) -> HostTwin {
        let Self(counter) = *self;
        // SAFETY: the caller keeps the word valid until the work has run.
        Box::new(move || _ = unsafe { AtomicU32::from_ptr(counter as _) }.fetch_add(1, SeqCst))
    }
}
