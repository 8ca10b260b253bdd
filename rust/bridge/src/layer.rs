//! The library's own copy of the Python layer.
//!
//! TE's modules give wrong gradients for frozen weights and delayed wgrads unless the layer corrects
//! their use of overlap. So it comes with the library, however that got into the process.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use te_overlap::process::guarded;
use te_overlap::{Error, Result};

macro_rules! files {
    ($($path:literal),* $(,)?) => {
        [$(($path, include_str!(concat!("../../../python/te_overlap/", $path)))),*]
    };
}

/// The first is the installer, which imports the others.
const FILES: [(&str, &str); 22] = files![
    "_layer/embedded.py",
    "_job.py",
    "_library.py",
    "_linker.py",
    "_monitoring.py",
    "_settings.py",
    "_layer/__init__.py",
    "_layer/block_fp8.py",
    "_layer/buffers.py",
    "_layer/decisions.py",
    "_layer/fusible.py",
    "_layer/guard.py",
    "_layer/linear/__init__.py",
    "_layer/linear/kinds.py",
    "_layer/linear/megatron.py",
    "_layer/linear/moves.py",
    "_layer/linear/native.py",
    "_layer/linear/passes.py",
    "_layer/linear/te.py",
    "_layer/modules.py",
    "_layer/recognition.py",
    "_layer/rules.py",
];

/// Python source that installs the layer, once. JSON's strings and maps are Python's too.
static PROGRAM: LazyLock<CString> = LazyLock::new(|| {
    let [(_, importer), modules @ ..] = FILES;
    let sources = serde_json::Value::from_iter(modules);
    CString::new(format!("{importer}\ninstall({sources})\n")).expect("source has no NUL")
});

/// For the Python package, which runs it as soon as TE has been imported.
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_private_layer() -> *const c_char {
    PROGRAM.as_ptr()
}

/// Not a `Once`: a thread that waited for one could hold the GIL that the installer needs.
static INSTALLED: AtomicBool = AtomicBool::new(false);

/// Whether the process is one of TE's PyTorch, in which the layer has been installed.
pub(crate) fn is_layer_installed() -> bool {
    INSTALLED.load(Relaxed)
}

/// Installs the layer, unless that has been done. It needs a thread of Python's, and one that has
/// imported TE's PyTorch. After an error, the next call tries again.
pub(crate) fn install_layer() -> Result<()> {
    if is_layer_installed() {
        return Ok(());
    }
    guarded(|| {
        if let Some(python) = Python::of_this_thread()
            && python.has_imported(c"transformer_engine.pytorch")
        {
            python.run(&PROGRAM)?;
            INSTALLED.store(true, Relaxed);
        }
        Ok(())
    })
}

type Object = *mut c_void;

/// The functions of the interpreter in the process, on a thread that it knows.
struct Python {
    lock: unsafe extern "C" fn() -> c_int,
    unlock: unsafe extern "C" fn(c_int),
    modules: unsafe extern "C" fn() -> Object,
    get_item: unsafe extern "C" fn(Object, *const c_char) -> Object,
    new_dict: unsafe extern "C" fn() -> Object,
    run_string: unsafe extern "C" fn(*const c_char, c_int, Object, Object) -> Object,
    fetch_error: unsafe extern "C" fn(*mut Object, *mut Object, *mut Object),
    to_str: unsafe extern "C" fn(Object) -> Object,
    as_utf8: unsafe extern "C" fn(Object) -> *const c_char,
    release: unsafe extern "C" fn(Object),
}

impl Python {
    fn of_this_thread() -> Option<Self> {
        let process = libloading::os::unix::Library::this();
        macro_rules! find {
            ($name:literal) => {
                // SAFETY: each field has its function's type in Python's C API.
                *unsafe { process.get($name) }.ok()?
            };
        }
        let thread_state: unsafe extern "C" fn() -> Object =
            find!(b"PyGILState_GetThisThreadState");
        let python = Self {
            lock: find!(b"PyGILState_Ensure"),
            unlock: find!(b"PyGILState_Release"),
            modules: find!(b"PyImport_GetModuleDict"),
            get_item: find!(b"PyDict_GetItemString"),
            new_dict: find!(b"PyDict_New"),
            run_string: find!(b"PyRun_String"),
            fetch_error: find!(b"PyErr_Fetch"),
            to_str: find!(b"PyObject_Str"),
            as_utf8: find!(b"PyUnicode_AsUTF8"),
            release: find!(b"Py_DecRef"),
        };
        // SAFETY: it needs no lock, and gives null also while there is no interpreter.
        (!unsafe { thread_state() }.is_null()).then_some(python)
    }

    fn has_imported(&self, module: &CStr) -> bool {
        // SAFETY: the GIL is held throughout, and both references are borrowed.
        unsafe {
            let held = (self.lock)();
            let found = (self.get_item)((self.modules)(), module.as_ptr());
            (self.unlock)(held);
            !found.is_null()
        }
    }

    /// Runs statements in a namespace of their own. An exception becomes an error with its text.
    fn run(&self, program: &CStr) -> Result<()> {
        const FILE_INPUT: c_int = 257;
        let [mut kind, mut error, mut traceback, mut text] = [std::ptr::null_mut(); 4];
        // SAFETY: the lock is held throughout. Each object is a new reference or null, and is released
        // once. `PyObject_Str` takes null, and `as_utf8` gets none.
        unsafe {
            let held = (self.lock)();
            let names = (self.new_dict)();
            let result = match names.is_null() {
                true => names,
                false => (self.run_string)(program.as_ptr(), FILE_INPUT, names, names),
            };
            let mut outcome = Ok(());
            if result.is_null() {
                (self.fetch_error)(&mut kind, &mut error, &mut traceback);
                text = (self.to_str)(error);
                let bytes = text.as_mut().and_then(|text| (self.as_utf8)(text).as_ref());
                let cause = bytes.map(|start| CStr::from_ptr(start).to_string_lossy());
                outcome = Err(Error::System(cause.unwrap_or_default().into()));
            }
            for object in [text, traceback, error, kind, result, names] {
                (self.release)(object);
            }
            (self.unlock)(held);
            outcome
        }
    }
}
