//! The binding of NVRTC. It takes the one in the process, which TE always loads, unless the driver
//! could not run its code.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;

use crate::cuda::driver;
use crate::error::{Error, Result};
use crate::functions;
use crate::kernel::Source;
use crate::library::Library;

const FILES: [&str; 4] = [
    "libnvrtc.so.13",
    "libnvrtc.so.12",
    "libnvrtc.so",
    "/usr/local/cuda/lib64/libnvrtc.so",
];

type Status = c_int;
type RawProgram = *mut c_void;
type Getter<T> = unsafe extern "C" fn(RawProgram, *mut T) -> Status;
type Strings = *const *const c_char;

functions! {
    struct Functions {
        fn nvrtcGetErrorString(Status) -> *const c_char;
        fn nvrtcVersion(*mut c_int, *mut c_int) -> Status;
        fn nvrtcGetNumSupportedArchs(*mut c_int) -> Status;
        fn nvrtcGetSupportedArchs(*mut c_int) -> Status;
        fn nvrtcCreateProgram(
            *mut RawProgram, *const c_char, *const c_char, c_int, Strings, Strings,
        ) -> Status;
        fn nvrtcCompileProgram(RawProgram, c_int, Strings) -> Status;
        fn nvrtcGetProgramLogSize(RawProgram, *mut usize) -> Status;
        fn nvrtcGetProgramLog(RawProgram, *mut u8) -> Status;
        fn nvrtcGetCUBINSize(RawProgram, *mut usize) -> Status;
        fn nvrtcGetCUBIN(RawProgram, *mut u8) -> Status;
        fn nvrtcGetPTXSize(RawProgram, *mut usize) -> Status;
        fn nvrtcGetPTX(RawProgram, *mut u8) -> Status;
        fn nvrtcDestroyProgram(*mut RawProgram) -> Status;
    }
}

/// Everything that NVRTC is given to compile.
#[derive(Clone)]
pub(super) struct Input {
    pub source: Source,
    pub headers: Vec<Source>,
    /// The value of `--gpu-architecture`: `sm_90` for machine code, or `compute_90` for PTX.
    pub target: String,
    /// Further options.
    pub options: Vec<String>,
}

pub(super) struct Nvrtc {
    api: Functions,
    /// Such as `13.0`.
    pub version: String,
}

impl Nvrtc {
    pub fn load() -> Result<Self> {
        Self::find(&FILES, driver::start().ok())
    }

    /// `driver` is the driver's CUDA version, such as 12080, if there is a driver.
    fn find(files: &[&str], driver: Option<c_int>) -> Result<Self> {
        let (probe, package) = ("nvrtcCreateProgram", "nvidia-cuda-nvrtc");
        let bind = |library| Self::bind(&library, driver);
        // There is a GPU, so NVRTC's absence must not pass for that of CUDA.
        Library::find_suitable("NVRTC", probe, files, package, bind)
            .map_err(|error| Error::System(error.to_string()))
    }

    /// A driver loads no code from a later major version of CUDA than its own. The toolkit's stub of
    /// NVRTC has every function, and tells no version.
    fn bind(library: &Library, driver: Option<c_int>) -> Result<Self, String> {
        let api = Functions::bind(library).map_err(|error| error.to_string())?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the outputs are integers.
        let status = unsafe { (api.nvrtcVersion)(&mut major, &mut minor) };
        let version = format!("{major}.{minor}");
        match driver.map(|version| version / 1000) {
            _ if status != 0 || major == 0 => Err("one that was found is a stub".into()),
            Some(driver) if major > driver => Err(format!(
                "a driver for CUDA {driver} cannot run the code of NVRTC {version}"
            )),
            _ => Ok(Self { api, version }),
        }
    }

    /// The compute capabilities that it can compile for.
    pub fn capabilities(&self) -> Result<Vec<u32>> {
        let mut count = 0;
        // SAFETY: the output is an integer.
        self.check(unsafe { (self.api.nvrtcGetNumSupportedArchs)(&mut count) })?;
        let mut capabilities = vec![0; count.unsigned_abs() as usize];
        // SAFETY: the output has the length that NVRTC asks for.
        self.check(unsafe { (self.api.nvrtcGetSupportedArchs)(capabilities.as_mut_ptr()) })?;
        Ok(capabilities.into_iter().map(c_int::unsigned_abs).collect())
    }

