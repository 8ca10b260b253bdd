//! Carries the bounds on an array's rounding errors through one more operation.

use super::values::{HEADERS, Values};
use crate::dtype::DType;
use crate::error::Result;
use crate::kernel::{Argument, HostTwin, Kernel, Launcher, Program};
use crate::memory::Address;
use crate::{host_memory, source};

pub(super) static PROGRAM: Program = Program {
    headers: HEADERS,
    ..Program::portable(source!("tolerance.cu"), &[c"te_overlap_tolerance"])
};

/// How far two right results of an operation may be apart. `tolerance.cu` has the same struct.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Rounding {
    /// So many times the bound from before the operation,
    pub growth: f32,
    /// plus this share of the result,
    pub relative: f32,
    /// plus so much,
    pub absolute: f32,
    /// plus so much of the stored value, which may have a scale.
    pub smallest: f32,
    /// A stored value that may reach this may overflow, and has no bound.
    pub largest: f32,
}

/// Replaces a bound for each of an operation's results by the next, which is infinite if the result
/// is not finite.
#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    /// The results.
    pub values: Values,
    /// An `f32` for each.
    pub bounds: Address,
    /// What the operation adds.
    pub rounding: Rounding,
}

impl Kernel for Tolerance {
    unsafe fn launch(&self, gpu: &dyn Launcher) -> Result<()> {
        let values = self.values.raw();
        let [count, bounds] = [&self.values.count, &self.bounds].map(Argument::of);
        let rounding = Argument::of(&self.rounding);
        let arguments = [Argument::of(&values), count, bounds, rounding];
        // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
        unsafe { PROGRAM.launch(gpu, self.values.grid()?, &arguments) }
    }

    unsafe fn host_twin(&self) -> HostTwin {
        let (values, rounding) = (self.values, self.rounding);
        let place = Values::new(self.bounds, values.count, DType::F32);
        // SAFETY: the caller keeps both ranges and the scale valid until the work has run.
        Box::new(move || unsafe {
            let ((mut bytes, mut bounds), scale) = (place.read(), values.factor());
            for (bound, stored) in bounds.iter_mut().zip(values.read().1) {
                let own = rounding.relative.mul_add(stored.abs(), rounding.smallest) / scale;
                let next = rounding.growth.mul_add(bound.abs(), own) + rounding.absolute;
                let is_finite = next.mul_add(scale, stored.abs()) < rounding.largest;
                *bound = if is_finite { next } else { f32::INFINITY };
            }
            DType::F32.encode(&bounds, &mut bytes);
            host_memory::write(place.start, &bytes);
        })
    }
}
