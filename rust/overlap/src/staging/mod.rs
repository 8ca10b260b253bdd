//! Private room for partial sums, which a group's objects use in turn.

mod borrower;
mod pool;

pub(crate) use borrower::StagingBorrower;
pub(crate) use pool::{Staging, StagingPool};
