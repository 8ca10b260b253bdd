//! What a process says or writes when it ends, as `TE_OVERLAP_REPORT` asks.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;

use log::LevelFilter;
use te_overlap_device::{Error, Result};
use te_overlap_userbuffers::{Variables, environment, host_name};

use super::{Report, ledger};
use crate::Settings;
use crate::process::guarded;

const VARIABLE: &str = "TE_OVERLAP_REPORT";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    /// The summary in a Python job, unless the log is off. Otherwise nothing.
    Auto,
    Off,
    Summary,
    Text,
    Json,
}

const FORMS: &[(&str, Form)] = &[
    ("auto", Form::Auto),
    ("off", Form::Off),
    ("summary", Form::Summary),
    ("text", Form::Text),
    ("on", Form::Text),
    ("json", Form::Json),
];

#[derive(Clone, Debug, PartialEq)]
enum Wish {
    /// On standard error.
    Print(Form),
    /// Each rank writes the whole report to a file that is named after this one.
    Write(Form, PathBuf),
}

impl Wish {
    fn parse(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let text = lookup(VARIABLE).unwrap_or_default();
        let path = Path::new(text.trim().trim_matches(['"', '\'']));
        // A shell leaves the tilde in a value that is quoted.
        let path = match (path.strip_prefix("~"), lookup("HOME")) {
            (Ok(rest), Some(home)) => Path::new(&home).join(rest),
            _ => path.into(),
        };
        let form = match path.extension().unwrap_or_default().to_ascii_lowercase() {
            extension if extension == "json" => Form::Json,
            extension if extension == "txt" => Form::Text,
            _ => {
                let form = Variables(lookup).choice(VARIABLE, FORMS, Form::Auto);
                let or_file = |why| Error::Invalid(format!("{why}, or a file.json or file.txt"));
                return form.map(Self::Print).map_err(or_file);
            }
        };
        // The job may change its directory before it ends.
        let path = std::path::absolute(path).map_err(Error::os(VARIABLE))?;
        Ok(Self::Write(form, path))
    }

    /// As the variable was when it was first needed.
    fn of_process() -> Result<&'static Self> {
        static WISH: OnceLock<Wish> = OnceLock::new();
        let now = Self::parse(&environment)?;
        Ok(WISH.get_or_init(|| {
            if !matches!(now, Self::Print(Form::Auto | Form::Off)) {
                // SAFETY: the handler is a plain function.
                unsafe { libc::atexit(at_exit) };
            }
            now
        }))
    }
}

/// Checks the variable, and sees to it that the process does at its exit what that asks.
pub(in crate::process) fn follow_variable() -> Result<()> {
    Wish::of_process().map(drop)
}

extern "C" fn at_exit() {
    end_job(|| Ok(Report::now()));
}

/// Says or writes the `report`, once, if the process has had anything to do with overlap.
pub fn end_job(report: impl FnOnce() -> Result<Report>) {
    let ended = guarded(|| {
        let report = report()?;
        let is_empty = report.layers.is_empty() && report.groups.is_empty();
        let is_bystander = is_empty && !ledger().expects_calls.load(SeqCst);
        if is_bystander || ledger().has_ended.swap(true, SeqCst) {
            return Ok(());
        }
        match Wish::of_process()? {
            Wish::Print(form) => report.print(*form),
            Wish::Write(form, path) => {
                report.print(Form::Auto);
                report.write(*form, path)?;
            }
        }
        Ok(())
    });
    if let Err(error) = ended {
        say(&format!("te-overlap: no report: {error}\n"));
    }
}

/// For a copy of the library whose report another has taken in.
pub fn skip_ending() {
    ledger().has_ended.store(true, SeqCst);
}

/// In one write, since ranks share the stream.
fn say(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}

impl Report {
    fn whole(&self, form: Form) -> String {
        match form {
            Form::Json => self.to_json() + "\n",
            _ => self.to_text() + "\n",
        }
    }

    fn print(&self, form: Form) {
        let is_quiet = || Settings::log_from_env().is_ok_and(|level| level < LevelFilter::Warn);
        let lines = match form {
            Form::Off => return,
            Form::Auto if is_quiet() => return,
            _ if self.rank.unwrap_or(0) > 0 => self.summary_of_later_rank(),
            Form::Auto | Form::Summary => self.summary(),
            Form::Text | Form::Json => return say(&self.whole(form)),
        };
        say(&String::from_iter(
            lines.iter().map(|line| format!("te-overlap: {line}\n")),
        ));
    }

    /// Not every launcher gives ranks, and a job may be run again. So the name has the process too.
    fn write(&self, form: Form, given: &Path) -> Result<()> {
        let (rank, host, process) = (self.rank.unwrap_or(0), host_name(), std::process::id());
        let extension = given.extension().unwrap_or_default().display();
        let path = given.with_extension(format!("rank{rank}.{host}.{process}.{extension}"));
        let write = || {
            path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
            std::fs::write(&path, self.whole(form))
        };
        write().map_err(|why| Error::System(format!("writing {}: {why}", path.display())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variable_takes_words_and_files_as_people_type_them() {
        let parse = |text: &str| {
            Wish::parse(&|name| Some(if name == "HOME" { "/home/me" } else { text }.into()))
        };
        let file = |form, path: &str| Wish::Write(form, path.into());
        for (text, wish) in [
            ("", Wish::Print(Form::Auto)),
            ("0", Wish::Print(Form::Off)),
            ("True", Wish::Print(Form::Text)),
            (" 'JSON' ", Wish::Print(Form::Json)),
            ("/Logs/my run.JSON", file(Form::Json, "/Logs/my run.JSON")),
            ("\"~/report.txt\"", file(Form::Text, "/home/me/report.txt")),
        ] {
            assert_eq!(parse(text).unwrap(), wish, "{text}");
        }
        assert!(matches!(parse("a.json"), Ok(Wish::Write(_, path)) if path.is_absolute()));
        let error = parse("/logs/").unwrap_err().to_string();
        assert!(error.starts_with("TE_OVERLAP_REPORT is") && error.ends_with("file.txt"));
    }
}
