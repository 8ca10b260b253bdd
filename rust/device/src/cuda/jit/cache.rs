//! Compiled code on disk. It only saves time, so whatever goes wrong with it counts as a miss.
//!
//! An entry is a file that is named by a hash of its key:
//!
//! ```text
//! | checksum of the rest, 8 bytes | the key's length, 8 bytes | key | value |
//! ```
//!
//! It is written under another name and then renamed, so any number of processes can fill the cache
//! at once with no lock. The checksum catches what a crash or a network file system leaves behind,
//! and the whole key is compared, so no collision of hashes can give the wrong code.

use std::ffi::OsString;
use std::fs::{DirBuilder, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use tempfile::NamedTempFile;

/// Far above any kernel's size. No more than this is read of a file.
const MAX_ENTRY_BYTES: u64 = 64 << 20;

/// A directory of entries.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Cache(PathBuf);

/// Another release of Rust may hash differently, and then only has entries of its own.
fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

/// What comes between an entry's checksum and its value.
fn header(key: &str) -> Vec<u8> {
    [&(key.len() as u64).to_le_bytes(), key.as_bytes()].concat()
}

impl Cache {
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self(directory.into())
    }

    /// `TE_OVERLAP_CACHE_DIR`, or else `te-overlap` in `XDG_CACHE_HOME` or in `~/.cache`. `None` if
    /// there is no home either.
    pub fn from_env() -> Option<Self> {
        Self::locate(|name| std::env::var_os(name))
    }

    fn locate(variable: impl Fn(&str) -> Option<OsString>) -> Option<Self> {
        let path = |name| {
            let value = variable(name)?;
            let path: PathBuf = value
                .to_str()
                .map_or((&value).into(), |text| text.trim().into());
            Some(path).filter(|path| !path.as_os_str().is_empty())
        };
        let home = path("HOME");
        // A Dockerfile or a job's manifest leaves a `~` as it is.
        let expanded = |path: PathBuf| match path.strip_prefix("~") {
            Ok(rest) => Some(home.as_ref()?.join(rest)),
            Err(_) => Some(path),
        };
        if let Some(chosen) = path("TE_OVERLAP_CACHE_DIR") {
            return expanded(chosen).map(Self::new);
        }
        // The XDG specification has a relative path ignored.
        let xdg = (path("XDG_CACHE_HOME").and_then(expanded)).filter(|path| path.is_absolute());
        let caches = xdg.or_else(|| Some(home?.join(".cache")))?;
        Some(Self::new(caches.join("te-overlap")))
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        let path = self.path(key);
        let note = |error: &io::Error| log::debug!("not using {}: {error}", path.display());
        self.read(key).inspect_err(note).ok()
    }

    /// Replaces whatever the entry held.
    pub fn put(&self, key: &str, value: &[u8]) {
        if let Err(error) = self.write(key, value) {
            log::info!(
                "compiled kernels cannot be kept in {} ({error}); set TE_OVERLAP_CACHE_DIR",
                self.0.display()
            );
        }
    }

    fn path(&self, key: &str) -> PathBuf {
        self.0.join(format!("{:016x}.kernel", hash(key.as_bytes())))
    }

    fn read(&self, key: &str) -> io::Result<Vec<u8>> {
        // Opening a pipe of that name must not wait for a writer.
        let mut options = File::options();
        let file = (options.read(true).custom_flags(libc::O_NONBLOCK)).open(self.path(key))?;
        // The value is code that will run. Root's is trusted, as in a container's image.
        let metadata = file.metadata()?;
        let owners = [0, nix::unistd::geteuid().as_raw()];
        let is_private = owners.contains(&metadata.uid()) && metadata.mode() & 0o022 == 0;
        if !(metadata.is_file() && is_private) {
            let cause = "it is no file that only this user can write";
            return Err(io::Error::other(cause));
        }
        let mut entry = Vec::new();
        file.take(MAX_ENTRY_BYTES).read_to_end(&mut entry)?;
        let value = entry
            .split_first_chunk()
            .filter(|&(&checksum, rest)| u64::from_le_bytes(checksum) == hash(rest))
            .and_then(|(_, rest)| rest.strip_prefix(header(key).as_slice()));
        value
            .map(<[u8]>::to_vec)
            .ok_or_else(|| io::Error::other("it is damaged"))
    }

    fn write(&self, key: &str, value: &[u8]) -> io::Result<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.0)?;
        let rest = [&header(key), value].concat();
        // It has mode 0600, and is removed unless it gets its final name.
        let mut file = NamedTempFile::new_in(&self.0)?;
        file.write_all(&hash(&rest).to_le_bytes())?;
        file.write_all(&rest)?;
        file.persist(self.path(key))?;
        Ok(())
    }
}

#[cfg(test)]
mod tests;
