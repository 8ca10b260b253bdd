//! What cuBLASLt and cuBLASMp have in common: their numbers for types, and their kind of object.

use std::ffi::{c_int, c_void};
use std::ptr::from_ref;

use te_overlap_device::{DType, Result};

/// A handle or descriptor of any kind.
pub type Raw = usize;

/// A function that destroys an object.
pub type Destroy = unsafe extern "C" fn(Raw) -> c_int;

/// A function that sets an attribute of a descriptor.
pub type Setter = unsafe extern "C" fn(Raw, c_int, *const c_void, usize) -> c_int;

/// `CUBLAS_COMPUTE_32F`.
pub const COMPUTE_32F: c_int = 68;

/// `cudaDataType_t`.
pub fn cuda_type(dtype: DType) -> c_int {
    match dtype {
        DType::F32 => 0,
        DType::F16 => 2,
        DType::Bf16 => 14,
        DType::E4M3 => 28,
        DType::E5M2 => 29,
        _ => 8,
    }
}

/// An object of a library, which is destroyed when dropped.
pub struct Object {
    /// What the library's functions take.
    pub raw: Raw,
    destroy: Destroy,
}

impl Object {
    /// The object that `create` writes.
    ///
    /// # Safety
    /// `destroy` must be the counterpart of `create`.
    pub unsafe fn new(
        create: impl FnOnce(*mut Raw) -> Result<()>,
        destroy: Destroy,
    ) -> Result<Self> {
        let mut raw = 0;
        create(&mut raw).map(|()| Self { raw, destroy })
    }

    /// Sets an attribute, and returns the library's status.
    ///
    /// # Safety
    /// `set` must be for this kind of object, and `T` the attribute's type.
    pub unsafe fn set<T>(&self, set: Setter, attribute: c_int, value: T) -> c_int {
        // SAFETY: the library copies the value.
        unsafe { set(self.raw, attribute, from_ref(&value).cast(), size_of::<T>()) }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: it is the object's own destructor, and runs once.
        unsafe { (self.destroy)(self.raw) };
    }
}
