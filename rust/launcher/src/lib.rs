//! Starts ranks as processes on one host, serves their all-gather, and ends them.
//!
//! `selftest`, `soak`, `doctor` and `bench` all start their ranks with it. Each rank has a socket to
//! the parent. They exchange lines of text, so that a rank can be written in any language:
//!
//! | a rank writes | meaning |
//! |---|---|
//! | `{"gather":"HEX"}` | Its share of an all-gather. Once all have sent theirs, each reads a line with all shares in rank order. |
//! | `{"error":"TEXT"}` | Why it is about to exit. |
//! | any other line | A message for whoever started it. |
#![forbid(unsafe_code)]

mod ranks;

pub use ranks::{Event, Outputs, Ranks};

/// The lines that the launcher itself understands.
#[derive(serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Control {
    /// A rank's share of an all-gather, in hexadecimal.
    Gather(String),
    /// Why the rank is about to exit.
    Error(String),
}
