//! Where each intermediate tensor lies in the blocks of memory that the caller allocates.
//!
//! The *saved* block lasts from the forward pass to the wgrad. The *scratch* block lasts for one pass,
//! and starts with a workspace for one GEMM or norm after another. A part that a layer does not need has the address 0.

use te_overlap_device::Address;
use te_overlap_gemm::WORKSPACE_BYTES;

use crate::{Linear, Prologue};

const ALIGNMENT: usize = 256;
const F32: usize = size_of::<f32>();
/// A cast that sums the bias gradient keeps one row of partial sums for at least this many rows.
const ROWS_PER_PARTIAL_SUM: usize = 32;

crate::words! {
    /// The bytes of a layer's blocks.
    Sizes {
        /// The saved block.
        saved,
        /// The scratch block of the forward pass.
        forward,
        /// The scratch block of the backward pass, and of a wgrad that runs by itself.
        backward,
        /// A row-parallel layer's [`gathered_copy`](crate::Tensors::gathered_copy).
        gathered,
        /// The [`recast`](crate::Tensors::recast) block.
        recast,
        /// What `backward` grows by in a pass that has an [`fc1`](crate::Neighbours::fc1).
        with_swiglu,
    }
}

impl Linear {
    /// What the caller must allocate.
    pub fn sizes(&self) -> Sizes {
        Sizes {
            saved: Saved::at(self, 0).end,
            forward: ForwardScratch::at(self, 0).end,
            backward: BackwardScratch::at(self, 0).end,
            recast: Recast::at(self, 0).end,
            with_swiglu: self.input_count() * self.dtype.size(),
            gathered: self.tokens * self.hidden() * self.gradient_type().size(),
        }
    }

    /// The elements of the GEMM's input on one rank, before any gather.
    fn input_count(&self) -> usize {
        self.rows()[0] * self.inputs
    }
}

/// The first free address of a block.
struct Cursor(Address);

impl Cursor {
    fn take_if(&mut self, is_needed: bool, bytes: usize) -> Address {
        if !is_needed {
            return 0;
        }
        let start = self.0;
        self.0 += bytes.next_multiple_of(ALIGNMENT);
        start
    }
}

/// One `f32` each.
#[derive(Clone, Copy)]
pub(crate) struct ScaleWords {
    /// Under current scaling.
    pub amax: Address,
    /// Under current scaling.
    pub scale: Address,
    pub scale_inv: Address,
}

pub(crate) struct Saved {
    pub input_scales: ScaleWords,
    /// They are here so that they last until a wgrad that is held back.
    pub gradient_scales: ScaleWords,
    /// Of the norm: an `f32` for each token.
    pub mean: Address,
    /// The same for the reciprocal of the standard deviation.
    pub rsigma: Address,
    /// What the wgrad needs of the GEMM's input, unless that is the layer's input. In FP8 it is transposed.
    pub input: Address,
    end: Address,
}

impl Saved {
    pub fn at(linear: &Linear, start: Address) -> Self {
        let (mut cursor, is_fp8) = (Cursor(start), linear.fp8.is_some());
        let mut scale_words = || {
            let [amax, scale, scale_inv] = [F32; 3].map(|bytes| cursor.take_if(is_fp8, bytes));
            ScaleWords {
                amax,
                scale,
                scale_inv,
            }
        };
        let (input_scales, gradient_scales) = (scale_words(), scale_words());
        let has_norm = matches!(linear.prologue, Some(Prologue::Norm(_)));
        let keeps_input =
            linear.is_trained && !linear.recasts_input() && (is_fp8 || linear.prologue.is_some());
        Self {
            input_scales,
            gradient_scales,
            mean: cursor.take_if(has_norm, linear.rows()[0] * F32),
            rsigma: cursor.take_if(has_norm, linear.rows()[0] * F32),
            input: cursor.take_if(
                keeps_input,
                linear.input_count() * linear.input_type().size(),
            ),
            end: cursor.0,
        }
    }
}

/// Stands in for [`Saved::input`] in a layer that casts its input again.
pub(crate) struct Recast {
    pub input: Address,
    pub transpose: Address,
    end: Address,
}

impl Recast {
    pub fn at(linear: &Linear, start: Address) -> Self {
        let (mut cursor, recasts) = (Cursor(start), linear.recasts_input());
        Self {
            input: cursor.take_if(recasts, linear.input_count()),
            transpose: cursor.take_if(recasts, linear.input_count()),
            end: cursor.0,
        }
    }
}

pub(crate) struct ForwardScratch {
    /// The prologue's result in 16 bits, while current scaling waits for its amax.
    pub uncast: Address,
    /// A row-parallel GEMM's input, unless that is saved as it is, or is the layer's input.
    pub input: Address,
    end: Address,
}

impl ForwardScratch {
    pub fn at(linear: &Linear, start: Address) -> Self {
        let (mut cursor, count) = (Cursor(start + WORKSPACE_BYTES), linear.input_count());
        let has_prologue = linear.prologue.is_some();
        let waits_for_amax = has_prologue && linear.fp8.is_some_and(|fp8| fp8.input.is_current());
        let is_temporary = linear.fp8.is_some() || (has_prologue && !linear.is_trained);
        Self {
            uncast: cursor.take_if(waits_for_amax, count * linear.dtype.size()),
            input: cursor.take_if(
                !linear.is_column() && is_temporary,
                count * linear.input_type().size(),
            ),
            end: cursor.0,
        }
    }
}

pub(crate) struct BackwardScratch {
    /// A column-parallel layer's gradient in FP8.
    pub gradient: Address,
    /// The same, transposed.
    pub gradient_transpose: Address,
    /// The transpose of all tokens' rows in FP8, for one wgrad after another. It has
    /// `transpose_bytes`, and before that holds the partial sums of a bias gradient.
    pub transpose: Address,
    pub transpose_bytes: usize,
    /// The dgrad on its way to the prologue's backward, unless it is in a buffer.
    pub dgrad: Address,
    /// The dgrad on its way to a SwiGLU follows here.
    pub end: Address,
}

impl BackwardScratch {
    pub fn at(linear: &Linear, start: Address) -> Self {
        let Linear {
            tokens,
            outputs,
            is_trained,
            ..
        } = *linear;
        let (mut cursor, is_fp8, is_column) = (
            Cursor(start + WORKSPACE_BYTES),
            linear.fp8.is_some(),
            linear.is_column(),
        );
        let partial_sums = tokens.div_ceil(ROWS_PER_PARTIAL_SUM) * outputs * F32;
        let transpose_bytes = (tokens * linear.hidden()).max(partial_sums);
        let is_dgrad_private = linear.prologue.is_some() && !(is_column && is_trained);
        Self {
            gradient: cursor.take_if(is_fp8 && is_column, tokens * outputs),
            gradient_transpose: cursor.take_if(is_fp8 && is_column && is_trained, tokens * outputs),
            transpose: cursor.take_if(is_fp8 && is_trained, transpose_bytes),
            transpose_bytes,
            dgrad: cursor.take_if(is_dgrad_private, linear.input_count() * linear.dtype.size()),
            end: cursor.0,
        }
    }
}
