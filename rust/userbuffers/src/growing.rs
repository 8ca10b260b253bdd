//! Memory that grows with a window's calls: a buffer that peers map, and private scratch space.
//!
//! Growing frees nothing, so it waits for no stream. And a call of a given size keeps its addresses
//! for good, so a graph on one rank and an eager call on another always meet in the same memory.
//!
//! Where ranks share memory by descriptors or fabric handles, each buffer lies in a reserved address
//! range, and growing maps more memory at its end. Legacy IPC cannot do that, and NCCL may fail on a
//! buffer of several mappings. There growing adds a buffer of at least twice the size, and each call
//! takes the smallest that fits.

use std::sync::Arc;

use te_overlap_device::{Address, AddressRange, Device, Error, Handle, Memory, Result, Sharing};

use crate::setup::bootstrap::Bootstrap;
use crate::setup::growth::exchange;
use crate::window::Window;

/// CUDA maps memory in multiples of this.
const GRANULE: usize = 2 << 20;

/// One area that grows.
#[derive(Default)]
struct Area {
    /// Each buffer's size, in rising order, with its address on each rank. Private memory has one
    /// address, and an area that grows in place has one buffer.
    buffers: Vec<(usize, Arc<[Address]>)>,
    memory: Vec<Memory>,
    /// One for each of a buffer's addresses, if it grows in place.
    ranges: Vec<Arc<dyn AddressRange>>,
}

impl Area {
    fn bytes(&self) -> usize {
        self.buffers.last().map_or(0, |(size, _)| *size)
    }

    /// Where the smallest buffer that holds `bytes` lies.
    fn find(&self, bytes: usize) -> Option<&Arc<[Address]>> {
        Some(&self.buffers.iter().find(|(size, _)| *size >= bytes)?.1)
    }

    /// The size to grow to for a call of `bytes`, or `None` if that fits. Some slack keeps calls of
    /// rising length from growing it every time.
    fn next_size(&self, bytes: usize) -> Result<Option<usize>> {
        let (now, too_large) = (self.bytes(), Error::OutOfMemory(bytes));
        let slack = if self.ranges.is_empty() { now } else { now / 8 };
        let size = bytes.max(now + slack).checked_next_multiple_of(GRANULE);
        (bytes > now).then(|| size.ok_or(too_large)).transpose()
    }

    /// This rank's new memory for a total of `size`. `own` is its place among the ranges.
    fn allocate(
        &self,
        device: &dyn Device,
        own: usize,
        size: usize,
        sharing: Option<Sharing>,
    ) -> Result<(Memory, Option<Handle>)> {
        let (memory, handle) = match (self.ranges.get(own), sharing) {
            // SAFETY: the area has mapped nothing past its size.
            (Some(range), _) => unsafe { range.allocate(self.bytes()..size)? },
            (None, Some(sharing)) => device.allocate_shared(size, sharing)?,
            (None, None) => return Ok((device.allocate(size)?, None)),
        };
        Ok((memory, Some(handle)))
    }

    fn add(&mut self, size: usize, addresses: Vec<Address>, memory: Vec<Memory>) {
        self.memory.extend(memory);
        match self.buffers.last_mut().filter(|_| !self.ranges.is_empty()) {
            Some(grown_in_place) => grown_in_place.0 = size,
            None => self.buffers.push((size, addresses.into())),
        }
    }
}

/// A shared buffer and `N` private areas, which start empty and grow as zeros. Its owner must let all
/// its work finish before dropping it.
pub struct GrowingMemory<const N: usize> {
    shared: Area,
    private: [Area; N],
}

impl<const N: usize> GrowingMemory<N> {
    /// For the ranks of `window`. It involves no other rank.
    pub fn new(window: &Window) -> Result<Self> {
        let (group, sharing) = (window.group(), window.path().sharing);
        let in_place = sharing.filter(|&sharing| sharing != Sharing::Ipc);
        let (mut shared, mut private) = (Area::default(), [(); N].map(|()| Area::default()));
        if let Some(sharing) = in_place {
            let reserve = |_| group.device().reserve(sharing);
            for area in &mut private {
                area.ranges = vec![reserve(0)?];
            }
            shared.ranges = (0..group.ranks()).map(reserve).collect::<Result<_>>()?;
        }
        Ok(Self { shared, private })
    }

