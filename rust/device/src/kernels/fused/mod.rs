//! The fused GEMM for Hopper: its variants, and one launch of it.

mod arguments;
mod twin;

use std::fmt;
use std::mem::offset_of;
use std::sync::Arc;
use std::time::Duration;

use te_overlap_plan::{FusedForm, FusedGemm, Problem};

use crate::device::SignalOp;
use crate::dtype::DType;
use crate::error::Result;
use crate::kernel::{Argument, Define, Grid, HostTwin, Kernel, Launcher, Program};
use crate::memory::Address;
use crate::source;
use arguments::{Arguments, Progress, narrow};

const THREADS: u32 = 384;
const SHARED_BYTES: u32 = 226 << 10;
/// Each warp that multiplies counts its own rows of a tile.
const COUNTS_IN_TILE: u32 = 8;

pub(crate) static PROGRAM: Program = Program {
    source: source!("gemm.cu"),
    headers: &[
        source!("arguments.cuh"),
        source!("barrier.cuh"),
        source!("layout.cuh"),
        source!("loader.cuh"),
        source!("product.cuh"),
        source!("progress.cuh"),
        source!("scheduler.cuh"),
        source!("store.cuh"),
        source!("sum.cuh"),
        source!("tma.cuh"),
        source!("wgmma.cuh"),
    ],
    entries: &[c"te_overlap_fused_gemm"],
    is_arch_specific: true,
    max_shared_bytes: SHARED_BYTES,
};

/// All that is fixed when the kernel is compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FusedVariant {
    /// How W lies, and how products are accumulated.
    pub form: FusedForm,
    /// Columns of a tile, which the form must have.
    pub width: usize,
    /// bf16 or fp16 like the result, or FP8.
    pub x_type: DType,
    /// The same, but X and W may be of different FP8 types.
    pub w_type: DType,
    /// bf16 or fp16.
    pub d_type: DType,
    /// Whether a bias of D's type is added.
    pub has_bias: bool,
}

impl FusedVariant {
    /// The macros of `layout.cuh`.
    pub(crate) fn defines(&self) -> Result<[Define; 7]> {
        let define = |name, value: usize| (name, value);
        let is = |form| usize::from(self.form == form);
        Ok([
            define("WIDTH", self.width),
            define("X_TYPE", self.x_type as usize - 1),
            define("W_TYPE", self.w_type as usize - 1),
            define("D_TYPE", self.d_type as usize - 1),
            define("W_MN_MAJOR", is(FusedForm::MnMajor)),
            define("SPLIT_ACCUMULATION", is(FusedForm::SplitAccumulation)),
            define("HAS_BIAS", self.has_bias.into()),
        ])
    }

    /// See [`Device::compile`](crate::Device::compile).
    pub fn compile(&self, device: &dyn crate::Device) -> Result<()> {
        device.compile(PROGRAM.variant(&self.defines()?))
    }
}

impl fmt::Display for FusedVariant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            x_type,
            w_type,
            d_type,
            width,
            ..
        } = self;
        let form = match self.form {
            FusedForm::KMajor => "TN",
            FusedForm::MnMajor => "NN",
            FusedForm::SplitAccumulation => "TN with split accumulation",
        };
        let bias = if self.has_bias { " with a bias" } else { "" };
        write!(
            f,
            "{x_type} x {w_type} to {d_type}{bias}, {form}, {width} wide"
        )
    }
}

/// The words through which the kernel and the streams see each other: [`BYTES`](Self::BYTES) of the
/// device's own memory, which start as zeros.
#[derive(Clone, Copy, Debug)]
pub struct ProgressWords(pub Address);

impl ProgressWords {
    /// Their size.
    pub const BYTES: usize = size_of::<Progress>();

    /// Tells the kernel that an input chunk is complete.
    pub fn set_ready_flag(self, input_chunk: usize) -> SignalOp {
        SignalOp::Store(self.arrived(input_chunk), 1)
    }

