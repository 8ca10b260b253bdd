//! Calls whose right results are known, for the first-contact check, the command's `selftest`, `soak`
//! and `doctor`, and the tests. This module may change in any release.
//!
//! A [`Spec`] describes an operation and its sizes. An [`Exercise`] owns its operands on one object,
//! and gives a [`Call`] for any [`Key`]: the values of its inputs, and those that its outputs must
//! have. A [`Batch`] queues many calls with no host synchronisation, and compares every element.
//!
//! All values are small integers times powers of two, so fp32 sums are exact in any order and results
//! are compared for equality. Every rank can compute every other rank's inputs from the key.

mod batch;
mod burst;
mod crowding;
mod exercise;
pub(crate) mod first_contact;
pub(crate) mod in_flight;
mod layer;
mod spec;
mod values;

pub use batch::{Batch, Call, Tally, pause};
pub use exercise::Exercise;
pub use layer::Layer;
pub use spec::{Object, Operation, Spec, Weights};
pub use values::{Key, sum_over_ranks};
