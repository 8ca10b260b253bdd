//! Presents records, whether just measured or saved earlier. Nothing here needs a GPU.

pub mod chart;
mod escape;
mod svg;
mod table;
pub mod text;

pub use svg::Svg;
pub use table::Style;

use crate::record::{Record, Row};
use crate::stats::{geometric_mean, ratio};

fn rows(records: &[Record]) -> Vec<&Row> {
    let rows = records.iter().filter_map(|record| match record {
        Record::Row(row) => Some(&**row),
        Record::Fit(_) => None,
    });
    rows.collect()
}

/// One of a row's times.
type Figure = fn(&Row) -> Option<f64>;

const OURS: Figure = |row| row.figures.ours_us;

/// `above / below`, for each row that has both.
fn ratios(rows: &[&Row], above: Figure, below: Figure) -> impl Iterator<Item = f64> {
    (rows.iter()).filter_map(move |row| ratio(above(row), below(row)))
}

fn mean_ratio(rows: &[&Row], above: Figure, below: Figure) -> Option<f64> {
    geometric_mean(ratios(rows, above, below))
}