    /// Waits until all `tiles` of a tile group have been stored. A call that failed half-way may have left
    /// its count, and the wait must still end.
    pub fn await_tiles(self, tile_group: usize, tiles: usize) -> Result<SignalOp> {
        let counts = narrow(tiles * COUNTS_IN_TILE as usize)?;
        Ok(SignalOp::AwaitAtLeast(self.stored(tile_group), counts))
    }

    fn arrived(self, input_chunk: usize) -> Address {
        self.0 + offset_of!(Progress, arrived) + size_of::<u32>() * input_chunk
    }

    fn stored(self, tile_group: usize) -> Address {
        self.0 + offset_of!(Progress, stored) + size_of::<u32>() * tile_group
    }

    /// 32 bits that count how many calls in a row have given up a wait.
    pub fn give_ups_running(self) -> Address {
        self.0 + offset_of!(Progress, give_ups_running)
    }

    fn gave_up(self) -> Address {
        self.0 + offset_of!(Progress, gave_up)
    }
}

/// Which of a call's two launches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FusedPass {
    /// It makes all tiles. A wait that runs out of patience gives up, and its tiles are garbage.
    First,
    /// It must follow every ready flag and every wait for tiles. It clears their words, and if
    /// the first gave up, makes the tiles that wait again.
    Retry,
}

/// One launch. All matrices are row-major, and start and have rows of multiples of 16 bytes.
#[derive(Clone, Debug)]
pub struct FusedLaunch {
    /// The sizes, and the rank's place. Its slots are equal.
    pub problem: Problem,
    /// The schedule, from a plan for that problem whose bounds have been checked.
    pub gemm: Arc<FusedGemm>,
    /// It has the schedule's width.
    pub variant: FusedVariant,
    /// Which launch.
    pub pass: FusedPass,
    /// How long a wait may last.
    pub patience: Duration,
    /// 32 bits that are set once `most_give_ups` calls in a row have given up.
    pub starved: Address,
    /// At least 1.
    pub most_give_ups: u32,
    /// Only one call at a time uses them.
    pub progress: ProgressWords,
    /// `[rows, k]`.
    pub x: Address,
    /// `[m, k]`, or `[k, m]` if it lies across.
    pub w: Address,
    /// `[rows, m]`.
    pub d: Address,
    /// `[m]`, if the variant has one.
    pub bias: Address,
    /// For FP8, the `f32`s by which X and W are multiplied.
    pub scales: [Address; 2],
    /// If the schedule sums, `[rows, m]` with each peer's part in that peer's slot.
    pub parts: Address,
    /// If the schedule sums, one slot of `[rows, m]`.
    pub total: Address,
}

impl FusedLaunch {
    /// Tiles from this row block on are summed.
    fn first_summed_block(&self) -> Option<usize> {
        self.gemm.sums.then(|| self.problem.own_blocks().start)
    }

    /// The first tile group that this launch makes, if it makes any.
    fn first_tile_group(&self) -> usize {
        match self.pass {
            FusedPass::First => 0,
            FusedPass::Retry => self.gemm.counted_tile_groups(&self.problem),
        }
    }
}

impl Kernel for FusedLaunch {
    unsafe fn launch(&self, gpu: &dyn Launcher) -> Result<()> {
        let arguments = Arguments::of(self, gpu)?;
        let grid = Grid {
            shared_bytes: SHARED_BYTES,
            ..Grid::new(narrow(2 * self.gemm.clusters)?, THREADS)
        };
        let (defines, entry) = (self.variant.defines()?, 0);
        // SAFETY: the struct is the kernel's one parameter, and the caller vouches for the ranges.
        unsafe {
            gpu.launch(
                PROGRAM.variant(&defines),
                entry,
                grid,
                &[Argument::of(&arguments)],
            )
        }
    }

    unsafe fn host_twin(&self) -> HostTwin {
        let launch = self.clone();
        // SAFETY: the caller keeps the ranges valid until the work has run.
        Box::new(move || unsafe { twin::run(&launch) })
    }
}
