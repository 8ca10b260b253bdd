//! Libraries that are found at run time.

use std::mem::ManuallyDrop;

use libloading::os::unix::Library as Handle;

use crate::error::{Error, Result};

/// A library that stays loaded until the process ends.
pub struct Library {
    handle: ManuallyDrop<Handle>,
    name: &'static str,
}

/// Loads one of NVIDIA's libraries. The error is the loader's message.
fn open(file: &str) -> Result<Handle, String> {
    // SAFETY: the initialisers of NVIDIA's libraries are sound.
    unsafe { Handle::new(file) }.map_err(|error| {
        std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
    })
}

impl Library {
    /// Loads exactly `file`, whatever else the process holds. The error is the loader's message.
    pub fn load(name: &'static str, file: &str) -> Result<Self, String> {
        let handle = ManuallyDrop::new(open(file)?);
        Ok(Self { handle, name })
    }

    /// Takes the library in the process that defines `probe`, or else loads the first of `files`
    /// that it can. The error names the package `install`.
    pub fn find(name: &'static str, probe: &str, files: &[&str], install: &str) -> Result<Self> {
        Self::find_suitable(name, probe, files, install, Ok)
    }

    /// As [`find`](Self::find), returning what `take` makes of a library. It passes over each for which
    /// `take` gives a reason to.
    pub(crate) fn find_suitable<T>(
        name: &'static str,
        probe: &str,
        files: &[&str],
        install: &str,
        take: impl Fn(Self) -> Result<T, String>,
    ) -> Result<T> {
        let mut causes = Vec::new();
        let opened = std::iter::once(Ok(Handle::this())).chain(files.iter().map(|file| open(file)));
        for handle in opened {
            match handle.and_then(|it| Self::defining(name, probe, it).map(&take).transpose()) {
                Ok(Some(taken)) => return Ok(taken),
                Ok(None) => {}
                Err(cause) => causes.push(cause),
            }
        }
        Err(Error::Unavailable(format!(
            "{name} is not to be found ({}); install {install} and put it on LD_LIBRARY_PATH",
            causes.join("; ")
        )))
    }

    /// Of the libraries that `user` is linked against, the one that defines `probe`. `None` unless
    /// `user` is loaded. A process may hold two major versions of a library, and a search of the
    /// whole process finds whichever came first.
    pub fn linked_by(user: &str, name: &'static str, probe: &str) -> Option<Self> {
        // SAFETY: nothing is loaded, so no initialiser runs.
        let handle = unsafe { Handle::open(Some(user), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        Self::defining(name, probe, handle.ok()?)
    }

    fn defining(name: &'static str, probe: &str, handle: Handle) -> Option<Self> {
        // SAFETY: only the symbol's presence is used.
        unsafe { handle.get::<*const ()>(probe.as_bytes()) }.ok()?;
        let handle = ManuallyDrop::new(handle);
        Some(Self { handle, name })
    }

    /// Looks up a function.
    ///
    /// # Safety
    /// `F` must be its type.
    pub unsafe fn get<F: Copy>(&self, symbol: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let found = unsafe { self.handle.get::<F>(symbol.as_bytes()) };
        let missing =
            |_| Error::Unavailable(format!("{} is too old: it lacks {symbol}", self.name));
        found.map(|symbol| *symbol).map_err(missing)
    }
}

/// Declares a struct of a library's functions under their C names, with a private `bind(&Library)`.
/// Whoever uses it vouches for the signatures.
#[macro_export]
macro_rules! functions {
    ($visibility:vis struct $table:ident {
        $(fn $name:ident($($argument:ty),* $(,)?) -> $result:ty;)+
    }) => {
        #[allow(non_snake_case, clippy::type_complexity)]
        $visibility struct $table {
            $($visibility $name: unsafe extern "C" fn($($argument),*) -> $result,)+
        }

        impl $table {
            fn bind(library: &$crate::Library) -> $crate::Result<Self> {
                // SAFETY: the declarations repeat the library's header.
                Ok(unsafe { Self { $($name: library.get(stringify!($name))?,)+ } })
            }
        }
    };
}

#[cfg(test)]
pub(crate) mod tests;
