//! Calls whose right results are known.

mod burst;
mod crowding;
pub(crate) mod first_contact;
