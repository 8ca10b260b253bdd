//! What `te_overlap.torch` needs besides `matmul.h`. No header declares it, as the package and its
//! library always have one version.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::time::Duration;

use te_overlap::Stream;
use te_overlap::process::Layer;
use te_overlap_linear::Sibling;

use crate::bootstrap::{AllGather, ReleaseCache};
use crate::break_even::CallKind;
use crate::group::Purpose;
use crate::linear::{self, Pass};
use crate::matmul::Product;
use crate::matrix::CMatrix;
use crate::status::{Status, entry};
use crate::{Group, create};

/// The arguments of [`crate::nvte_overlap_matmul`] that a caller's products of one shape have in common.
#[repr(C)]
pub struct Description {
    collective: c_int,
    flags: c_uint,
    /// `a`, `b`, `d`, `gathered` and `bias`, with no addresses.
    matrices: [CMatrix; 5],
}

/// What differs among the products of one [`Description`].
#[repr(C)]
pub struct Addresses {
    /// Those of each matrix and of its scale.
    matrices: [[usize; 2]; 5],
    /// What the report counts the product for, if not its weight's shape.
    layer: Option<&'static Layer>,
}

/// As [`crate::nvte_overlap_matmul`], but in a sum each rank's product gets its own `bias`. The ranks
/// must agree on `note` too.
///
/// # Safety
/// As [`crate::nvte_overlap_all_gather_matmul`]. `addresses` can be read, and `note` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvte_overlap_private_matmul(
    group: &Group,
    description: &Description,
    addresses: *const Addresses,
    note: *const c_char,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the caller's promise is passed on.
    entry("te_overlap.torch", || unsafe {
        let product = Product::numbered(description.collective, description.flags)?;
        let addresses = addresses.read_unaligned();
        let matrices: [_; 5] = std::array::from_fn(|index| {
            let [data, scale] = addresses.matrices[index];
            description.matrices[index].at(data, scale)
        });
        let note = CStr::from_ptr(note).to_string_lossy();
        group.engine.account().set_layer(addresses.layer);
        group.run(
            product,
            matrices.each_ref().map(Option::as_ref),
            &note,
            stream,
        )
    })
}

/// Makes a group for [`nvte_overlap_private_linear`].
///
/// # Safety
/// As [`crate::nvte_overlap_group_create`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvte_overlap_private_group_for_linears(
    group: *mut *mut Group,
    rank: c_int,
    ranks: c_int,
    device: c_int,
    all_gather: Option<AllGather>,
    user: *mut c_void,
) -> Status {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        create(
            Purpose::Linears,
            group,
            [rank, ranks, device],
            all_gather,
            user,
        )
    }
}

/// Queues one pass of the linear layers that share an input. The ranks must agree on `note` too.
///
/// # Safety
/// `pass` is followed in memory by its weights, and `note` is a C string. The tensors and the stream
/// must be valid on the group's device until the work has run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvte_overlap_private_linear(
    group: &Group,
    pass: *const Pass,
    note: *const c_char,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the caller vouches for each address.
    entry("te_overlap.torch", || unsafe {
        let weights = std::slice::from_raw_parts(pass.add(1).cast::<Sibling>(), (*pass).weights);
        let (note, stream) = (
            CStr::from_ptr(note).to_string_lossy(),
            Stream::from_raw(stream as usize),
        );
        (group.engine).guard(|| linear::run(group, &*pass, weights, &note, stream))
    })
}

/// Gives the fewest `rows` with which a call of this `kind` gains by overlap.
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_private_break_even(
    group: &Group,
    kind: &CallKind,
    rows: &mut usize,
) -> Status {
    entry("te_overlap.torch", || {
        *rows = kind.break_even_rows(&group.engine)?;
        Ok(())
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
