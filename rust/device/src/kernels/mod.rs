//! The kernels. Each has a `.cu` file, and beside it a Rust file with its launch and its host twin.

mod compare;
mod compare_scales;
mod copy_columns;
mod exchange_words;
mod fold_max;
mod host_only;
mod increment;
mod magnitudes;
mod poison;
mod scale_from_amax;
mod sum;
mod tolerance;
mod values;

use crate::kernel::{Program, Source};
use crate::source;
pub use compare::{Compare, Finding, FindingWords};
pub use compare_scales::CompareScales;
pub use copy_columns::CopyColumns;
pub use exchange_words::{ExchangeWords, PeerWords};
pub use fold_max::FoldMax;
pub use host_only::HostOnly;
pub use increment::Increment;
pub use magnitudes::Magnitudes;
pub use poison::Poison;
pub use scale_from_amax::ScaleFromAmax;
pub use sum::Sum;
pub use tolerance::{Rounding, Tolerance};
pub use values::Values;

/// What a CUDA device loads when it is opened.
pub(crate) static BUILT_IN: &[&Program] = &[
    &compare::PROGRAM,
    &compare_scales::PROGRAM,
    &copy_columns::PROGRAM,
    &exchange_words::PROGRAM,
    &fold_max::PROGRAM,
    &increment::PROGRAM,
    &magnitudes::PROGRAM,
    &poison::PROGRAM,
    &scale_from_amax::PROGRAM,
    &sum::PROGRAM,
    &tolerance::PROGRAM,
];

/// The header that every program may include.
pub(crate) const BASE: Source = source!("base.cuh");
