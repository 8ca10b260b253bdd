//! Decides what the workers measure and in which order, and turns their samples into records.
//!
//! ```text
//! sweep (select, programs) -> row (search, tune, check, pace), memory -> contender -> team of workers
//!                             whole_layer (layer_options), async_tp, for_fit
//! ```

mod async_tp;
mod check;
mod contender;
mod for_fit;
mod layer_options;
mod memory;
mod pace;
mod programs;
mod row;
mod search;
mod select;
mod sweep;
mod team;
mod tune;
mod whole_layer;

pub use sweep::Sweep;
