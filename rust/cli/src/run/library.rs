//! Chooses the libte_overlap.so for an installed Transformer Engine.
//!
//! A library built for another layout of TE's classes would link and then corrupt memory. So a
//! prebuilt library goes only with the very declarations it was compiled against, and every library
//! must have the same constructors as TE, which differ between layouts and in MPI builds.

use std::collections::BTreeSet;
use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use itertools::Itertools;
use object::{Object, ObjectSymbol, ReadCache};

/// The [`fingerprint`] of each known header and its directory in the wheel, newest first.
const PREBUILT: [(u64, &str); 2] = [
    (0xdd57_3513_3477_4f33, "layout-b"), // TE 2.17 to 2.21
    (0xf297_80ff_52e9_8b64, "layout-a"), // TE 2.9 to 2.16
];
const HEADER: &str = "common/include/transformer_engine/comm_gemm_overlap.h";
const CORE_CONSTRUCTOR: &str = "_ZN18transformer_engine15CommOverlapCoreC2E";
const OUR_SYMBOL: &str = "nvte_overlap_calls";

/// Why there is no library to preload, and the remedy if it is known.
#[derive(Debug, thiserror::Error)]
#[error("{0}{remedy}", remedy = .1.as_ref().map_or(String::new(), |remedy| format!(". {remedy}")))]
pub struct NoLibrary(pub String, pub Option<String>);

impl From<String> for NoLibrary {
    fn from(cause: String) -> Self {
        Self(cause, None)
    }
}

/// The absolute path of the library to preload for the TE package in `te`, or `None` if te-overlap
/// is built into that TE. `named` is the user's own choice, which is checked too.
pub fn choose(te: Option<&Path>, named: Option<PathBuf>) -> Result<Option<PathBuf>, NoLibrary> {
    let theirs = te.map(|te| Exports::of(&core_library(te)?)).transpose()?;
    let library = match named {
        Some(library) => library,
        None if theirs.as_ref().is_some_and(|te| te.has_te_overlap) => return Ok(None),
        None => installed(te)?,
    };
    let ours = Exports::of(&library)?;
    let name = library.display();
    if !ours.has_te_overlap {
        return Err(format!("{name} is not te-overlap's library, libte_overlap.so").into());
    }
    if let Some((te, theirs)) = te.zip(theirs)
        && theirs.constructors != ours.constructors
    {
        let difference = match (theirs.uses_mpi(), ours.uses_mpi()) {
            (true, false) => "that TE was built with MPI and the library was not",
            (false, true) => "the library was built with MPI and that TE was not",
            _ => "it was built for another release",
        };
        let (remedy, te) = (Some(remedy(te, theirs.uses_mpi())), te.display());
        let cause = format!("{name} does not fit the Transformer Engine in {te}: {difference}");
        return Err(NoLibrary(cause, remedy));
    }
    let absolute = std::path::absolute(&library).map_err(|error| unreadable(&library, error))?;
    Ok(Some(absolute))
}

fn remedy(te: &Path, mpi: bool) -> String {
    format!(
        "Build a library for it in te-overlap's source tree (cmake -B build \
         -DTE_OVERLAP_TE_DIR={}{} && cmake --build build), and name build/libte_overlap.so in \
         --library or TE_OVERLAP_LIBRARY.",
        te.display(),
        if mpi { " -DTE_OVERLAP_MPI=ON" } else { "" }
    )
}

fn unreadable(path: &Path, error: impl std::fmt::Display) -> String {
    format!("cannot read {}: {error}", path.display())
}

/// Where wheels, source installs and editable installs keep TE's library.
fn core_library(te: &Path) -> Result<PathBuf, String> {
    let file = "libtransformer_engine.so";
    let paths = ["wheel_lib", ".", ".."].map(|directory| te.join(directory).join(file));
    let (found, te) = (paths.into_iter().find(|path| path.is_file()), te.display());
    found.ok_or_else(|| format!("{te} is not an installed Transformer Engine: it has no {file}"))
}

