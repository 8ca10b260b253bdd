//! Refuses work that this machine cannot hold, before any rank starts.
//!
//! A rank would not be able to say so: a failed allocation on the heap aborts, and Linux may grant
//! the memory and kill some process later.

use anyhow::{Context, Result, ensure};
use nix::sys::sysinfo::sysinfo;

const GIB: f64 = (1_u64 << 30) as f64;

/// `needed` is a lower bound in bytes, over all ranks, and `options` are those that raise it.
pub fn check(needed: f64, options: &str) -> Result<()> {
    let machine = sysinfo().context("cannot read the size of memory")?;
    let installed = (machine.ram_total() + machine.swap_total()) as f64 / GIB;
    let needed = needed / GIB;
    ensure!(
        needed <= installed,
        "out of memory: this needs at least {needed:.1} GiB of host memory, and the machine has \
         {installed:.1} GiB; lower {options}"
    );
    Ok(())
}
