//! Matches the rows that one step needs with the steps that put them in place.

use std::ops::Range;

use crate::plan::StepId;
use crate::slots::common;

/// Ranges of rows, each with the step that puts it in place.
#[derive(Default)]
pub(super) struct ReadyRows(pub Vec<(Range<usize>, StepId)>);

impl ReadyRows {
    pub fn add(&mut self, rows: Range<usize>, step: StepId) {
        self.0.push((rows, step));
    }

    /// The steps that put any of `wanted` in place.
    pub fn providers(&self, wanted: &Range<usize>) -> Vec<StepId> {
        let overlapping = (self.0.iter()).filter(|(rows, _)| !common(rows, wanted).is_empty());
        overlapping.map(|&(_, step)| step).collect()
    }
}

/// `rows`, cut where the GEMMs are.
pub(super) fn cut(rows: &Range<usize>, gemms: &[Range<usize>]) -> Vec<Range<usize>> {
    let gemm_ends = gemms.iter().map(|gemm| gemm.end);
    let mut edges = vec![rows.start, rows.end];
    edges.extend(gemm_ends.filter(|end| rows.contains(end)));
    edges.sort_unstable();
    edges.dedup();
    edges.windows(2).map(|pair| pair[0]..pair[1]).collect()
}
