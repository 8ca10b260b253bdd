//! Presents records, whether just measured or saved earlier. Nothing here needs a GPU.

mod async_tp;
pub mod chart;
mod escape;
mod fit;
mod layer_chart;
mod layers;
mod summary;
mod svg;
mod table;
pub mod text;

pub use table::Style;
