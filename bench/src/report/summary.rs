//! Groups rows, and reduces a group to its headline figures.

use crate::record::{Record, Row, WholeLayer};
use crate::stats::{geometric_mean, mean, ratio};

pub fn rows(records: &[Record]) -> Vec<&Row> {
    let rows = records.iter().filter_map(|record| match record {
        Record::Row(row) => Some(&**row),
        _ => None,
    });
    rows.collect()
}

pub fn layers(records: &[Record]) -> Vec<&WholeLayer> {
    let layers = records.iter().filter_map(|record| match record {
        Record::Layer(layer) => Some(&**layer),
        _ => None,
    });
    layers.collect()
}

/// The rows of each key, with keys in the order of their first appearance.
pub fn group_by<'a, Row, Key: PartialEq>(
    rows: &[&'a Row],
    key_of: impl Fn(&'a Row) -> Key,
) -> Vec<(Key, Vec<&'a Row>)> {
    let mut groups: Vec<(Key, Vec<&Row>)> = Vec::new();
    for &row in rows {
        let key = key_of(row);
        match groups.iter_mut().find(|(other, _)| *other == key) {
            Some((_, members)) => members.push(row),
            None => groups.push((key, vec![row])),
        }
    }
    groups
}

/// TE's time over te-overlap's.
pub fn speed_up(row: &Row) -> Option<f64> {
    ratio(row.fair_te_us(), row.figures.ours_us)
}

/// Tuned TE's time over te-overlap's.
pub fn tuned_speed_up(row: &Row) -> Option<f64> {
    ratio(row.fair_te_best_us(), row.figures.ours_us)
}

/// Rows whose GEMM takes longer than this have a mean of their own.
const LARGE_GEMM_US: f64 = 500.0;

/// The ratios are geometric means.
pub struct Summary {
    /// How many rows have both contenders' times. If any has, the others do not count in the first
    /// three ratios, which then all describe the same rows.
    pub compared: usize,
    pub te_over_floor: Option<f64>,
    pub ours_over_floor: Option<f64>,
    pub speed_up: Option<f64>,
    pub least_speed_up: Option<f64>,
    pub tuned_speed_up: Option<f64>,
    pub least_tuned_speed_up: Option<f64>,
    /// `ours_over_floor` on the rows with a large GEMM. Runs without tuned TE never showed it.
    pub large_over_floor: Option<f64>,
    /// The highest of te-overlap's times over no overlap.
    pub worst_over_no_overlap: Option<f64>,
    /// te-overlap's CPU time over TE's, on the rows with the most ranks.
    pub cpu_over_te: Option<f64>,
    pub ours_over_best: Option<f64>,
    /// The mean of |predicted / measured - 1|.
    pub model_error: Option<f64>,
}

impl Summary {
    pub fn of(rows: &[&Row]) -> Self {
        let each = |of: fn(&Row) -> Option<f64>| rows.iter().filter_map(move |row| of(row));
        let compared = each(speed_up).count();
        let over_floor = |time: fn(&Row) -> Option<f64>| {
            let rows = rows
                .iter()
                .filter(|row| compared == 0 || speed_up(row).is_some());
            geometric_mean(rows.filter_map(|row| ratio(time(row), row.floor_us())))
        };
        let most_ranks = rows.iter().map(|row| row.case.ranks).max();
        let largest = rows.iter().filter(|row| Some(row.case.ranks) == most_ranks);
        let predictions = each(|row| ratio(row.figures.predicted_us, row.figures.ours_us));
        Self {
            compared,
            te_over_floor: over_floor(Row::fair_te_us),
            ours_over_floor: over_floor(|row| row.figures.ours_us),
            speed_up: geometric_mean(each(speed_up)),
            least_speed_up: each(speed_up).reduce(f64::min),
            tuned_speed_up: geometric_mean(each(tuned_speed_up)),
            least_tuned_speed_up: each(tuned_speed_up).reduce(f64::min),
            large_over_floor: geometric_mean(each(|row| {
                let counts =
                    row.figures.gemm_us? > LARGE_GEMM_US && row.figures.te_best_us.is_some();
                ratio(row.figures.ours_us, row.floor_us()).filter(|_| counts)
            })),
            worst_over_no_overlap: each(|row| ratio(row.figures.ours_us, row.no_overlap_us()))
                .reduce(f64::max),
            cpu_over_te: geometric_mean(
                largest.filter_map(|row| ratio(row.figures.ours_cpu_us, row.figures.te_cpu_us)),
            ),
            ours_over_best: geometric_mean(each(|row| {
                ratio(row.figures.ours_us, row.figures.best_us)
            })),
            model_error: mean(predictions.map(|ratio| (ratio - 1.0).abs())),
        }
    }
}
