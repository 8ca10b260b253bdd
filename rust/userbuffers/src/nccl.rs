//! NCCL's sends and receives, from the NCCL that the process already has.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use te_overlap_device::{
    Address, Device, DeviceKind, Error, Library, Result, Stream, functions, lock,
};

use crate::variables::timeout_from_env;

/// NCCL may take this long to connect a healthy group, however short `UB_TIMEOUT` is.
pub(crate) const MIN_PATIENCE: Duration = Duration::from_secs(60);

type Raw = *mut c_void;
const UINT8: c_int = 1;
/// `ncclInProgress`, which a communicator with `blocking = 0` gives while a call goes on.
const IN_PROGRESS: c_int = 7;
const END_PATIENCE: Duration = Duration::from_secs(3);

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

functions! {
    struct Functions {
        fn ncclGetVersion(*mut c_int) -> c_int;
        fn ncclGetErrorString(c_int) -> *const c_char;
        fn ncclGetUniqueId(*mut UniqueId) -> c_int;
        fn ncclCommInitRank(*mut Raw, c_int, UniqueId, c_int) -> c_int;
        fn ncclCommAbort(Raw) -> c_int;
        fn ncclCommDestroy(Raw) -> c_int;
        fn ncclCommGetAsyncError(Raw, *mut c_int) -> c_int;
        fn ncclCommCount(Raw, *mut c_int) -> c_int;
        fn ncclCommUserRank(Raw, *mut c_int) -> c_int;
        fn ncclAllGather(Address, Address, usize, c_int, Raw, usize) -> c_int;
        fn ncclGroupStart() -> c_int;
        fn ncclGroupEnd() -> c_int;
        fn ncclSend(Address, usize, c_int, c_int, Raw, usize) -> c_int;
        fn ncclRecv(Address, usize, c_int, c_int, Raw, usize) -> c_int;
    }
}

/// The NCCL library.
pub struct Nccl(Functions);

impl Nccl {
    /// Finds it in the process, or else loads it.
    pub fn load() -> Result<Self> {
        let library = Library::find(
            "NCCL",
            "ncclSend",
            &["libnccl.so.2"],
            "nvidia-nccl-cu13 or -cu12",
        )?;
        Ok(Self(Functions::bind(&library)?))
    }

    /// Its version, such as 22809 for 2.28.9.
    pub fn version(&self) -> Result<i32> {
        let mut version = 0;
        // SAFETY: the output is an integer.
        let status = unsafe { (self.0.ncclGetVersion)(&mut version) };
        self.check("ncclGetVersion", status).map(|()| version)
    }

    pub(crate) fn unique_id(&self) -> Result<Vec<u8>> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: the output has the size of `ncclUniqueId`.
        let status = unsafe { (self.0.ncclGetUniqueId)(&mut id) };
        self.check("ncclGetUniqueId", status).map(|()| id.0.into())
    }

    fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any status.
        let text = unsafe { CStr::from_ptr((self.0.ncclGetErrorString)(status)) };
        let text = text.to_string_lossy();
        Err(Error::System(format!("{function} failed: {text}")))
    }
}

/// Two sends to one peer and two receives from another, which all proceed together.
#[derive(Clone)]
pub(crate) struct Exchange {
    pub to: usize,
    pub from: usize,
    /// Each as the addresses to send, and those to receive into.
    pub ranges: [(Range<Address>, Range<Address>); 2],
}

/// An `ncclComm_t`, ours or the caller's.
pub struct Communicator {
    nccl: Nccl,
    /// 0 once aborted.
    raw: Mutex<usize>,
    owned: bool,
}

fn int(rank: usize) -> c_int {
    c_int::try_from(rank).unwrap_or(c_int::MAX)
}

impl Communicator {
    /// Uses the caller's communicator.
    ///
    /// # Safety
    /// `raw` must be a communicator of `nccl` that outlives the result.
    pub unsafe fn borrow(nccl: Nccl, raw: usize) -> Self {
        Self {
            nccl,
            raw: Mutex::new(raw),
            owned: false,
        }
    }

    /// Makes one on the current device, together with all other ranks.
    pub(crate) fn create(nccl: Nccl, id: &[u8], rank: usize, ranks: usize) -> Result<Self> {
        let absent = |_| Error::System("rank 0 sent no NCCL id".into());
        let id = UniqueId(id.try_into().map_err(absent)?);
        let mut raw = null_mut();
        // SAFETY: the output is a handle, and the rest is passed by value.
        let status = unsafe { (nccl.0.ncclCommInitRank)(&mut raw, int(ranks), id, int(rank)) };
        if status != IN_PROGRESS {
            nccl.check("ncclCommInitRank", status)?;
        }
        let created = Self {
            nccl,
            raw: Mutex::new(raw as usize),
            owned: true,
        };
        // SAFETY: it is alive. `NCCL_COMM_BLOCKING=0` reaches our own communicators too.
        unsafe { created.settle(raw as usize, "ncclCommInitRank", status)? };
        Ok(created)
    }

