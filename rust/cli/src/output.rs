//! Tables, progress and the exit status.

use std::io::{self, Write};
use std::process::ExitCode;

pub use te_overlap_bench::progress;

/// A subcommand's exit status, or the error that stopped it.
pub type Outcome = anyhow::Result<ExitCode>;

/// A line of a [`table`], from anything that can be displayed.
macro_rules! row {
    ($($cell:expr),+) => { [$($cell.to_string()),+] };
}
pub(crate) use row;

/// Lines of cells in aligned columns.
pub fn table<const N: usize>(lines: impl IntoIterator<Item = [String; N]>) -> String {
    let lines: Vec<_> = lines.into_iter().collect();
    let widest = |column: usize| lines.iter().map(|it| it[column].chars().count()).max();
    let widths: [_; N] = std::array::from_fn(|column| widest(column).unwrap_or(0));
    let aligned = |line: &[String; N]| {
        let cells = line.iter().zip(widths);
        let text: String = cells.map(|(it, width)| format!("{it:width$}  ")).collect();
        format!("{}\n", text.trim_end())
    };
    lines.iter().map(aligned).collect()
}

/// Breaks `text` between words into lines of about `width`.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < width => line.extend([" ", word]),
            _ => lines.push(word.into()),
        }
    }
    lines
}

/// Prints results. A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}

/// Prints a test's last line, and gives its exit status.
pub fn verdict(passed: bool, detail: &str) -> Outcome {
    let word = if passed { "Passed" } else { "FAILED" };
    print(&format!("\n{word}{detail}.\n"))?;
    Ok(ExitCode::from(u8::from(!passed)))
}
