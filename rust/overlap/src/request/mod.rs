//! Checks a call's arguments, once, and reduces them to a problem and the addresses for its plan.

mod bulk;
mod checked;
mod chunks;
mod context;
mod fusable;
mod gather;
mod scatter;
mod spread;

pub(crate) use checked::{CheckedCall, GemmKind, Label};
pub(crate) use chunks::{Chunk, Chunks};
pub(crate) use context::CallContext;
pub(crate) use fusable::FusedOperands;
pub(crate) use spread::SpreadSum;
