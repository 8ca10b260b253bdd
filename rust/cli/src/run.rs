//! `te-overlap run`: start a command with te-overlap ahead of Transformer Engine.

pub mod library;
pub mod search;

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::iter;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use te_overlap::{LevelFilter, Settings};

/// The runtimes of sanitizers, which refuse to start unless they are loaded first.
const SANITIZERS: [&str; 6] = [
    "libasan",
    "libhwasan",
    "liblsan",
    "libtsan",
    "libubsan",
    "libclang_rt.",
];

/// Where launchers put a process's rank, or else its host's. The Python package has the same list.
const RANK_VARIABLES: [&str; 5] = [
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "SLURM_PROCID",
    "NODE_RANK",
];

/// Run a command so that Transformer Engine uses te-overlap, in it and in its children.
#[derive(clap::Args, Debug)]
pub struct Args {
    /// The libte_overlap.so to preload [default: $TE_OVERLAP_LIBRARY, or the installed one that
    /// fits TE]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,

    /// TE's transformer_engine directory [default: the one that the command's Python would import]
    #[arg(long, value_name = "DIR")]
    te: Option<PathBuf>,

    /// Print the library and run nothing. The line is empty if te-overlap is built into TE
    #[arg(long)]
    print_library: bool,

    /// The command and its arguments
    #[arg(trailing_var_arg = true, required_unless_present = "print_library")]
    command: Vec<OsString>,
}

/// The library that TE_OVERLAP_LIBRARY names.
pub fn named_library() -> Option<PathBuf> {
    let path = env::var_os("TE_OVERLAP_LIBRARY")?;
    (!path.is_empty()).then(|| path.into())
}

/// Replaces this process with the command, so that signals and the exit status are the command's.
pub fn run(args: Args) -> Result<ExitCode> {
    let program = args.command.first().map(Path::new);
    let te = args.te.or_else(|| search::installed_te(program));
    let is_named_here = args.library.is_some();
    let named = args.library.or_else(named_library);
    let library = library::choose(te.as_deref(), named)?;
    if let (None, Some(library)) = (&te, &library) {
        eprintln!(
            "te-overlap: Transformer Engine was not found, so {} is not checked against it. \
             Pass --te DIR if the command uses it.",
            library.display()
        );
    }

    let (false, [program, arguments @ ..]) = (args.print_library, &args.command[..]) else {
        let path = library.unwrap_or_default();
        io::stdout().write_all(&[path.as_os_str().as_bytes(), b"\n"].concat())?;
        return Ok(ExitCode::SUCCESS);
    };
    let mut command = Command::new(program);
    if let Some(library) = library {
        command.env("LD_PRELOAD", preload(&library, env::var_os("LD_PRELOAD"))?);
        if is_named_here {
            command.env("TE_OVERLAP_LIBRARY", &library);
        }
        announce(&library);
    }
    // With these the Python package installs its layer, and loads the library again in a worker
    // whose launcher has replaced LD_PRELOAD.
    command.env("TE_OVERLAP_ENABLE", "1");
    if let Some(path) = python_path() {
        command.env("PYTHONPATH", path);
    }
    let error = command.args(arguments).exec();
    eprintln!("te-overlap: cannot run {}: {error}", program.display());
    // The statuses that shells give.
    Ok(ExitCode::from(match error.kind() {
        io::ErrorKind::NotFound => 127,
        _ => 126,
    }))
}

/// Prints one line, on the first rank or where the launcher has given no rank.
fn announce(library: &Path) {
    let value = |name| env::var(name).ok().filter(|text| !text.trim().is_empty());
    let rank = RANK_VARIABLES.into_iter().find_map(value);
    let is_quiet = Settings::log_from_env().is_ok_and(|level| level < LevelFilter::Warn);
    if rank.is_none_or(|rank| rank.trim() == "0") && !is_quiet {
        let (version, library) = (env!("CARGO_PKG_VERSION"), library.display());
        eprintln!("te-overlap: version {version} is on, from {library}");
    }
}

/// PYTHONPATH with the package's start-up directory first, if this program came in the package.
/// That reaches a Python which the package is not installed in.
fn python_path() -> Option<OsString> {
    // te_overlap/bin/te-overlap
    let program = env::current_exe().ok()?;
    let startup = program.ancestors().nth(2)?.join("_startup");
    let others = env::var_os("PYTHONPATH").filter(|others| !others.is_empty());
    let others = others.iter().flat_map(env::split_paths);
    let joined = env::join_paths(iter::once(startup.clone()).chain(others));
    joined.ok().filter(|_| startup.is_dir())
}

/// LD_PRELOAD with `library` ahead of all but sanitizers, because the first definition of a symbol wins.
fn preload(library: &Path, others: Option<OsString>) -> Result<OsString> {
    let is_separator = |byte: &u8| b" :".contains(byte);
    let (ours, others) = (library.as_os_str().as_bytes(), others.unwrap_or_default());
    ensure!(
        !ours.iter().any(is_separator),
        "LD_PRELOAD cannot hold a path with a space or a colon: {}. Copy the library elsewhere and \
         pass --library, or call te_overlap.enable() in Python.",
        library.display()
    );
    let mut list = Vec::from_iter(iter::once(ours).chain(others.as_bytes().split(is_separator)));
    list.retain(|entry| !entry.is_empty());
    list.sort_by_key(|entry| {
        let file = entry.rsplit(|&it| it == b'/').next().unwrap_or(entry);
        !SANITIZERS.iter().any(|it| file.starts_with(it.as_bytes()))
    });
    Ok(OsString::from_vec(list.join(&b':')))
}
