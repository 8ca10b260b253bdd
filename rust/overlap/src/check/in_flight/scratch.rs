//! The memory in which a group's checks work.

use std::sync::{Arc, Mutex, MutexGuard};

use te_overlap_device::{Address, Device, Error, Memory, Result, Turns, lock};

use crate::engine::{GROWTH_STEP, check_may_grow};

/// What cuBLAS likes best.
const ALIGNMENT: usize = 256;

/// A [`Scratch`] for each of a group's calls that are under way at once.
pub(crate) struct ScratchPool {
    device: Arc<dyn Device>,
    all: Mutex<Vec<Arc<Scratch>>>,
}

/// Blocks of memory, which one check after another uses. None is freed, as a graph may name it.
pub(super) struct Scratch {
    device: Arc<dyn Device>,
    blocks: Mutex<Vec<(Memory, usize)>>,
    pub turns: Turns,
}

/// Shares out a [`Scratch`] for one call. The same requests always get the same addresses.
pub(super) struct Layout<'a> {
    device: &'a dyn Device,
    blocks: MutexGuard<'a, Vec<(Memory, usize)>>,
    /// The bytes that have been taken of each block.
    taken: Vec<usize>,
    is_captured: bool,
}

impl ScratchPool {
    pub fn new(device: Arc<dyn Device>) -> Self {
        let all = Mutex::default();
        Self { device, all }
    }

    /// The first that no call holds.
    pub(super) fn borrow(&self) -> Result<Arc<Scratch>> {
        let mut all = lock(&self.all);
        if let Some(free) = all.iter().find(|it| Arc::strong_count(it) == 1) {
            return Ok(free.clone());
        }
        let new = Arc::new(Scratch {
            device: self.device.clone(),
            blocks: Mutex::default(),
            turns: Turns::new(self.device.clone())?,
        });
        all.push(new.clone());
        Ok(new)
    }
}

impl<'a> Layout<'a> {
    pub fn new(scratch: &'a Scratch, is_captured: bool) -> Self {
        let blocks = lock(&scratch.blocks);
        Self {
            device: &*scratch.device,
            taken: vec![0; blocks.len()],
            blocks,
            is_captured,
        }
    }

    /// Room for `bytes`, in the first block that has it or else in a new block. 0 for no bytes.
    pub fn take(&mut self, bytes: usize) -> Result<Address> {
        if bytes == 0 {
            return Ok(0);
        }
        let fits = |(&(_, size), &taken): (&(Memory, usize), &usize)| size - taken >= bytes;
        let index = match self.blocks.iter().zip(&self.taken).position(fits) {
            Some(index) => index,
            None => self.add_block(bytes)?,
        };
        let start = self.blocks[index].0.address() + self.taken[index];
        self.taken[index] += bytes.next_multiple_of(ALIGNMENT);
        Ok(start)
    }

    fn add_block(&mut self, bytes: usize) -> Result<usize> {
        check_may_grow(bytes, self.is_captured)?;
        // So that a job of many lengths adds few blocks.
        let size = bytes.max(GROWTH_STEP).next_power_of_two();
        let memory = self.device.allocate_unzeroed(size).map_err(|error| {
            Error::System(format!("TE_OVERLAP_CHECK needs more memory: {error}"))
        })?;
        self.blocks.push((memory, size));
        self.taken.push(0);
        Ok(self.taken.len() - 1)
    }
}
