//! What each rank sends in a round of set-up, and the verdict that all draw from the records.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use te_overlap_device::{Error, Result};

use crate::identity::Identity;

/// A record is JSON, padded with spaces. All releases keep this size, so that a job of mixed releases
/// gets a clear error.
pub(super) const RECORD_BYTES: usize = 4096;
/// If any rank's record does not fit, the all-gather is repeated with this size.
pub(super) const LONG_RECORD_BYTES: usize = 4 * RECORD_BYTES;
/// Takes the place of a record that does not fit.
const TOO_LONG: &[u8] = b"\"too long\"";
const REASON_CHARS: usize = 400;

/// What all ranks must agree on, each as its name and its value.
pub(super) type Terms = Vec<(String, String)>;

/// What one rank sends in one round.
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub position: usize,
    pub identity: Identity,
    pub terms: Terms,
    pub wishes: Wishes,
    pub outcome: Outcome,
}

/// What all ranks do if any asks for it. One all-gather may serve several groups, and they have to
/// take the same rounds.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Wishes {
    /// To leave their groups for new ones.
    pub new_group: bool,
    pub first_contact: bool,
    /// To try NCCL before shared buffers.
    pub nccl: bool,
}

/// Where the cause of a rank's error lies.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Origin {
    Here,
    /// It is a symptom, such as a socket that the peer has closed.
    AtAPeer,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Outcome {
    Done(Value),
    /// Another way might work.
    Declined(Origin, String),
    Failed(String),
}

impl Outcome {
    pub fn of(result: Result<impl Serialize>, origin: Origin) -> Self {
        let reason = |error: Error| error.to_string().chars().take(REASON_CHARS).collect();
        match result {
            Ok(value) => Self::Done(serde_json::to_value(value).unwrap_or_default()),
            Err(error @ Error::Unavailable(_)) => Self::Declined(origin, reason(error)),
            Err(error) => Self::Failed(reason(error)),
        }
    }
}

impl Record {
    pub fn to_bytes(&self, size: usize) -> Vec<u8> {
        let fitting = serde_json::to_vec(self).ok().filter(|it| it.len() <= size);
        let mut bytes = fitting.unwrap_or_else(|| TOO_LONG.into());
        bytes.resize(size, b' ');
        bytes
    }

    fn sender(&self) -> String {
        format!("rank {} ({})", self.identity.rank, self.identity.place())
    }
}

fn unreadable(position: usize) -> Error {
    Error::Setup(format!(
        "the all-gather gave no te-overlap record for rank {position}. All ranks must construct the \
         same objects in the same order, with the same te-overlap"
    ))
}

pub(super) fn any_is_too_long(all: &[u8]) -> bool {
    all.chunks(RECORD_BYTES).any(|it| it.starts_with(TOO_LONG))
}

/// Reads all ranks' records, each of `size`. It is an error if any has failed, or else if their terms differ.
pub(super) fn read(all: &[u8], size: usize) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    for (position, bytes) in all.chunks(size).enumerate() {
        match serde_json::from_slice::<Record>(bytes) {
            Ok(record) if record.position == position => records.push(record),
            _ => return Err(unreadable(position)),
        }
    }
    for record in &records {
        if let Outcome::Failed(reason) = &record.outcome {
            return Err(Error::Setup(format!("{}: {reason}", record.sender())));
        }
    }
    for record in &records {
        let pairs = records[0].terms.iter().zip(&record.terms);
        if let Some(((name, usual), (_, odd))) = pairs.into_iter().find(|(a, b)| a != b) {
            let (first, other) = (&records[0].identity, &record.identity);
            return Err(Error::Setup(format!(
                "the ranks differ in {name}: rank {} has {usual}, and rank {} has {odd} ({}; {})",
                first.rank,
                other.rank,
                first.place(),
                other.place()
            )));
        }
    }
    Ok(records)
}

/// What each rank has told, or else why one has declined. A cause outranks its symptoms.
pub(super) fn values<T: DeserializeOwned>(records: &[Record]) -> Result<Vec<T>> {
    let refusals = records.iter().filter_map(|record| match &record.outcome {
        Outcome::Declined(origin, reason) => Some((origin, record, reason)),
        Outcome::Done(_) | Outcome::Failed(_) => None,
    });
    if let Some((_, record, reason)) = refusals.min_by_key(|&(origin, ..)| origin) {
        let sender = record.sender();
        return Err(Error::Unavailable(format!("on {sender}, {reason}")));
    }
    let value = |record: &Record| match &record.outcome {
        Outcome::Done(value) => T::deserialize(value).map_err(|_| unreadable(record.position)),
        Outcome::Declined(..) | Outcome::Failed(_) => Err(unreadable(record.position)),
    };
    records.iter().map(value).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// The records of ranks 8, 9 and so on of a job.
    fn records(outcomes: Vec<(&str, Outcome)>) -> Vec<u8> {
        let padded = |(position, (shape, outcome)): (usize, (&str, _))| {
            let record = Record {
                position,
                identity: Identity::in_job(8 + position, 16),
                terms: vec![("shape".into(), shape.into())],
                wishes: Wishes::default(),
                outcome,
            };
            record.to_bytes(RECORD_BYTES)
        };
        outcomes.into_iter().enumerate().flat_map(padded).collect()
    }

    fn done(value: u32) -> Outcome {
        Outcome::of(Ok(value), Origin::Here)
    }

    fn failed(error: Error) -> Outcome {
        Outcome::of(Err::<u32, _>(error), Origin::Here)
    }

    fn judge(all: &[u8]) -> Result<Vec<u32>> {
        values(&read(all, RECORD_BYTES)?)
    }

    #[test]
    fn a_failure_outranks_a_difference_that_a_refusal_and_that_its_symptoms() {
        let declined = |origin, reason: &str| Outcome::Declined(origin, reason.into());
        let (cause, symptom) = (
            || declined(Origin::Here, "no"),
            declined(Origin::AtAPeer, "gone"),
        );
        let error = |outcomes| judge(&records(outcomes)).unwrap_err().to_string();
        let place = Identity::in_job(0, 1).place();
        assert_eq!(
            judge(&records(vec![("a", done(1)), ("a", done(2))])),
            Ok(vec![1, 2])
        );
        assert_eq!(
            error(vec![("a", symptom), ("a", cause())]),
            format!("on rank 9 ({place}), no")
        );
        let differing = error(vec![("a", cause()), ("b", done(2))]);
        assert!(differing.contains("differ in shape: rank 8 has a, and rank 9 has b"));
        let failed = error(vec![("a", cause()), ("b", failed(Error::OutOfMemory(7)))]);
        assert!(failed.contains(&format!("rank 9 ({place}): out of memory")));
    }

    #[test]
    fn the_longest_reason_fits() {
        let reason = failed(Error::System("\u{1}".repeat(10_000)));
        let error = judge(&records(vec![("a", reason)])).unwrap_err();
        assert!(error.to_string().ends_with('\u{1}'));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(2000) })]

        #[test]
        fn damaged_records_give_an_error_or_a_value_for_each_rank(
            damage in prop::collection::vec((0..2_usize, 0..260_usize, any::<u8>()), 1..4),
        ) {
            let mut all = records(vec![("a", done(1)), ("a", done(2))]);
            for (rank, offset, byte) in damage {
                all[rank * RECORD_BYTES + offset] = byte;
            }
            match judge(&all) {
                Ok(values) => prop_assert_eq!(values.len(), 2),
                Err(error) => prop_assert!(matches!(error, Error::Setup(_))),
            }
        }
    }
}
