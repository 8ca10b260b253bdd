//! Runs the passes of the Python layer's linears on TE's objects.
//!
//! A pass is on the critical path of a step, so Python gives it as structs of words. It builds their
//! types from [`linear_fields`], and so cannot disagree about their layout.

use te_overlap::engine::Engine;
use te_overlap::process::guarded;
use te_overlap::{DeviceKind, Error, Result};
use te_overlap_device::ensure;
use te_overlap_linear::{Buffer, Call, Gemms, HostKernels, Kernels, Linear, Neighbours, Queue};
use te_overlap_linear::{Sizes, Tensors, words};

use crate::ffi::KernelCallback;
use crate::gemm::GemmBackend;
use crate::kernels::TeKernels;
use crate::matrix::stream;
use crate::object::Object;

/// What [`describe_linear`] writes. Python reads only the sizes.
#[repr(C)]
struct Described {
    sizes: Sizes,
    linear: Linear,
}

words! {
    /// What a [`Call`] has besides its tensors.
    Layer {
        /// Points to a `Described`.
        described,
        /// Points to an [`Object`], or is 0.
        gather,
        /// The same.
        sum,
    }
}

/// A [`Call`].
#[repr(C)]
struct RawCall {
    layer: Layer,
    tensors: Tensors,
}

words! {
    /// One pass. Python gives these words by their places.
    Pass {
        /// The method of [`Queue`]: 0 for `forward`, 1 for `backward`, 2 for `wgrad`, 3 for `copy_gathered`.
        kind,
        /// Points to a `RawCall`.
        call,
        /// See [`Queue`].
        scratch,
        /// The same.
        stream,
        /// Points to a `RawCall`, or is 0. See [`Neighbours`].
        later,
        /// The same.
        earlier,
        /// See [`Neighbours`].
        is_gathered,
        /// As `later`.
        fc1,
        /// Becomes 1 if the pass has helped the earlier layer.
        has_helped,
    }
}

/// The names of the words of a call, of a pass and of a layer's sizes, as JSON.
pub(crate) fn linear_fields() -> String {
    let call = [Layer::FIELDS, Tensors::FIELDS].concat();
    serde_json::json!([call, Pass::FIELDS, Sizes::FIELDS]).to_string()
}

/// Checks a [`Linear`] in JSON, and keeps it for its passes.
///
/// # Safety
/// `to` must point to `room` bytes that are aligned like a word.
pub(crate) unsafe fn describe_linear(json: &[u8], to: usize, room: usize) -> Result<()> {
    guarded(|| {
        let linear: Linear =
            serde_json::from_slice(json).map_err(|why| Error::Invalid(why.to_string()))?;
        linear.check()?;
        ensure!(
            size_of::<Described>() <= room,
            "a layer's description needs more than {room} bytes"
        );
        let sizes = linear.sizes();
        // SAFETY: the caller vouches for the memory, which is large enough.
        unsafe { (to as *mut Described).write(Described { sizes, linear }) };
        Ok(())
    })
}

/// # Safety
/// `pass` must point to a [`Pass`] whose addresses are what it and [`Queue`] say.
pub(crate) unsafe fn run_linear(pass: usize, callback: &KernelCallback) -> Result<()> {
    // SAFETY: the caller vouches for each address, and nothing else uses the pass meanwhile.
    guarded(|| unsafe {
        let pass = &mut *(pass as *mut Pass);
        let raw_call = |address: usize| (address as *const RawCall).as_ref();
        let object = |address: usize| (address as *const Object).as_ref();
        let call = |address| {
            raw_call(address).map(|RawCall { layer, tensors }| Call {
                linear: &(*(layer.described as *const Described)).linear,
                tensors,
                siblings: &[],
                gather: object(layer.gather).map(|it| it as &dyn Buffer),
                sum: object(layer.sum).map(|it| it as &dyn Buffer),
            })
        };
        let any_object =
            raw_call(pass.call).and_then(|it| object(it.layer.gather).or(object(it.layer.sum)));
        let (Some(own), Some(any_object)) = (call(pass.call), any_object) else {
            return Err(Error::Invalid("the pass has no layer or no buffer".into()));
        };
        let device = any_object.core().group().device();
        let (on_host, on_gpu) = (
            HostKernels(device.clone()),
            TeKernels {
                callback,
                sms: device.info().sms,
            },
        );
        let kernels: &dyn Kernels = match device.info().kind {
            DeviceKind::Host => &on_host,
            _ => &on_gpu,
        };
        let cublaslt = || match any_object.backend {
            GemmBackend::Te(Some(runner)) => Ok(runner),
            _ => Err(Error::Unavailable(
                "TE's cuBLASLt has not been found".into(),
            )),
        };
        let choice = any_object.core().group().gemm_choice();
        let gemms = Gemms::of(device, any_object.current.whole_gemm, choice, cublaslt)?;
        // Autograd's thread may have no CUDA context yet, and any call on the device gives it the right one.
        device.capture_of(stream(pass.stream))?;
        let queue = Queue {
            device: &**device,
            kernels,
            gemms: &gemms,
            scratch: pass.scratch,
            stream: stream(pass.stream),
        };
        let neighbours = Neighbours {
            later: call(pass.later),
            is_gathered: pass.is_gathered != 0,
            earlier: call(pass.earlier),
            fc1: call(pass.fc1),
        };
        match pass.kind {
            0 => queue.forward(&own),
            1 => queue
                .backward(&own, neighbours)
                .map(|helped| pass.has_helped = helped.into()),
            2 => queue.wgrad(&own),
            _ => queue.copy_gathered(&own),
        }
    })
}

impl Buffer for Object {
    fn engine(&self) -> &Engine {
        self.core().as_ref()
    }
}
