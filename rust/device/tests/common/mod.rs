//! What the tests of both devices share.

mod buffer;
pub mod graphs;

pub use buffer::Buffer;
