//! What the verifier can find.

/// Why plans are wrong. Each names the rank, the call and the step.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    /// The plans do not have the form that the executor expects.
    #[error("malformed: {0}")]
    Malformed(String),
    /// A step names memory, a flag or a peer that the call does not have.
    #[error("out of bounds: {0}")]
    OutOfBounds(String),
    /// Two accesses, one of them a write, have no order.
    #[error("race: {0}")]
    Race(String),
    /// A rank waits for ever.
    #[error("deadlock: {0}")]
    Deadlock(String),
    /// A row ends in the wrong place, or is not the sum of one part from each rank in rank order.
    #[error("wrong data: {0}")]
    WrongData(String),
}

impl Violation {
    /// The same, with where it was found.
    pub(super) fn at(mut self, place: &str) -> Self {
        let (Self::Malformed(text)
        | Self::OutOfBounds(text)
        | Self::Race(text)
        | Self::Deadlock(text)
        | Self::WrongData(text)) = &mut self;
        *text = format!("{place}: {text}");
        self
    }
}

/// Returns a `Violation::$kind` unless the condition holds.
macro_rules! require {
    ($condition:expr, $kind:ident, $($text:tt)+) => {
        if !$condition {
            return Err(Violation::$kind(format!($($text)+)));
        }
    };
}
pub(super) use require;
