//! Joins the amaxes of a GEMM's pieces.

use crate::error::Result;
use crate::host_memory::{read_f32, write_f32};
use crate::kernel::{Argument, Grid, HostTwin, Kernel, Launcher, Program};
use crate::memory::Address;
use crate::source;

pub(super) static PROGRAM: Program =
    Program::portable(source!("fold_max.cu"), &[c"te_overlap_fold_max"]);

const GRID: Grid = Grid::new(1, 1);

/// Raises one `f32` to the value of another, and zeroes that.
#[derive(Clone, Copy, Debug)]
pub struct FoldMax {
    /// The maximum so far.
    pub into: Address,
    /// The latest piece's.
    pub from: Address,
}

impl Kernel for FoldMax {
    unsafe fn launch(&self, gpu: &dyn Launcher) -> Result<()> {
        let arguments = [&self.into, &self.from].map(Argument::of);
        // SAFETY: these are the kernel's parameters, and the caller vouches for both values.
        unsafe { PROGRAM.launch(gpu, GRID, &arguments) }
    }

    unsafe fn host_twin(&self) -> HostTwin {
        let Self { into, from } = *self;
        // SAFETY: the caller keeps both values valid until the work has run.
        Box::new(move || unsafe {
            write_f32(into, read_f32(into).max(read_f32(from)));
            write_f32(from, 0.0);
        })
    }
}
