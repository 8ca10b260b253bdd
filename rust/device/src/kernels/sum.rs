//! The sum of equally long parts. The kernel and its host twin give the same bits.

use std::ffi::CStr;

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::kernel::{Argument, Grid, HostTwin, Kernel, Launcher, Program};
use crate::memory::Address;
use crate::{ensure, host_memory, source};

pub(super) static PROGRAM: Program = Program {
    headers: &[source!("elements.cuh")],
    ..Program::portable(source!("sum.cu"), ENTRIES)
};
/// One for each type of input, in the order of [`DType`] from fp32 on.
const ENTRIES: &[&CStr] = &[
    c"te_overlap_sum_fp32",
    c"te_overlap_sum_fp16",
    c"te_overlap_sum_bf16",
    c"te_overlap_sum_e4m3",
    c"te_overlap_sum_e5m2",
];

const THREADS: u32 = 256;
/// What a thread loads from each part, where all addresses are multiples of it.
const VECTOR_BYTES: usize = 16;
/// Elements that the host twin sums at once.
const HOST_BATCH: usize = 1024;

/// A sum over ranks, taken in fp32 and in rank order, and rounded once.
#[derive(Clone, Copy, Debug)]
pub struct Sum {
    /// How many parts.
    pub ranks: usize,
    /// Which of them is at `own`.
    pub rank: usize,
    /// This rank's part.
    pub own: Address,
    /// Any other rank's part is at `others + rank * stride`.
    pub others: Address,
    /// In bytes.
    pub stride: usize,
    /// Elements in each part.
    pub count: usize,
    /// The parts' type, which is not `Byte`.
    pub input_type: DType,
    /// For FP8 parts, an `f32` for each rank by which its part is multiplied; otherwise 0.
    pub scales: Address,
    /// Multiply by the scales' reciprocals instead.
    pub invert_scales: bool,
    /// The result, which may be `own` if the types are equal.
    pub output: Address,
    /// fp32, fp16 or bf16.
    pub output_type: DType,
}

/// The same as `SumArguments` in `sum.cu`.
#[repr(C)]
struct SumArguments {
    own: Address,
    others: Address,
    scales: Address,
    output: Address,
    stride: usize,
    vectors: usize,
    count: usize,
    parts: u32,
    own_index: u32,
    invert_scales: u32,
    output_type: u32,
}

fn narrow(value: usize) -> Result<u32> {
    u32::try_from(value).map_err(|_| Error::Invalid("the sum is too large for one kernel".into()))
}

impl Kernel for Sum {
    unsafe fn launch(&self, gpu: &dyn Launcher) -> Result<()> {
        ensure!(self.input_type != DType::Byte, "bytes cannot be summed");
        let width = VECTOR_BYTES / self.input_type.size();
        let aligned =
            (self.own | self.others | self.stride | self.output).is_multiple_of(VECTOR_BYTES);
        let vectors = if aligned { self.count / width } else { 0 };
        // A thread for each vector, and one for each element that is left over.
        let threads = self.count - vectors * (width - 1);
        let arguments = SumArguments {
            own: self.own,
            others: self.others,
            scales: self.scales,
            output: self.output,
            stride: self.stride,
            vectors,
            count: self.count,
            parts: narrow(self.ranks)?,
            own_index: narrow(self.rank)?,
            invert_scales: self.invert_scales.into(),
            output_type: self.output_type as u32,
        };
        let grid = Grid::new(narrow(threads.div_ceil(THREADS as usize).max(1))?, THREADS);
        let entry = self.input_type as usize - DType::F32 as usize;
        let arguments = [Argument::of(&arguments)];
        // SAFETY: the struct is the kernel's one parameter, and the caller vouches for the ranges.
        unsafe { gpu.launch(PROGRAM.variant(&[]), entry, grid, &arguments) }
    }

    unsafe fn host_twin(&self) -> HostTwin {
        let sum = *self;
        // SAFETY: the caller keeps the ranges valid until the work has run.
        Box::new(move || unsafe { sum.run_on_host() })
    }
}

impl Sum {
    /// # Safety
    /// All of the sum's ranges must be valid host memory.
    unsafe fn run_on_host(&self) {
        let (input_size, output_size) = (self.input_type.size(), self.output_type.size());
        let (mut values, mut totals) = ([0.0; HOST_BATCH], [0.0; HOST_BATCH]);
        let mut bytes = [0; HOST_BATCH * size_of::<f32>()];
        for first in (0..self.count).step_by(HOST_BATCH) {
            let count = HOST_BATCH.min(self.count - first);
            // Adding to -0 changes nothing, not even the sign of a zero.
            totals.fill(-0.0);
            for index in 0..self.ranks {
                let input = &mut bytes[..count * input_size];
                let part = match index == self.rank {
                    true => self.own,
                    false => self.others + index * self.stride,
                };
                // SAFETY: the batch is inside the part, and there is a scale for each part, or none.
                let factor = unsafe {
                    host_memory::read(part + first * input_size, input);
                    let scale = || host_memory::read_f32(self.scales + index * size_of::<f32>());
                    match self.scales {
                        0 => 1.0,
                        _ if self.invert_scales => scale().recip(),
                        _ => scale(),
                    }
                };
                self.input_type.decode(input, &mut values);
                for (total, value) in totals[..count].iter_mut().zip(&values) {
                    *total += value * factor;
                }
            }
            let output = &mut bytes[..count * output_size];
            self.output_type.encode(&totals, output);
            // SAFETY: the batch is inside the output.
            unsafe { host_memory::write(self.output + first * output_size, output) };
        }
    }
}
