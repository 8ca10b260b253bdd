//! A device whose streams stall at random.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use te_overlap::check::{Key, pause};
use te_overlap::{Device, Result, Stream};
use te_overlap_device::{
    Address, Event, Kernel, PitchedTransfer, Reach, SignalOp, Transfer, forward_all_but_work,
};

/// One in this many pieces of work is held up, and one in this many of those for long.
const RARITY: usize = 48;
const SHORT_MICROS: usize = 300;
const LONG_MICROS: usize = 5000;

pub struct Jitter {
    inner: Arc<dyn Device>,
    key: Key,
    draws: AtomicUsize,
}

impl Jitter {
    pub fn new(inner: Arc<dyn Device>, key: Key) -> Self {
        let draws = AtomicUsize::new(0);
        Self { inner, key, draws }
    }

    /// May queue a sleep, and returns the device that the work is for.
    fn stall(&self, stream: Stream) -> Result<&dyn Device> {
        let draw = self.key.and(self.draws.fetch_add(1, Relaxed));
        if draw.below(RARITY) == 0 {
            let is_long = draw.and(0).below(RARITY) == 0;
            let max = if is_long { LONG_MICROS } else { SHORT_MICROS };
            let micros = draw.and(1).below(max) as u64;
            pause(&*self.inner, stream, Duration::from_micros(micros))?;
        }
        Ok(&*self.inner)
    }
}

/// Methods that queue work on raw addresses, which may be held up.
macro_rules! delay {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)+) => {
        $(unsafe fn $name(&self, $($argument: $type,)* stream: Stream) -> Result<()> {
            // SAFETY: the caller's promises are the same.
            unsafe { self.stall(stream)?.$name($($argument,)* stream) }
        })+
    };
}

// SAFETY: all work goes to the inner device, only later.
unsafe impl Device for Jitter {
    forward_all_but_work!(inner);

    delay! {
        fn copy(to: Address, from: Address, bytes: usize);
        fn copy_all(transfers: &[Transfer]);
        fn copy_pitched(transfers: &[PitchedTransfer]);
        fn signal(ops: &[SignalOp]);
        fn launch(kernel: &dyn Kernel);
    }

    fn record(&self, event: &Event, stream: Stream, reach: Reach) -> Result<()> {
        self.stall(stream)?.record(event, stream, reach)
    }

    fn call_host(&self, stream: Stream, work: Box<dyn FnOnce() + Send>) -> Result<()> {
        self.stall(stream)?.call_host(stream, work)
    }
}
