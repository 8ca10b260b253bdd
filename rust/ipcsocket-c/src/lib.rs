//! [`Mailbox`] for C, from which `cpp/ipcsocket` makes the functions of TE's `ipcsocket.h`.
//!
//! TE's handle has room for a descriptor but not for a pointer, so a mailbox goes by the number of
//! its socket. Its result codes carry no text, so the cause of a failure goes to standard error.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use te_overlap_ipcsocket::{Error, Mailbox};

/// TE's ranks meet at a barrier before each transfer, so only a lost peer takes this long.
const PATIENCE: Duration = Duration::from_secs(110);

static OPEN: Mutex<BTreeMap<RawFd, Arc<Mutex<Mailbox>>>> = Mutex::new(BTreeMap::new());

/// The values of TE's `ipcSocketResult_t` that these functions return.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The call did its work.
    Success = 0,
    /// A system call failed.
    SystemError = 2,
    /// The abort flag was raised, or te-overlap has a bug.
    InternalError = 3,
    /// A rank or a descriptor makes no sense.
    InvalidArgument = 4,
    /// The peer is gone, late or not to be trusted.
    RemoteError = 6,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn report(call: impl FnOnce() -> Result<(), Error>) -> Status {
    let error = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => return Status::Success,
        Ok(Err(error)) => error,
        Err(_) => return Status::InternalError,
    };
    // Unlike eprintln, this does not panic when standard error is closed.
    let _ = writeln!(std::io::stderr(), "te-overlap: {error}");
    match error {
        Error::Invalid(_) => Status::InvalidArgument,
        Error::Aborted => Status::InternalError,
        Error::Gone { .. } | Error::Late { .. } | Error::Empty | Error::Untrusted { .. } => {
            Status::RemoteError
        }
        _ => Status::SystemError,
    }
}

fn checked(rank: c_int) -> Result<usize, Error> {
    usize::try_from(rank).map_err(|_| Error::Invalid(format!("{rank} is not a rank")))
}

fn not_open(socket: RawFd) -> Error {
    Error::Invalid(format!("{socket} is not an open descriptor socket"))
}

fn raised(flag: Option<&AtomicU32>) -> impl Fn() -> bool {
    move || flag.is_some_and(|flag| flag.load(Ordering::Relaxed) != 0)
}

/// Opens the mailbox of `rank` in `group`, and sets `socket` to its number.
#[unsafe(no_mangle)]
pub extern "C" fn te_overlap_mailbox_open(rank: c_int, group: u64, socket: &mut RawFd) -> Status {
    report(|| {
        let mailbox = Mailbox::bind(checked(rank)?, group)?;
        *socket = mailbox.socket().as_raw_fd();
        lock(&OPEN).insert(*socket, Arc::new(Mutex::new(mailbox)));
        Ok(())
    })
}

/// Closes a mailbox, and the descriptors in it that were not taken.
#[unsafe(no_mangle)]
pub extern "C" fn te_overlap_mailbox_close(socket: RawFd) -> Status {
    let close = || lock(&OPEN).remove(&socket).map(drop);
    report(|| close().ok_or_else(|| not_open(socket)))
}

/// Leaves `descriptor` in the mailbox of `peer`.
///
/// # Safety
/// `descriptor` must be negative, or stay open until this returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn te_overlap_mailbox_send(
    descriptor: RawFd,
    peer: c_int,
    group: u64,
    abort: Option<&AtomicU32>,
) -> Status {
    report(|| {
        if descriptor < 0 {
            return Err(Error::Invalid(format!("{descriptor} is not a descriptor")));
        }
        // SAFETY: it is not negative, so the caller keeps it open.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        let deadline = Instant::now() + PATIENCE;
        Mailbox::send(descriptor, checked(peer)?, group, deadline, raised(abort))
    })
}

/// Waits for a descriptor, which the caller then owns.
#[unsafe(no_mangle)]
pub extern "C" fn te_overlap_mailbox_receive(
    socket: RawFd,
    abort: Option<&AtomicU32>,
    descriptor: &mut RawFd,
) -> Status {
    report(|| {
        let mailbox = lock(&OPEN).get(&socket).cloned();
        let mailbox = mailbox.ok_or_else(|| not_open(socket))?;
        let received = lock(&mailbox).receive(Instant::now() + PATIENCE, raised(abort))?;
        *descriptor = received.into_raw_fd();
        Ok(())
    })
}
