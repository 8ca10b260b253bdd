//! Sleeping on a word that another process changes.

use std::ptr::null;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

fn futex(word: &AtomicU32, operation: libc::c_int, value: u32) {
    let timeout = null::<libc::timespec>();
    // SAFETY: the word is valid and aligned, and no timeout is given.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, timeout) };
}

/// Stores a value and wakes whoever waits for it. A flag has one waiter, who never waits for 0.
pub fn store(word: &AtomicU32, value: u32) {
    word.store(value, SeqCst);
    if value != 0 {
        futex(word, libc::FUTEX_WAKE, 1);
    }
}

/// Has no deadline, as on CUDA: the watchdog supplies it.
pub(crate) fn await_value(word: &AtomicU32, passes: impl Fn(u32) -> bool) {
    loop {
        match word.load(SeqCst) {
            seen if passes(seen) => return,
            seen => futex(word, libc::FUTEX_WAIT, seen),
        }
    }
}
