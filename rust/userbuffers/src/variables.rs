//! Reads environment variables as people write them.
//!
//! Case, white space and quotes around a value do not count, and each of `SYNONYMS` stands for its
//! word. `python/te_overlap/_settings.py` has the same rule, and a test holds the two together.

use std::num::NonZeroU64;
use std::time::Duration;

use te_overlap_device::{Error, Result};

/// Where the job's own timeout is unknown. It is the longest default of PyTorch's process groups.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

const SYNONYMS: [(&str, &[&str]); 3] = [
    ("on", &["1", "true", "yes", "y"]),
    ("off", &["0", "false", "no", "n", "none"]),
    ("warn", &["warning"]),
];

/// Each unit of time in seconds, and its names.
const UNITS: [(f64, &[&str]); 4] = [
    (1e-3, &["ms", "msec"]),
    (1.0, &["", "s", "sec", "secs", "second", "seconds"]),
    (60.0, &["m", "min", "mins", "minute", "minutes"]),
    (3600.0, &["h", "hr", "hrs", "hour", "hours"]),
];

/// The text of one of the process's variables.
pub fn environment(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().into_owned())
}

/// `UB_TIMEOUT` for a wait that belongs to no group. A bad value is reported elsewhere.
pub(crate) fn timeout_from_env() -> Option<Duration> {
    let given = Variables(&environment).timeout("UB_TIMEOUT");
    given.ok().flatten().unwrap_or(Some(DEFAULT_TIMEOUT))
}

/// Looks up a variable's text by its name.
pub struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// `default` if the variable is unset or empty. An error says that it must be `expected`.
    pub fn value<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
        default: T,
    ) -> Result<T> {
        let text = (self.0)(name).unwrap_or_default();
        match text.trim().trim_matches(['"', '\'']).trim() {
            "" => Ok(default),
            word => parse(&word.to_lowercase()).ok_or_else(|| {
                Error::Invalid(format!("{name} is {text:?}; it must be {expected}"))
            }),
        }
    }

    /// The value that `table` has for the variable's word.
    pub fn choice<T: Copy>(&self, name: &str, table: &[(&str, T)], default: T) -> Result<T> {
        let words: Vec<_> = table.iter().map(|it| it.0).collect();
        let find = |given: &str| {
            let synonym = SYNONYMS.iter().find(|(_, others)| others.contains(&given));
            let word = synonym.map_or(given, |(word, _)| word);
            table.iter().find(|it| it.0 == word).map(|it| it.1)
        };
        self.value(name, &format!("one of {}", words.join(", ")), find, default)
    }

    /// Off by default.
    pub fn switch(&self, name: &str) -> Result<bool> {
        self.choice(name, &[("on", true), ("off", false)], false)
    }

    /// One in how many calls; `None` for none. As a switch it stands for all of them.
    pub fn period(&self, name: &str) -> Result<Option<NonZeroU64>> {
        let expected = "a whole number N, for one call in every N, or 0 for none";
        let number = |text: &str| text.parse().ok().map(NonZeroU64::new);
        match self.switch(name) {
            Ok(is_on) => Ok(is_on.then_some(NonZeroU64::MIN)),
            Err(_) => self.value(name, expected, number, None),
        }
    }

    /// `None` if it is not set, and `Some(None)` for no limit.
    pub fn timeout(&self, name: &str) -> Result<Option<Option<Duration>>> {
        let parse = |text: &str| {
            let number = text.trim_end_matches(char::is_alphabetic);
            let unit = &text[number.len()..];
            let (unit_seconds, _) = UNITS.iter().find(|(_, names)| names.contains(&unit))?;
            let seconds = number.trim().parse::<f64>().ok()? * unit_seconds;
            let duration = Duration::try_from_secs_f64(seconds).ok()?;
            Some(Some((seconds != 0.0).then_some(duration)))
        };
        let expected = "seconds, or a number with ms, s, min or h, or 0 to wait for ever";
        self.value(name, expected, parse, None)
    }
}
