//! Raises an alarm if any peer's scale differs from this rank's.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::error::Result;
use crate::host::futex;
use crate::host_memory::read_f32;
use crate::kernel::{Argument, Grid, HostTwin, Kernel, Launcher, Program};
use crate::memory::Address;
use crate::source;

pub(super) static PROGRAM: Program = Program::portable(
    source!("compare_scales.cu"),
    &[c"te_overlap_compare_scales"],
);

/// One thread finds room beside a GEMM, or as soon as any of its blocks ends.
const GRID: Grid = Grid::new(1, 1);

/// Compares the bits of an `f32` with those in a table.
#[derive(Clone, Copy, Debug)]
pub struct CompareScales {
    /// This rank's.
    pub own: Address,
    /// What each rank has sent.
    pub table: Address,
    /// How many entries of the table to compare.
    pub count: u32,
    /// The entry to leave out.
    pub rank: u32,
    /// 32 bits, which are 0 while all is well.
    pub alarm: Address,
    /// What the alarm becomes if the scales differ and it is 0.
    pub code: u32,
    /// If they differ, the kernel runs until the alarm is 0 again, so that no later work does.
    pub holds_stream: bool,
}

impl Kernel for CompareScales {
    unsafe fn launch(&self, gpu: &dyn Launcher) -> Result<()> {
        let holds_stream = u32::from(self.holds_stream);
        let [own, table, alarm] = [&self.own, &self.table, &self.alarm].map(Argument::of);
        let [count, rank, code, holds] =
            [&self.count, &self.rank, &self.code, &holds_stream].map(Argument::of);
        let arguments = [own, table, count, rank, alarm, code, holds];
        // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
        unsafe { PROGRAM.launch(gpu, GRID, &arguments) }
    }

    unsafe fn host_twin(&self) -> HostTwin {
        let it = *self;
        // SAFETY: the caller keeps the scales and the alarm valid until the work has run.
        Box::new(move || unsafe {
            let bits = |address| read_f32(address).to_bits();
            let of_peer = |peer: u32| bits(it.table + size_of::<f32>() * peer as usize);
            if (0..it.count).any(|peer| peer != it.rank && of_peer(peer) != bits(it.own)) {
                let alarm = AtomicU32::from_ptr(it.alarm as _);
                let _ = alarm.compare_exchange(0, it.code, SeqCst, SeqCst);
                futex::await_value(alarm, |value| !it.holds_stream || value == 0);
            }
        })
    }
}
