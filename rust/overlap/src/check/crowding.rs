//! Whether rows can arrive while the fused GEMM holds every SM. Where a copy between GPUs takes an SM
//! they cannot, and each call would wait until its tiles give up.

use te_overlap_device::ensure;

use super::burst::{SKEW, TimesIdentity};
use super::pause;
use crate::{Array, BufferShape, DType, Operands, PointToPoint, RawTensor, Result, Stream, Tensor};

/// The contracted width. The GEMM is there only to wait.
const K: usize = 128;
/// With the buffer's rows, so many columns for each SM give every cluster two tiles.
const COLS_PER_SM: usize = 64;
const CALLS: u32 = 2;

/// The operands of the calls. Making them involves no other rank.
pub(super) struct Crowding {
    weight: Array,
    product: Array,
}

impl Crowding {
    pub fn new(ring: &PointToPoint) -> Result<Self> {
        let device = ring.group().device();
        let cols = device.info().sms * COLS_PER_SM;
        Ok(Self {
            weight: Array::zeros(device, cols, K, DType::Bf16)?,
            product: Array::zeros(device, ring.shape().rows, cols, DType::Bf16)?,
        })
    }

    /// An error if every call has given up. Rank 0 is late, so its peers' tiles are waiting by the time
    /// that its rows can be fetched.
    pub fn run(&self, ring: &PointToPoint, stream: Stream) -> Result<()> {
        let (group, device) = (ring.group(), &**ring.group().device());
        ring.set_shape(BufferShape::new(ring.shape().rows, K, DType::Bf16))?;
        let operands = Operands::new(self.weight.tensor(), ring.buffer(), self.product.tensor());
        for _ in 0..CALLS {
            if group.rank() == 0 {
                pause(device, stream, SKEW)?;
            }
            ring.all_gather_gemm(&TimesIdentity(device), &operands, None, stream)?;
        }
        device.finish_stream(stream)?;
        ring.check()?;
        let progress = ring.engine.words.progress(&ring.engine.window);
        let word = RawTensor::new(progress.give_ups_running(), 1, 1, DType::F32);
        // SAFETY: the word is the object's, and is read before that is dropped.
        let word = unsafe { Tensor::from_raw(word) };
        ensure!(
            word.read(device)?[0].to_bits() < CALLS,
            "no rows arrived while the fused GEMM held every SM"
        );
        Ok(())
    }
}
