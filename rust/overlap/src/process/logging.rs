//! The log on standard error, for programs that have no logger of their own.

use std::io::{self, Write};

use log::{LevelFilter, Log, Metadata, Record};

struct Stderr;

impl Log for Stderr {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        // One write, so that the lines of several ranks do not mix.
        let _ = io::stderr().write_all(format!("te-overlap: {}\n", record.args()).as_bytes());
    }

    fn flush(&self) {}
}

/// Starts the log unless the process has one, and sets its level.
pub fn start_log(level: LevelFilter) {
    let _ = log::set_logger(&Stderr);
    log::set_max_level(level);
}
