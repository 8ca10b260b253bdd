//! The functions of `include/te_overlap/matmul.h`, which documents them, and the two of
//! `te_overlap.h` that need no TE.
//!
//! Each product becomes a request to `te_overlap::engine`.

mod bootstrap;
mod break_even;
mod for_python;
mod group;
mod linear;
mod matmul;
mod matrix;
mod report;
mod status;

use std::ffi::{c_char, c_int, c_uint, c_void};

use te_overlap::comm_gemm::Pattern;
use te_overlap::process::{self, ProcessOwned};
use te_overlap::{DeviceKind, Error, Result};

use bootstrap::{AllGather, Callback};
use group::{Context, Purpose};
use matmul::Product;
use matrix::CMatrix;
use status::{Status, entry};

/// `NVTEOverlapGroup`.
type Group = ProcessOwned<Context>;

fn required<T>(name: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| Error::Invalid(format!("{name} is null")))
}

/// te-overlap's version.
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_version() -> *const c_char {
    process::version().as_ptr().cast()
}

/// How many overlapped operations this library has queued, or graphs have replayed.
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_calls() -> u64 {
    process::calls()
}

/// Makes a group on all ranks, or on none.
///
/// # Safety
/// `group` must be null or writable, and `all_gather` behave as the header says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvte_overlap_group_create(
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
            Purpose::Products,
            group,
            [rank, ranks, device],
            all_gather,
            user,
        )
    }
}

/// # Safety
/// As [`nvte_overlap_group_create`].
unsafe fn create(
    purpose: Purpose,
    group: *mut *mut Group,
    [rank, ranks, device]: [c_int; 3],
    all_gather: Option<AllGather>,
    user: *mut c_void,
) -> Status {
    let mut created = None;
    let status = entry("nvte_overlap_group_create", || {
        // SAFETY: the caller vouches for the callback.
        let callback =
            unsafe { Callback::new(rank, ranks, required("all_gather", all_gather)?, user)? };
        // From here on the other ranks hear of any error.
        let kind = match device {
            _ if group.is_null() => Err(Error::Invalid("group is null".into())),
            0 => Ok(DeviceKind::Cuda),
            1 => Ok(DeviceKind::Host),
            _ => Err(Error::Invalid(format!(
                "there is no device number {device}"
            ))),
        };
        created = Some(Box::new(Group::new(Context::new(purpose, kind, callback)?)));
        Ok(())
    });
    if !group.is_null() {
        let created = created.map_or(std::ptr::null_mut(), Box::into_raw);
        // SAFETY: the caller vouches that it can be written.
        unsafe { group.write(created) };
    }
    status
}

/// Whether a peer has failed.
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_group_check(group: Option<&Group>) -> Status {
    entry("nvte_overlap_group_check", || {
        required("group", group)?.engine.group().check()
    })
}

/// Waits for the device, and frees the group.
#[unsafe(no_mangle)]
pub extern "C" fn nvte_overlap_group_destroy(group: Option<Box<Group>>) {
    drop(group);
}

/// All-gather, then the product.
///
/// # Safety
/// The matrices' memory and the stream must be valid on the group's device until the work has run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvte_overlap_all_gather_matmul(
    group: Option<&Group>,
    a: Option<&CMatrix>,
    b: Option<&CMatrix>,
    d: Option<&CMatrix>,
    gathered: Option<&CMatrix>,
    stream: *mut c_void,
) -> Status {
    let matrices = [a, b, d, gathered, None];
    // SAFETY: the caller's promise is passed on.
    entry("nvte_overlap_all_gather_matmul", || unsafe {
        required("group", group)?.run(Product::plain(Pattern::AllGather), matrices, "", stream)
    })
}

/// The product, then reduce-scatter.
///
/// # Safety
/// As [`nvte_overlap_all_gather_matmul`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvte_overlap_matmul_reduce_scatter(
    group: Option<&Group>,
    a: Option<&CMatrix>,
    b: Option<&CMatrix>,
    d: Option<&CMatrix>,
    stream: *mut c_void,
) -> Status {
    let matrices = [a, b, d, None, None];
    // SAFETY: the caller's promise is passed on.
    entry("nvte_overlap_matmul_reduce_scatter", || unsafe {
        required("group", group)?.run(Product::plain(Pattern::ReduceScatter), matrices, "", stream)
    })
}

/// The product, then all-reduce.
///
/// # Safety
/// As [`nvte_overlap_all_gather_matmul`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvte_overlap_matmul_all_reduce(
    group: Option<&Group>,
    a: Option<&CMatrix>,
    b: Option<&CMatrix>,
    d: Option<&CMatrix>,
    stream: *mut c_void,
) -> Status {
    let matrices = [a, b, d, None, None];
    // SAFETY: the caller's promise is passed on.
    entry("nvte_overlap_matmul_all_reduce", || unsafe {
        required("group", group)?.run(Product::plain(Pattern::AllReduce), matrices, "", stream)
    })
}

/// Any of the three, with a bias and flags.
///
/// # Safety
/// As [`nvte_overlap_all_gather_matmul`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvte_overlap_matmul(
    group: Option<&Group>,
    collective: c_int,
    a: Option<&CMatrix>,
    b: Option<&CMatrix>,
    d: Option<&CMatrix>,
    gathered: Option<&CMatrix>,
    bias: Option<&CMatrix>,
    flags: c_uint,
    stream: *mut c_void,
) -> Status {
    entry("nvte_overlap_matmul", || {
        let group = required("group", group)?;
        let product = Product {
            adds_bias: group.engine.group().rank() == 0,
            ..group
                .engine
                .guard(|| Product::numbered(collective, flags))?
        };
        // SAFETY: the caller's promise is passed on.
        unsafe { group.run(product, [a, b, d, gathered, bias], "", stream) }
    })
}