    /// Whether the shared buffer has room for `bytes`. All ranks get one answer.
    pub fn has_shared(&self, bytes: usize) -> bool {
        self.shared.bytes() >= bytes
    }

    /// Where a call of these sizes has each rank's buffer and its private areas, if all have grown
    /// that far. An area of which it needs nothing gets the address 0.
    pub fn find(
        &self,
        shared_bytes: usize,
        private_bytes: [usize; N],
    ) -> Option<(Arc<[Address]>, [Address; N])> {
        let mut private = [0; N];
        for index in (0..N).filter(|&index| private_bytes[index] > 0) {
            private[index] = self.private[index].find(private_bytes[index])?[0];
        }
        Some((self.shared.find(shared_bytes)?.clone(), private))
    }

    /// Makes room for a call. If the shared buffer lacks it, all ranks do this together, and if one
    /// fails, all do.
    pub fn grow(
        &mut self,
        window: &Window,
        bootstrap: &mut dyn Bootstrap,
        shared_bytes: usize,
        private_bytes: [usize; N],
    ) -> Result<()> {
        let (group, sharing) = (&**window.group(), window.path().sharing);
        let (device, rank) = (&**group.device(), group.rank());
        let next_size = self.shared.next_size(shared_bytes)?;
        let mut private = self.private.iter_mut().zip(private_bytes);
        let grown = private.try_for_each(|(area, bytes)| {
            if let Some(size) = area.next_size(bytes)? {
                let (memory, _) = with_retry(bootstrap, || area.allocate(device, 0, size, None))?;
                area.add(size, vec![memory.address()], vec![memory]);
            }
            Ok(())
        });
        let Some(size) = next_size else {
            return grown;
        };
        let area = &self.shared;
        let allocate = || area.allocate(device, rank, size, sharing);
        let allocated = grown.and_then(|()| with_retry(bootstrap, allocate));

        let mut addresses = window.buffers().to_vec();
        let import = |peer: usize, handle| {
            let memory = match (area.ranges.get(peer), sharing) {
                // SAFETY: the area has mapped nothing past its size.
                (Some(range), _) => unsafe { range.import(area.bytes()..size, handle)? },
                (None, sharing) => device.import(size, sharing.unwrap_or(Sharing::Ipc), handle)?,
            };
            addresses[peer] = memory.address();
            Ok(memory)
        };
        let (own, peers) = match window.has_real_peers() {
            true => exchange(group, &window.link.peers, bootstrap, allocated, import)?,
            false => (allocated?.0, Vec::new()),
        };
        addresses[rank] = own.address();
        (self.shared).add(size, addresses, peers.into_iter().chain([own]).collect());
        Ok(())
    }
}

/// The caller's allocator may hold most of the GPU's memory, and use little of it.
fn with_retry<T>(bootstrap: &mut dyn Bootstrap, allocate: impl Fn() -> Result<T>) -> Result<T> {
    match allocate() {
        Err(Error::OutOfMemory(_)) => {
            bootstrap.release_cached_memory();
            allocate()
        }
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use te_overlap_device::open_host;

    use super::*;

    #[test]
    fn calls_of_rising_length_take_little_more_than_the_longest() {
        const LONGEST: usize = 128 << 20;
        let device = open_host(1);
        let in_place = Area {
            ranges: vec![device.reserve(Sharing::Descriptor).unwrap()],
            ..Area::default()
        };
        for (mut area, limit) in [(in_place, LONGEST * 8 / 7), (Area::default(), 2 * LONGEST)] {
            let mut first_address = None;
            for bytes in (1..=32).map(|step| step * LONGEST / 32) {
                if let Some(size) = area.next_size(bytes).unwrap() {
                    let (memory, _) = area.allocate(&*device, 0, size, None).unwrap();
                    area.add(size, vec![memory.address()], vec![memory]);
                }
                let of_shortest = area.find(1).unwrap()[0];
                assert_eq!(*first_address.get_or_insert(of_shortest), of_shortest);
            }
            let held: usize = area.buffers.iter().map(|(size, _)| size).sum();
            assert!((LONGEST..=limit).contains(&held), "{held}");
        }
    }
}
