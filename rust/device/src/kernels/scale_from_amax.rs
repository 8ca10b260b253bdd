//! The FP8 scale that takes the largest of some amaxes to the type's largest value.

use crate::error::Result;
use crate::host_memory::{read_f32, write_f32};
use crate::kernel::{Argument, Grid, HostTwin, Kernel, Launcher, Program};
use crate::memory::Address;
use crate::source;

pub(super) static PROGRAM: Program = Program::portable(
    source!("scale_from_amax.cu"),
    &[c"te_overlap_scale_from_amax"],
);

const GRID: Grid = Grid::new(1, 1);

/// Gives the bits of Transformer Engine's current scaling. An amax of 0 or infinity gives the scale 1.
#[derive(Clone, Copy, Debug)]
pub struct ScaleFromAmax {
    /// `count` values of `f32`.
    pub amaxes: Address,
    /// See `amaxes`.
    pub count: u32,
    /// A smaller amax counts as this.
    pub epsilon: f32,
    /// The largest finite value of the FP8 type.
    pub largest: f32,
    /// Rounds the scale down to a power of two.
    pub is_power_of_two: bool,
    /// Gets the scale, as an `f32`.
    pub scale: Address,
}

impl ScaleFromAmax {
    /// The bits of the scale that are kept.
    fn mask(&self) -> u32 {
        u32::MAX << (u32::from(self.is_power_of_two) * (f32::MANTISSA_DIGITS - 1))
    }
}

impl Kernel for ScaleFromAmax {
    unsafe fn launch(&self, gpu: &dyn Launcher) -> Result<()> {
        let mask = self.mask();
        let [amaxes, scale] = [&self.amaxes, &self.scale].map(Argument::of);
        let [count, mask] = [&self.count, &mask].map(Argument::of);
        let [epsilon, largest] = [&self.epsilon, &self.largest].map(Argument::of);
        // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
        unsafe { PROGRAM.launch(gpu, GRID, &[amaxes, count, epsilon, largest, mask, scale]) }
    }

    unsafe fn host_twin(&self) -> HostTwin {
        let it = *self;
        // SAFETY: the caller keeps the amaxes and the scale valid until the work has run.
        Box::new(move || unsafe {
            let amax_at = |index| read_f32(it.amaxes + size_of::<f32>() * index as usize);
            let amax = (0..it.count).map(amax_at).fold(it.epsilon, f32::max);
            let scale = match amax == 0.0 || amax.is_infinite() {
                true => 1.0,
                false => f32::from_bits((it.largest / amax).min(f32::MAX).to_bits() & it.mask()),
            };
            write_f32(it.scale, scale);
        })
    }
}