    /// A cubin, or PTX that ends with a 0, and the compiler's messages. An error has them too.
    pub fn compile(&self, input: &Input) -> Result<(Vec<u8>, String)> {
        let (api, Input { source, target, .. }) = (&self.api, input);
        let common = ["--std=c++17".into(), format!("--gpu-architecture={target}")];
        let (_options, options) = c_strings(input.options.iter().chain(&common))?;
        let files = || [source].into_iter().chain(&input.headers);
        let (_texts, texts) = c_strings(files().map(|file| file.text))?;
        let (_names, names) = c_strings(files().map(|file| file.name))?;
        let count = |length: usize| c_int::try_from(length).unwrap_or(c_int::MAX);
        let (mut raw, headers) = (null_mut(), count(input.headers.len()));
        // SAFETY: after the source both lists have so many headers, and NVRTC copies the strings.
        self.check(unsafe {
            let (bodies, includes) = (texts[1..].as_ptr(), names[1..].as_ptr());
            (api.nvrtcCreateProgram)(&mut raw, texts[0], names[0], headers, bodies, includes)
        })?;
        // SAFETY: that will be the program's last use.
        let _program = scopeguard::guard(raw, |mut raw| unsafe {
            (api.nvrtcDestroyProgram)(&mut raw);
        });
        // SAFETY: the program is valid, and there are that many options.
        let status =
            unsafe { (api.nvrtcCompileProgram)(raw, count(options.len()), options.as_ptr()) };
        // One of the results, through NVRTC's pair of functions for it.
        let output = |get_size: Getter<usize>, get: Getter<u8>| {
            let mut size = 0;
            // SAFETY: the program is valid, and the output is an integer.
            self.check(unsafe { get_size(raw, &mut size) })?;
            let mut bytes = vec![0; size];
            // SAFETY: the output has the size that NVRTC asks for.
            self.check(unsafe { get(raw, bytes.as_mut_ptr()) })?;
            Ok(bytes)
        };
        let log = output(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)?;
        let log = String::from_utf8_lossy(&log);
        let (file, messages) = (source.name, log.trim_end_matches(['\0', '\n']));
        self.check(status).map_err(|error| {
            Error::System(format!(
                "{file} could not be compiled for {target}: {error}: {messages}"
            ))
        })?;
        let image = match target.starts_with("compute_") {
            true => output(api.nvrtcGetPTXSize, api.nvrtcGetPTX)?,
            false => output(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)?,
        };
        Ok((image, messages.into()))
    }

    fn check(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NVRTC returns a static string for any status.
        let name = unsafe { CStr::from_ptr((self.api.nvrtcGetErrorString)(status)) };
        Err(Error::System(name.to_string_lossy().into()))
    }
}

/// C strings, and an array that points to them for as long as they are kept.
fn c_strings(
    texts: impl Iterator<Item = impl AsRef<str>>,
) -> Result<(Vec<CString>, Vec<*const c_char>)> {
    let strings: Result<Vec<_>, _> = texts.map(|text| CString::new(text.as_ref())).collect();
    let strings = strings.map_err(|_| Error::Invalid("a kernel's text holds a 0".into()))?;
    let pointers = strings.iter().map(|string| string.as_ptr()).collect();
    Ok((strings, pointers))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::library::tests::Shelf;

    #[test]
    fn a_stub_and_a_version_past_the_drivers_are_passed_over() {
        let shelf = Shelf::new();
        let nvrtc = |major: u32, status: u32| {
            let source = format!(
                "int nvrtcVersion(int *major, int *minor) {{ *major = {major}; return {status}; }}"
            );
            let others = "GetErrorString GetNumSupportedArchs GetSupportedArchs CreateProgram \
                CompileProgram GetProgramLogSize GetProgramLog GetCUBINSize GetCUBIN GetPTXSize \
                GetPTX DestroyProgram";
            let others = others
                .split(' ')
                .map(|name| format!("void nvrtc{name}(void) {{}}"));
            let source = source + &String::from_iter(others);
            shelf.build(&format!("libcompiler.so.{major}"), &source, &[])
        };
        let files = [nvrtc(0, 1), nvrtc(13, 0), nvrtc(12, 0)];
        let files = files.each_ref().map(String::as_str);
        let version = |files, driver| Nvrtc::find(files, Some(driver)).map(|it| it.version);
        assert_eq!(version(&files, 13000), Ok("13.0".into()));
        assert_eq!(version(&files, 12080), Ok("12.0".into()));
        let error = version(&files[1..2], 12080).unwrap_err().to_string();
        assert!(
            error.contains("CUDA 12 cannot run the code of NVRTC 13.0"),
            "{error}"
        );
    }
}
