//! TE's all-gather callback as a [`Bootstrap`]. Its barrier is not needed.

use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};

use te_overlap::{Bootstrap, Device, Result};
use te_overlap_device::{DeviceId, Mapping, Memory, ensure};
use te_overlap_userbuffers::{Identity, MAX_BOOTSTRAP_RANKS};

use crate::ffi::{AllGatherCallback, Construction, callback_result};

/// The latest constructor's room. Pinning and unpinning one would be a fifth of the next one's time.
static SPARE_ROOM: Mutex<Option<Room>> = Mutex::new(None);
/// A larger room is not kept.
const MAX_SPARE_BYTES: usize = 4 << 20;

/// Host memory for the callback's arguments.
struct Room {
    /// Dropped before the mapping.
    pinned: Option<(DeviceId, Memory)>,
    mapping: Arc<Mapping>,
}

impl Room {
    fn new(device: Option<&dyn Device>, bytes: usize) -> Result<Self> {
        let spare = SPARE_ROOM
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        let id = device.map(|device| device.info().id);
        let fits = |room: &Self| {
            room.pinned.as_ref().map(|(id, _)| *id) == id && room.mapping.bytes() >= bytes
        };
        if let Some(room) = spare.filter(fits) {
            return Ok(room);
        }
        let mapping = Arc::new(Mapping::private(bytes)?);
        // A rank that cannot pin may still be able to tell the others what is wrong.
        let memory = device.and_then(|device| device.pin(mapping.clone()).ok());
        Ok(Self {
            pinned: id.zip(memory),
            mapping,
        })
    }
}

pub(crate) struct Callbacks<'a> {
    callback: Pin<&'a mut AllGatherCallback>,
    world: bool,
    rank: usize,
    ranks: usize,
    identity: Identity,
    /// Pins the memory given to the callback: JAX hands it straight to NCCL.
    pub device: Option<Arc<dyn Device>>,
    room: Option<Room>,
}

impl<'a> Callbacks<'a> {
    /// Both frameworks make "intra" the tensor-parallel group, and JAX has no other. "world" is for
    /// a group that reaches beyond the caller's node.
    pub fn new(arguments: &Construction, callback: Pin<&'a mut AllGatherCallback>) -> Result<Self> {
        let Construction {
            myrank,
            numranks,
            mylocal,
            numlocal,
            tp_size,
            ..
        } = *arguments;
        let divides = |ranks: i32| tp_size > 0 && ranks % tp_size == 0;
        let world = !divides(numlocal) && divides(numranks);
        let (names, rank, ranks) = match world {
            true => (("myrank", "numranks"), myrank, numranks),
            false => (("mylocal", "numlocal"), mylocal, numlocal),
        };
        ensure!(
            (0..ranks).contains(&rank),
            "{} is {rank}, and {} is {ranks}",
            names.0,
            names.1
        );
        let (rank, ranks) = (rank.unsigned_abs() as usize, ranks.unsigned_abs() as usize);
        ensure!(
            ranks <= MAX_BOOTSTRAP_RANKS,
            "{} is {ranks}, and the limit is {MAX_BOOTSTRAP_RANKS}",
            names.1
        );
        Ok(Self {
            callback,
            world,
            rank,
            ranks,
            identity: Identity::in_job(
                myrank.unsigned_abs() as usize,
                numranks.unsigned_abs() as usize,
            ),
            device: None,
            room: None,
        })
    }
}

impl Drop for Callbacks<'_> {
    fn drop(&mut self) {
        let is_small = |room: &Room| room.mapping.bytes() <= MAX_SPARE_BYTES;
        *SPARE_ROOM.lock().unwrap_or_else(PoisonError::into_inner) =
            self.room.take().filter(is_small);
    }
}

impl Bootstrap for Callbacks<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn identity(&self) -> Identity {
        match &self.device {
            Some(device) => self.identity.clone().on(&**device),
            None => self.identity.clone(),
        }
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        let bytes = mine.len() + all.len();
        let Room { mapping, .. } = match &self.room {
            Some(room) if room.mapping.bytes() >= bytes => room,
            _ => self.room.insert(Room::new(self.device.as_deref(), bytes)?),
        };
        // SAFETY: the mapping is this long, and nothing else refers to it.
        let room = unsafe { std::slice::from_raw_parts_mut(mapping.address() as *mut u8, bytes) };
        let (sent, received) = room.split_at_mut(mine.len());
        sent.copy_from_slice(mine);
        received.fill(0);
        let error = self
            .callback
            .as_mut()
            .all_gather(sent, received, self.world);
        all.copy_from_slice(received);
        callback_result(error)
    }
}