/// The library installed with this program: the wheel's for this TE, or else CMake's.
fn installed(te: Option<&Path>) -> Result<PathBuf, NoLibrary> {
    let program = env::current_exe().map_err(|it| format!("cannot find this program: {it}"))?;
    let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
    let header = te.map(|te| fs::read_to_string(te.join(HEADER)).unwrap_or_default());
    let wanted = header.as_deref().map(fingerprint);
    let found = PREBUILT
        .iter()
        .filter(|(known, _)| wanted.is_none_or(|wanted| wanted == *known))
        .map(|(_, directory)| prefix.join("lib").join(directory))
        .chain(["lib", "lib64"].map(|directory| prefix.join(directory)))
        .map(|directory| directory.join("libte_overlap.so"))
        .find(|library| library.is_file());
    let prefix = prefix.display();
    let Some(te) = te else {
        let cause = format!("there is no libte_overlap.so under {prefix}");
        let remedy =
            "Install te-overlap with pip, or name a library in --library or TE_OVERLAP_LIBRARY.";
        return found.ok_or(NoLibrary(cause, Some(remedy.into())));
    };
    let (build, te) = (remedy(te, false), te.display());
    let cause = format!("no library under {prefix} fits the Transformer Engine in {te}");
    let remedy = format!("The pip package has libraries for TE 2.9 to 2.21. {build}");
    found.ok_or(NoLibrary(cause, Some(remedy)))
}

/// The FNV-1a hash of a header without its comments and white space.
fn fingerprint(header: &str) -> u64 {
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    let mut rest = header;
    while let Some(next) = rest.chars().next() {
        let comment = [("//", "\n"), ("/*", "*/")]
            .into_iter()
            .find_map(|(start, end)| Some((rest.strip_prefix(start)?, end)));
        if let Some((text, end)) = comment {
            rest = text.split_once(end).map_or("", |(_, after)| after);
            continue;
        }
        if !next.is_whitespace() {
            hash = (hash ^ u64::from(next)).wrapping_mul(0x100_0000_01b3);
        }
        rest = &rest[next.len_utf8()..];
    }
    hash
}

/// What a shared library's symbols say about its overlap classes.
struct Exports {
    constructors: BTreeSet<String>,
    has_te_overlap: bool,
}

impl Exports {
    fn of(library: &Path) -> Result<Self, String> {
        // TE's library is hundreds of megabytes, and this reads only its tables.
        let file = ReadCache::new(File::open(library).map_err(|error| unreadable(library, error))?);
        let elf = object::File::parse(&file).map_err(|error| unreadable(library, error))?;
        let defined = elf.dynamic_symbols().filter(|it| !it.is_undefined());
        let names = Vec::from_iter(defined.filter_map(|symbol| symbol.name().ok()));
        let parameters = (names.iter()).filter_map(|it| it.strip_prefix(CORE_CONSTRUCTOR));
        Ok(Self {
            // Inline constructors are exported or not at the compiler's choice.
            constructors: parameters.filter(|it| *it != "v").map_into().collect(),
            has_te_overlap: names.contains(&OUR_SYMBOL),
        })
    }

    /// Without MPI, the callbacks name a group with a `const char *`.
    fn uses_mpi(&self) -> bool {
        let has = |text| self.constructors.iter().any(|name| name.contains(text));
        has("function") && !has("PKc")
    }
}

#[cfg(test)]
mod tests {
    use super::fingerprint;

    #[test]
    fn only_declarations_count_in_a_fingerprint() {
        let plain = fingerprint("class A{int x;int y;};");
        let commented =
            "/* © 2026\n // */ class A {\n  int x;  // one /* two\n  int y;\n};  // end";
        assert_eq!(fingerprint(commented), plain);
        assert_ne!(fingerprint("class A{int y;int x;};"), plain);
    }
}
