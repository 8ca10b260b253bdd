//! The processes that take samples.

mod contender;
mod programs;
mod team;

pub use contender::{Contender, Program, Role, ask_all, card, enter, errors, use_link};
pub use programs::Programs;
pub use team::Reply;