    fn alive(&self) -> Result<MutexGuard<'_, usize>> {
        let raw = lock(&self.raw);
        let aborted = || Error::System("the NCCL communicator has been aborted".into());
        (*raw != 0).then_some(raw).ok_or_else(aborted)
    }

    /// Checks the `status` of a call, after waiting for its end if it is still in progress. Until then
    /// its work has not been queued.
    ///
    /// # Safety
    /// `raw` must be this communicator, and alive.
    unsafe fn settle(&self, raw: usize, function: &str, mut status: c_int) -> Result<()> {
        const TICK: Duration = Duration::from_micros(50);
        let start = Instant::now();
        while status == IN_PROGRESS {
            // SAFETY: the caller vouches for the communicator, and the output is an integer.
            let asked = unsafe { (self.nccl.0.ncclCommGetAsyncError)(raw as Raw, &mut status) };
            self.nccl.check("ncclCommGetAsyncError", asked)?;
            let waited = start.elapsed();
            if waited > MIN_PATIENCE && timeout_from_env().is_some_and(|timeout| waited > timeout) {
                break;
            }
            if status == IN_PROGRESS {
                std::thread::sleep(TICK);
            }
        }
        self.nccl.check(function, status)
    }

    /// This rank, and the number of ranks.
    pub fn place(&self) -> Result<(usize, usize)> {
        let (raw, api) = (self.alive()?, &self.nccl.0);
        // SAFETY: the lock keeps the communicator alive.
        unsafe { self.settle(*raw, "the communicator's latest call", IN_PROGRESS)? };
        let ask = |name, function: unsafe extern "C" fn(_, _) -> _| {
            let mut answer: c_int = 0;
            // SAFETY: the lock keeps the communicator alive, and the output is an integer.
            let status = unsafe { function(*raw as Raw, &raw mut answer) };
            self.nccl.check(name, status)?;
            Ok::<_, Error>(answer.unsigned_abs() as usize)
        };
        Ok((
            ask("ncclCommUserRank", api.ncclCommUserRank)?,
            ask("ncclCommCount", api.ncclCommCount)?,
        ))
    }

    /// Queues an all-gather of `bytes` from each rank. On the host device it waits for the
    /// stream, and has finished when it returns.
    ///
    /// # Safety
    /// Both ranges are subject to the rules of [`Device`]. `mine` may be this rank's part of `all`.
    pub unsafe fn all_gather(
        &self,
        device: &dyn Device,
        mine: Address,
        all: Address,
        bytes: usize,
        stream: Stream,
    ) -> Result<()> {
        let stream = match device.info().kind {
            DeviceKind::Host => device.finish_stream(stream).map(|()| 0)?,
            _ => stream.raw_on(device.info().id)?,
        };
        let (raw, gather) = (self.alive()?, self.nccl.0.ncclAllGather);
        // SAFETY: the lock keeps the communicator alive, and the caller vouches for the ranges.
        unsafe {
            let status = gather(mine, all, bytes, UINT8, *raw as Raw, stream);
            self.settle(*raw, "ncclAllGather", status)
        }
    }

    /// Queues the `messages`. On the host device the library is called in stream order, and must have
    /// finished when it returns.
    ///
    /// # Safety
    /// All ranges are subject to the rules of [`Device`].
    pub(crate) unsafe fn exchange(
        self: &Arc<Self>,
        device: &dyn Device,
        messages: Exchange,
        stream: Stream,
        on_error: impl Fn(Error) + Clone + Send + Sync + 'static,
    ) -> Result<()> {
        if device.info().kind == DeviceKind::Cuda {
            // SAFETY: the caller vouches for the ranges.
            return unsafe { self.call_nccl(&messages, stream.raw_on(device.info().id)?) };
        }
        let this = self.clone();
        // SAFETY: as above.
        let work = move || unsafe { this.call_nccl(&messages, 0) }.unwrap_or_else(&on_error);
        // SAFETY: as above.
        unsafe { device.launch(&te_overlap_device::HostOnly(work), stream) }
    }

    unsafe fn call_nccl(&self, messages: &Exchange, stream: usize) -> Result<()> {
        let raw = self.alive()?;
        let api = &self.nccl.0;
        // SAFETY: the lock keeps the communicator alive, and the caller vouches for the ranges.
        unsafe {
            self.nccl.check("ncclGroupStart", (api.ncclGroupStart)())?;
            let queue = |function: unsafe extern "C" fn(_, _, _, _, _, _) -> _,
                         peer,
                         at: &Range<Address>| {
                match at.len() {
                    0 => 0,
                    bytes => function(at.start, bytes, UINT8, int(peer), *raw as Raw, stream),
                }
            };
            let queued = messages.ranges.each_ref().map(|(send, receive)| {
                let sent = queue(api.ncclSend, messages.to, send);
                (sent, queue(api.ncclRecv, messages.from, receive))
            });
            let ended = (api.ncclGroupEnd)();
            for (sent, received) in queued {
                self.settle(*raw, "ncclSend", sent)?;
                self.settle(*raw, "ncclRecv", received)?;
            }
            self.settle(*raw, "ncclGroupEnd", ended)
        }
    }

    /// Ends its pending work and frees it, without a word to the peers. False if it is the caller's
    /// or is being called.
    pub(crate) fn abort(&self) -> bool {
        self.end(self.nccl.0.ncclCommAbort)
    }

    /// NCCL does not return while a graph that captured the communicator lives, so a thread makes
    /// the call, and may be left behind.
    fn end(&self, function: unsafe extern "C" fn(Raw) -> c_int) -> bool {
        let Some(mut raw) = self.raw.try_lock().ok().filter(|_| self.owned) else {
            return false;
        };
        if let raw @ 1.. = std::mem::take(&mut *raw) {
            let (done, finished) = channel();
            // SAFETY: it is ours, and this is its last use.
            let end = move || done.send(unsafe { function(raw as Raw) });
            let _ = std::thread::Builder::new().spawn(end);
            let _ = finished.recv_timeout(END_PATIENCE);
        }
        true
    }
}

impl Drop for Communicator {
    /// Aborting could lose a last send that NCCL still holds.
    fn drop(&mut self) {
        self.end(self.nccl.0.ncclCommDestroy);
    }
}
