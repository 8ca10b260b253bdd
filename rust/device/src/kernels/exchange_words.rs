//! An all-gather of one word from each rank, with both its signals, through memory that all map.
//!
//! A stream takes a microsecond or more for each flag and each copy, one after another. A kernel
//! deals with all peers at once.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use crate::error::Result;
use crate::host::futex;
use crate::kernel::{Argument, Grid, HostTwin, Kernel, Launcher, Program};
use crate::memory::Address;
use crate::source;

pub(super) static PROGRAM: Program = Program::portable(
    source!("exchange_words.cu"),
    &[c"te_overlap_exchange_words"],
);

/// One peer's words. Each pair has those of the opening signal, and of the closing one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PeerWords {
    /// Flags that are raised at a peer.
    pub raised: [Address; 2],
    /// Flags that are awaited, and then lowered.
    pub awaited: [Address; 2],
    /// The `shared` word of a peer.
    pub from: Address,
    /// Gets its value.
    pub to: Address,
}

/// Shares a word, opens, reads the peers' words and closes. It waits until each flag is raised.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ExchangeWords {
    /// This rank's 32 bits.
    pub own: Address,
    /// Gets them, for the peers to read.
    pub shared: Address,
    /// 64 bits that hold each of `waits` during that signal, and 0 afterwards.
    pub wait_word: Address,
    /// See `wait_word`.
    pub waits: [u64; 2],
    /// The value of a raised flag.
    pub signature: u32,
    /// At least one, and then only those with the address 0.
    pub peers: [PeerWords; Self::MAX_PEERS],
}

impl ExchangeWords {
    /// The most that it takes.
    pub const MAX_PEERS: usize = 15;

    fn peers(&self) -> impl Iterator<Item = &PeerWords> {
        self.peers.iter().take_while(|peer| peer.to != 0)
    }
}

impl Kernel for ExchangeWords {
    unsafe fn launch(&self, gpu: &dyn Launcher) -> Result<()> {
        let grid = Grid::new(1, self.peers().map(|_| 1).sum());
        // SAFETY: it is the kernel's parameter, and the caller vouches for the addresses.
        unsafe { PROGRAM.launch(gpu, grid, &[Argument::of(self)]) }
    }

    unsafe fn host_twin(&self) -> HostTwin {
        let it = *self;
        // SAFETY: the caller keeps the words valid until the work has run, and all access them atomically.
        Box::new(move || unsafe {
            let word = |address: Address| AtomicU32::from_ptr(address as _);
            let copy = |to, from| word(to).store(word(from).load(SeqCst), SeqCst);
            let wait_word = AtomicU64::from_ptr(it.wait_word as _);
            let meet = |phase: usize| {
                wait_word.store(it.waits[phase], SeqCst);
                (it.peers()).for_each(|peer| futex::store(word(peer.raised[phase]), it.signature));
                for peer in it.peers() {
                    futex::await_value(word(peer.awaited[phase]), |flag| flag == it.signature);
                }
                wait_word.store(0, SeqCst);
                (it.peers()).for_each(|peer| word(peer.awaited[phase]).store(0, SeqCst));
            };
            copy(it.shared, it.own);
            meet(0);
            it.peers().for_each(|peer| copy(peer.to, peer.from));
            meet(1);
        })
    }
}
