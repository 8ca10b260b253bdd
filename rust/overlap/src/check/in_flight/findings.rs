//! Puts what a kernel has found in words.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use te_overlap_device::{Finding, lock};
use te_overlap_userbuffers::Window;

/// A matrix that a check compares.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Site {
    pub layer: Option<&'static str>,
    pub call: String,
    pub tensor: &'static str,
    pub cols: usize,
    /// The rows that each rank has sent, if the matrix was gathered.
    pub slot_rows: Option<usize>,
}

/// The sites of one engine, each with the tag by which a kernel names it.
#[derive(Default)]
pub(super) struct Findings(Mutex<HashMap<Site, u64>>);

impl Findings {
    /// From now on a finding fails the group of `window`.
    pub fn of(window: &Window) -> Arc<Self> {
        let findings = Arc::new(Self::default());
        let shared = findings.clone();
        window.explain_findings(move |finding| shared.explain(finding));
        findings
    }

    /// It is never 0.
    pub fn tag(&self, site: Site) -> u64 {
        let mut tags = lock(&self.0);
        let next = tags.len() as u64 + 1;
        *tags.entry(site).or_insert(next)
    }

    fn explain(&self, finding: Finding) -> String {
        let tags = lock(&self.0);
        let Some((site, _)) = tags.iter().find(|&(_, &tag)| tag == finding.tag) else {
            return "its signal page has been overwritten".into();
        };
        let (actual, expected, bound) = (finding.actual, finding.expected, finding.bound);
        let (row, col) = (
            finding.index / site.cols as u64,
            finding.index % site.cols as u64,
        );
        let layer = (site.layer).map_or(String::new(), |name| format!(" in layer {name}"));
        let reference = match site.slot_rows {
            Some(rows) => format!("NCCL brings {expected:?} from rank {}", row / rows as u64),
            None if bound == 0.0 => format!("recomputing it gives {expected:?}"),
            None => format!("recomputing it gives {expected:?}, within {bound:.1e}"),
        };
        format!(
            "TE_OVERLAP_CHECK has found a wrong result{layer}: element [{row}, {col}] of {} is \
             {actual:?}, and {reference}. That was call {}, {}",
            site.tensor, finding.call, site.call
        )
    }
}
