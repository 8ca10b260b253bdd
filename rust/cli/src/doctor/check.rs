//! One line of the doctor's report.

use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// Not to be had, and te-overlap can do without.
    Absent,
    Problem,
}

#[derive(Serialize)]
pub struct Check {
    pub name: String,
    pub status: Status,
    pub detail: String,
    pub remedy: Option<String>,
}

/// What was found, or why not.
pub type Verdict = Result<String, String>;

impl Check {
    /// The status is `otherwise` if the verdict is an error.
    pub fn new(name: &str, verdict: Verdict, otherwise: Status, remedy: &str) -> Self {
        Self {
            name: name.into(),
            status: verdict.as_ref().map_or(otherwise, |_| Status::Ok),
            remedy: verdict.is_err().then(|| remedy.into()),
            detail: verdict.unwrap_or_else(|reason| reason),
        }
    }
}
