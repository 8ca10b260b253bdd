//! The worker's modelled link (`bench/cpp/link.h`), and the route of each copy of a call over it.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard, PoisonError};

use te_overlap_device::{Address, Error, Result, Stream};
use te_overlap_plan::{Action, Plan, Region};

/// A shorter copy, such as that of a scale, takes only the time to start it.
const MIN_PACED_BYTES: usize = 256;

/// `Route` in `bench/cpp/link.h`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Route {
    hops: usize,
    late: bool,
    batched: bool,
}

/// `ForMirror` in `bench/cpp/link.cpp`. Its functions take a CUDA stream and return a `cudaError_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Link {
    pub gbps: f64,
    /// Whether a copy's time depends on its hops, or on its being late.
    has_routes: bool,
    /// Pinned host memory at which the link ends.
    pub sink: Address,
    pub sink_bytes: usize,
    /// The size of the copy to the sink that stands for `bytes` over the link.
    host_bytes: extern "C" fn(bytes: usize, route: Route) -> usize,
    /// Queues such a copy. It reads no more than `source_bytes` at `source`.
    copy: unsafe extern "C" fn(Address, source_bytes: usize, bytes: usize, stream: usize) -> c_int,
    /// Queues the memory traffic that `bytes` over the link would cause, if the model has any.
    traffic: extern "C" fn(bytes: usize, stream: usize) -> c_int,
    /// Holds the stream up for as long as the peers are late.
    skew: extern "C" fn(stream: usize) -> c_int,
}

/// Follows the call that is being queued.
pub struct Pacer {
    pub link: Option<Link>,
    /// For each of the call's remaining copies, how many places away its peer is.
    hops: VecDeque<usize>,
    /// Whether the call has yet to wait for its late peers.
    opening: bool,
    /// Whether the peers' last copies come from GEMMs, which are late too.
    ends_late: bool,
}

/// The process's one pacer, which all its devices share.
pub fn pacer() -> MutexGuard<'static, Pacer> {
    static PACER: Mutex<Pacer> = Mutex::new(Pacer::IDLE);
    PACER.lock().unwrap_or_else(PoisonError::into_inner)
}

fn checked(status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        code => Err(Error::System(format!(
            "modelling the link: CUDA error {code}"
        ))),
    }
}

impl Pacer {
    const IDLE: Self = Self {
        link: None,
        hops: VecDeque::new(),
        opening: false,
        ends_late: false,
    };

    pub fn link(&self) -> &Link {
        let link = self.link.as_ref();
        link.expect("the hooks are installed together with a link")
    }

    /// Starts a call.
    pub fn follow(&mut self, plan: &Plan) {
        self.hops.clear();
        self.opening = true;
        self.ends_late = plan.problem.operation.sends_products();
        // The plain link treats all copies alike, and must add nothing to a call's CPU time.
        if !self.link().has_routes {
            return;
        }
        let mut note = |from: &Region, to: &Region| {
            let apart = from.rank.abs_diff(to.rank);
            if apart > 0 && !from.rows.is_empty() {
                self.hops.push_back(apart.min(plan.problem.ranks - apart));
            }
        };
        for step in &plan.steps {
            if let Action::Copy { copies } = &step.action {
                copies.iter().for_each(|copy| note(&copy.from, &copy.to));
            }
        }
    }

    /// Late peers answer a call's first signal late.
    pub fn before_signal(&mut self, stream: Stream) -> Result<()> {
        match std::mem::take(&mut self.opening) {
            true => checked((self.link().skew)(stream.raw())),
            false => Ok(()),
        }
    }

    /// Comes before copies to or from peers that are queued together.
    pub fn before_copies(&self, bytes: usize, stream: Stream) -> Result<()> {
        match bytes >= MIN_PACED_BYTES {
            true => checked((self.link().traffic)(bytes, stream.raw())),
            false => Ok(()),
        }
    }

    /// The size of the copy to the sink that stands for the call's next copy, of `bytes`.
    pub fn next_copy(&mut self, bytes: usize, batched: bool) -> usize {
        let hops = self.hops.pop_front();
        let route = Route {
            hops: hops.unwrap_or(1),
            late: self.ends_late && hops.is_some() && self.hops.is_empty(),
            batched,
        };
        match bytes >= MIN_PACED_BYTES {
            true => (self.link().host_bytes)(bytes, route),
            false => bytes,
        }
    }

    /// Copies `host_bytes` to the sink.
    ///
    /// # Safety
    /// The `source_bytes` at `source` must be readable on the device until the copy has run.
    pub unsafe fn copy(
        &self,
        source: Address,
        source_bytes: usize,
        host_bytes: usize,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the source, and the rest of the memory is the link's.
        checked(unsafe { (self.link().copy)(source, source_bytes, host_bytes, stream.raw()) })
    }
}

#[cfg(test)]
mod tests {
    use te_overlap_plan::{Hardware, Operation, Problem};

    use super::*;

    /// The routes of the three copies of a call at P = 4, as the digits of hops, late and batched.
    fn routes(operation: Operation) -> [usize; 3] {
        extern "C" fn digits(_: usize, route: Route) -> usize {
            100 * route.hops + 10 * usize::from(route.late) + usize::from(route.batched)
        }
        extern "C" fn copy(_: Address, _: usize, _: usize, _: usize) -> c_int {
            1
        }
        extern "C" fn traffic(_: usize, _: usize) -> c_int {
            1
        }
        extern "C" fn skew(_: usize) -> c_int {
            1
        }
        let link = Some(Link {
            gbps: 370.0,
            has_routes: true,
            sink: 0,
            sink_bytes: 0,
            host_bytes: digits,
            copy,
            traffic,
            skew,
        });
        let mut pacer = Pacer {
            link,
            ..Pacer::IDLE
        };
        let problem = Problem::bf16(operation, 1, 4, 4, 64, 64);
        pacer.follow(&Plan::best(&problem, &Hardware::H100));
        let mut asks_for_skew = || pacer.before_signal(Stream::NULL).is_err();
        assert!(asks_for_skew() && !asks_for_skew());
        let routes = [false, true, false].map(|batched| pacer.next_copy(1000, batched));
        assert_eq!(pacer.next_copy(4, false), 4);
        routes
    }

    #[test]
    fn a_copy_has_its_distance_and_a_sums_last_is_late() {
        assert_eq!(routes(Operation::GatherGemm), [100, 201, 100]);
        assert_eq!(routes(Operation::GemmScatter), [100, 201, 110]);
    }
}
