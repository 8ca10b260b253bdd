//! Finds the Transformer Engine that a command would import.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// `find_spec` does not import TE, which takes seconds and needs CUDA's libraries.
const QUESTION: &str =
    "import importlib.util as u; print(u.find_spec('transformer_engine').origin)";

/// TE's package directory, according to the command's own Python, then `python3`, then the
/// environment that this program is installed in.
pub fn installed_te(program: Option<&Path>) -> Option<PathBuf> {
    program
        .and_then(python_of)
        .and_then(|python| ask(&python))
        .or_else(|| ask(Path::new("python3")))
        .or_else(|| {
            // site-packages/te_overlap/bin/te-overlap
            let program = env::current_exe().ok()?;
            let te = program.ancestors().nth(3)?.join("transformer_engine");
            te.join("__init__.py").is_file().then_some(te)
        })
}

fn ask(python: &Path) -> Option<PathBuf> {
    let mut command = Command::new(python);
    // A sanitizer's runtime would have it end with a report of leaks.
    command.env_remove("LD_PRELOAD");
    let answer = command.args(["-c", QUESTION]).stdin(Stdio::null()).output();
    let answer = answer.ok().filter(|answer| answer.status.success())?;
    // Start-up hooks may print lines of their own first.
    let mut lines = answer.stdout.trim_ascii_end().rsplit(|&it| it == b'\n');
    let file = Path::new(OsStr::from_bytes(lines.next()?));
    file.parent().filter(|_| file.is_file()).map(Path::to_owned)
}

/// `program` if it is Python, or the Python on its `#!` line, as torchrun has.
fn python_of(program: &Path) -> Option<PathBuf> {
    let is_python =
        |path: &Path| (path.file_name()).is_some_and(|it| it.as_bytes().starts_with(b"python"));
    if is_python(program) {
        return Some(program.to_owned());
    }
    let script = if program.components().count() > 1 {
        program.to_owned()
    } else {
        env::split_paths(&env::var_os("PATH")?)
            .map(|directory| directory.join(program))
            .find(|path| path.is_file())?
    };
    let start = File::open(script).ok()?.take(4096);
    let line = BufReader::new(start).lines().next()?.ok()?;
    let mut words = line.strip_prefix("#!")?.split_whitespace().map(Path::new);
    words.find(|word| is_python(word)).map(Path::to_owned)
}
