//! What can go wrong.

/// An error, with its cause and where possible its remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A bad argument, option or variable. Nothing was queued.
    #[error("{0}")]
    Invalid(String),
    /// The machine lacks something that was asked for.
    #[error("{0}")]
    Unavailable(String),
    /// An allocation of this many bytes failed.
    #[error("out of memory: could not allocate {0} bytes")]
    OutOfMemory(usize),
    /// A call into the driver, a library, the caller's code or the OS failed.
    #[error("{0}")]
    System(String),
    /// Set-up failed, and all ranks report the same.
    #[error("set-up failed on all ranks: {0}")]
    Setup(String),
    /// The group has failed, and takes no more calls.
    #[error("{0}")]
    Failed(String),
}

/// The result of most calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// For `map_err`: an OS error while `doing` something.
    pub fn os<E: Into<std::io::Error>>(doing: &str) -> impl Fn(E) -> Self {
        move |error| Self::System(format!("{doing}: {}", error.into()))
    }

    /// The same error as a reason to try another way, unless no other way would help.
    pub fn into_refusal(self) -> Self {
        match self {
            Self::System(reason) => Self::Unavailable(reason),
            other => other,
        }
    }
}

/// Returns [`Error::Invalid`] with the formatted text unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($text:tt)+) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($text)+)));
        }
    };
}
