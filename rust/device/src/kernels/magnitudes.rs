//! Copies floating-point values without their signs.

use super::values::{HEADERS, Values};
use crate::error::Result;
use crate::kernel::{Argument, HostTwin, Kernel, Launcher, Program};
use crate::memory::Address;
use crate::{host_memory, source};

pub(super) static PROGRAM: Program = Program {
    headers: HEADERS,
    ..Program::portable(source!("magnitudes.cu"), &[c"te_overlap_magnitudes"])
};

/// Clears each element's sign bit.
#[derive(Clone, Copy, Debug)]
pub struct Magnitudes {
    /// The elements.
    pub from: Values,
    /// Where their magnitudes go, which may be where they are.
    pub to: Address,
}

impl Kernel for Magnitudes {
    unsafe fn launch(&self, gpu: &dyn Launcher) -> Result<()> {
        let from = self.from.raw();
        let [count, to] = [&self.from.count, &self.to].map(Argument::of);
        // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
        unsafe { PROGRAM.launch(gpu, self.from.grid()?, &[Argument::of(&from), count, to]) }
    }

    unsafe fn host_twin(&self) -> HostTwin {
        let Self { from, to } = *self;
        // SAFETY: the caller keeps both ranges valid until the work has run.
        Box::new(move || unsafe {
            let ((mut bytes, _), size) = (from.read(), from.dtype.size());
            let most_significant = bytes.iter_mut().skip(size - 1).step_by(size);
            most_significant.for_each(|byte| *byte &= 0x7f);
            host_memory::write(to, &bytes);
        })
    }
}
