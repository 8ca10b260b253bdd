//! What `te_overlap.torch` needs besides `matmul.h`. No header declares it, as the package and its
//! library always have one version.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::time::Duration;

use te_overlap::comm_gemm::Pattern;

use crate::bootstrap::ReleaseCache;
use crate::matrix::CMatrix;
use crate::status::{Status, entry};
use crate::{Group, required};

const PATTERNS: [Pattern; 3] = [
    Pattern::AllGather,
    Pattern::ReduceScatter,
    Pattern::AllReduce,
];

/// The operation at index `pattern` of [`PATTERNS`]. This rank's product gets its `bias`, if it has
/// one. The ranks must agree on `note` too.
///
/// # Safety
/// As [`crate::nvte_overlap_all_gather_matmul`], and `note` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvte_overlap_private_matmul(
    group: Option<&Group>,
    pattern: c_int,
    a: Option<&CMatrix>,
    b: Option<&CMatrix>,
    d: Option<&CMatrix>,
    gathered: Option<&CMatrix>,
    bias: Option<&CMatrix>,
    note: *const c_char,
    stream: *mut c_void,
) -> Status {
    entry("te_overlap.torch", || {
        let pattern = *required(
            "the operation",
            PATTERNS.get(pattern.cast_unsigned() as usize),
        )?;
        // SAFETY: the caller's promise is passed on.
        unsafe {
            let note = CStr::from_ptr(note).to_string_lossy();
            required("group", group)?.run(pattern, [a, b, d, gathered, bias], &note, stream)
        }
    })
}

/// Counts `calls` that the package has refused, the last for `reason`.
///
/// # Safety
/// `reason` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvte_overlap_private_group_refused(
    group: &Group,
    calls: u64,
    reason: *const c_char,
) -> Status {
    // SAFETY: the caller vouches for it.
    let reason = unsafe { CStr::from_ptr(reason) }.to_string_lossy();
    entry("te_overlap.torch", || {
        group.engine.count_refused(calls, &reason);
        Ok(())
    })
}

/// Tells the group its process group's timeout, unless that is 0, and how to have PyTorch give back
/// cached memory.
///
/// # Safety
/// `release_cache` must last as long as the group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvte_overlap_private_group_configure(
    group: &Group,
    timeout_ms: u64,
    release_cache: ReleaseCache,
) -> Status {
    entry("te_overlap.torch", || {
        if timeout_ms > 0 {
            let timeout = Duration::from_millis(timeout_ms);
            group.engine.group().follow_job_timeout(timeout);
        }
        group.release_cache.get_or_init(|| release_cache);
        Ok(())
    })
}
