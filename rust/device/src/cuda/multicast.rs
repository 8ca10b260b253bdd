//! CUDA multicast objects. Past the test for support, this has not run on hardware.

use super::context::Context;
use super::driver::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED;
use super::driver::{self as sys, driver, output};
use super::inventory::attribute;
use super::memory::{Physical, handle_type, shared_size};
use crate::device::{Multicast, OpenMulticast};
use crate::error::{Error, Result};
use crate::memory::{Address, Guard, Handle, Memory, Sharing};
use crate::stream::Stream;

/// The fields are dropped in this order.
pub(super) struct CudaMulticast {
    mapping: Option<Memory>,
    binding: Option<Guard>,
    object: Physical,
    size: usize,
    own: Address,
}

impl CudaMulticast {
    /// As [`Device::open_multicast`](crate::Device::open_multicast). The object covers the whole of a
    /// shared allocation of `bytes`.
    pub fn open(
        context: Context,
        members: usize,
        bytes: usize,
        sharing: Sharing,
        theirs: Option<Handle>,
    ) -> Result<OpenMulticast> {
        if attribute(context.device, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED)? == 0 {
            let reason = "the GPU does not support multicast, which needs an NVSwitch";
            return Err(Error::Unavailable(reason.into()));
        }
        let properties = sys::CUmulticastObjectProp {
            numDevices: u32::try_from(members).unwrap_or(u32::MAX),
            size: shared_size(context, bytes, sharing)?,
            handleTypes: handle_type(sharing)?.0.into(),
            flags: 0,
        };
        let option = sys::CUmulticastGranularity_flags::CU_MULTICAST_GRANULARITY_MINIMUM;
        // SAFETY: the output is an integer.
        let granule =
            unsafe { output(|out| driver!(cuMulticastGetGranularity(out, &properties, option)))? };
        if properties.size.checked_rem(granule) != Some(0) {
            let reason = format!("the buffer is no multiple of {granule} bytes");
            return Err(Error::Unavailable(reason));
        }
        let is_new = theirs.is_none();
        let object = match theirs {
            Some(handle) => Physical::import(context, sharing, handle)?,
            // SAFETY: the call writes a new handle.
            None => unsafe {
                Physical::new(context, |out| driver!(cuMulticastCreate(out, &properties)))?
            },
        };
        let handle = is_new.then(|| object.export(sharing)).transpose()?;
        let multicast = Self {
            mapping: None,
            binding: None,
            object,
            size: properties.size,
            own: 0,
        };
        Ok((Box::new(multicast), handle))
    }
}

impl Multicast for CudaMulticast {
    fn join(&mut self) -> Result<()> {
        let context = self.object.context;
        // SAFETY: both handles are valid.
        context.run(|| unsafe { driver!(cuMulticastAddDevice(self.object.raw, context.device)) })
    }

    fn bind(&mut self, member: usize, buffers: &[Address]) -> Result<()> {
        let (context, object, size) = (self.object.context, self.object.raw, self.size);
        self.own = buffers[member];
        // SAFETY: the driver checks the range, and the guard is dropped before the object.
        context.run(|| unsafe {
            driver!(cuMulticastBindAddr(object, 0, self.own, size, 0))?;
            let unbind = move || driver!(cuMulticastUnbind(object, context.device, 0, size));
            self.binding = Some(context.guard(unbind));
            self.mapping = Some(self.object.map(size)?);
            Ok(())
        })
    }

    unsafe fn send(&self, offset: usize, bytes: usize, stream: Stream) -> Result<()> {
        let unbound = || Error::Invalid("the multicast object is not bound".into());
        let to = self.mapping.as_ref().ok_or_else(unbound)?.address() + offset;
        let (from, stream) = (self.own + offset, stream.raw_on(self.object.context.id())?);
        // SAFETY: the caller vouches for the range. The write also reaches the source, with the
        // bytes that it already holds.
        let copy = || unsafe { driver!(cuMemcpyAsync(to, from, bytes, stream)) };
        self.object.context.run(copy)
    }
}
