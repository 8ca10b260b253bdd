//! Joins the slots of a gathered transpose, or takes a piece's block scales out of interleaved ones.

use crate::error::Result;
use crate::kernel::{Argument, Grid, HostTwin, Kernel, Launcher, Program};
use crate::memory::Address;
use crate::{host_memory, source};

pub(super) static PROGRAM: Program =
    Program::portable(source!("copy_columns.cu"), &[c"te_overlap_copy_columns"]);

const THREADS: u32 = 256;
/// `kRows` of the kernel.
const THREAD_ROWS: usize = 8;
/// Enough to fill any GPU once.
const MAX_BLOCKS: u32 = 1024;

/// Copies some columns of a matrix of 32-bit words into a matrix of another width.
#[derive(Clone, Copy, Debug)]
pub struct CopyColumns {
    /// The first word written.
    pub to: Address,
    /// Words from one row to the next there.
    pub to_pitch: usize,
    /// The source's first word.
    pub from: Address,
    /// The source is cut into blocks of so many columns, each stored as a matrix of its own.
    pub block_columns: usize,
    /// The first column to copy.
    pub first: usize,
    /// How many rows.
    pub rows: usize,
    /// How many words of each.
    pub columns: usize,
}

impl Kernel for CopyColumns {
    unsafe fn launch(&self, gpu: &dyn Launcher) -> Result<()> {
        let threads = self.rows.div_ceil(THREAD_ROWS) * self.columns;
        let threads = u32::try_from(threads).unwrap_or(u32::MAX);
        let grid = Grid::new(threads.div_ceil(THREADS).clamp(1, MAX_BLOCKS), THREADS);
        let arguments = [
            &self.to,
            &self.to_pitch,
            &self.from,
            &self.block_columns,
            &self.rows,
            &self.first,
            &self.columns,
        ]
        .map(Argument::of);
        // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
        unsafe { PROGRAM.launch(gpu, grid, &arguments) }
    }

    unsafe fn host_twin(&self) -> HostTwin {
        const WORD: usize = size_of::<u32>();
        let copy = *self;
        Box::new(move || {
            let (width, columns) = (copy.block_columns, copy.first..copy.first + copy.columns);
            for block in columns.start / width..columns.end.div_ceil(width) {
                let (start, end) = (
                    columns.start.max(block * width),
                    columns.end.min((block + 1) * width),
                );
                for row in 0..copy.rows {
                    let to = copy.to + (row * copy.to_pitch + start - copy.first) * WORD;
                    let from =
                        copy.from + ((block * copy.rows + row) * width + start % width) * WORD;
                    // SAFETY: the caller keeps both matrices valid until the work has run.
                    unsafe { host_memory::copy(to, from, (end - start) * WORD) };
                }
            }
        })
    }
}
