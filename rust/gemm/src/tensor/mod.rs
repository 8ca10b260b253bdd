//! Matrices that safe code may hand to a call.

mod raw;

use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::sync::Mutex;

use te_overlap_device::{
    Address, DType, Device, DeviceId, DeviceKind, Result, Stream, ensure, lock,
};

pub use raw::{RawTensor, Usage, overlap, scalar_extent};

/// A matrix whose memory is there for `'a`, and until work queued on it by then has run.
///
/// It belongs to one device, and any other refuses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor<'a> {
    raw: RawTensor,
    /// `None` where the tensor is taken on trust.
    device: Option<DeviceId>,
    memory: PhantomData<&'a ()>,
}

impl Deref for Tensor<'_> {
    type Target = RawTensor;

    fn deref(&self) -> &RawTensor {
        &self.raw
    }
}

impl<'a> Tensor<'a> {
    /// Trusts a description.
    ///
    /// # Safety
    /// Every address in it must be 0 or valid for its size on the devices that the tensor is used
    /// with, for `'a` and until all work on it has run.
    pub unsafe fn from_raw(raw: RawTensor) -> Self {
        Self {
            raw,
            device: None,
            memory: PhantomData,
        }
    }

    /// As [`from_raw`](Self::from_raw), for a tensor that only `device` is to accept.
    ///
    /// # Safety
    /// As `from_raw`.
    pub unsafe fn on_device(device: DeviceId, raw: RawTensor) -> Self {
        // SAFETY: the caller's promise is passed on.
        let mut tensor = unsafe { Self::from_raw(raw) };
        tensor.device = Some(device);
        tensor
    }

    /// Its description, or an error unless the tensor is on `device`. The tensor's owner waits for no
    /// other device before it frees the memory.
    pub fn raw_on(&self, device: DeviceId, name: &str) -> Result<RawTensor> {
        let (owner, kind) = (self.device.unwrap_or(device), device.kind());
        ensure!(owner.kind() == kind, "{name} is not on the {kind} device");
        ensure!(owner == device, "{name} belongs to another {kind} device");
        Ok(self.raw)
    }

    /// Some of the rows of a row-wise tensor that has at most one scale.
    pub fn slice(self, rows: Range<usize>) -> Result<Self> {
        let plain = self.has_one_scale() && self.columnwise.data == 0;
        ensure!(
            plain && rows.start <= rows.end && rows.end <= self.rows,
            "{} has no rows {rows:?}",
            self.raw
        );
        let raw = self.raw.some_rows(&rows);
        Ok(Self { raw, ..self })
    }

    /// The same elements in another shape.
    pub fn reshape(mut self, rows: usize, cols: usize) -> Result<Self> {
        let reshaped = self.raw.with_shape(rows, cols);
        ensure!(
            reshaped.count() == self.count(),
            "{} cannot be read as {reshaped}",
            self.raw
        );
        self.raw = reshaped;
        Ok(self)
    }

    /// The same bytes as another type of the same size.
    pub fn reinterpret(mut self, dtype: DType) -> Result<Self> {
        ensure!(
            dtype.size() == self.dtype.size(),
            "{} cannot be read as {dtype}",
            self.raw
        );
        self.raw.dtype = dtype;
        Ok(self)
    }

    /// Gives an FP8 input the `f32` by which its elements are multiplied.
    pub fn with_scale_inv(mut self, scale_inv: Tensor<'a>) -> Result<Self> {
        (self.raw.rowwise.scale_inv, self.raw.rowwise.scales) = (self.scalar(scale_inv)?, 1);
        Ok(self)
    }

    /// Gives an FP8 result its [`scale`](RawTensor::scale) and [`amax`](RawTensor::amax).
    pub fn with_scale_and_amax(mut self, scale: Tensor<'a>, amax: Tensor<'a>) -> Result<Self> {
        (self.raw.scale, self.raw.amax) = (self.scalar(scale)?, self.scalar(amax)?);
        Ok(self)
    }

    fn scalar(&self, scalar: Tensor) -> Result<Address> {
        let fits = self.has_one_scale() && scalar.device == self.device;
        ensure!(
            fits && (scalar.count(), scalar.dtype) == (1, DType::F32),
            "a scale is one fp32 on its tensor's device, not {}",
            scalar.raw
        );
        Ok(scalar.rowwise.data)
    }

    /// Waits for the device, and reads the row-wise elements without their scale.
    pub fn read(&self, device: &dyn Device) -> Result<Vec<f32>> {
        let mut bytes = vec![0; self.addresses().len()];
        self.transfer(device, bytes.as_mut_ptr() as Address, self.rowwise.data)?;
        let mut values = vec![0.0; self.count()];
        self.dtype.decode(&bytes, &mut values);
        Ok(values)
    }

    /// Waits for the device, and rounds `values` into the row-wise elements.
    ///
    /// Threads that read and write one tensor at once take turns. Work that another thread queues
    /// meanwhile may see any mix of the old and the new bytes.
    pub fn write(&self, device: &dyn Device, values: &[f32]) -> Result<()> {
        ensure!(
            values.len() == self.count(),
            "{} values do not fill {}",
            values.len(),
            self.raw
        );
        let mut bytes = vec![0; self.addresses().len()];
        self.dtype.encode(values, &mut bytes);
        self.transfer(device, self.rowwise.data, bytes.as_ptr() as Address)
    }

    fn transfer(&self, device: &dyn Device, to: Address, from: Address) -> Result<()> {
        self.raw_on(device.info().id, "the tensor")?;
        if self.count() == 0 {
            return Ok(());
        }
        ensure!(self.rowwise.data != 0, "{} has no row-wise data", self.raw);
        device.finish_all()?;
        // CUDA's default stream puts the transfers of all threads in one order. The host's is each
        // thread itself, so there a lock does. No wait for a peer happens under it.
        static HOST_TRANSFER: Mutex<()> = Mutex::new(());
        let _turn = (device.info().kind == DeviceKind::Host).then(|| lock(&HOST_TRANSFER));
        // SAFETY: one side is the tensor, and the other the caller's vector of its size.
        unsafe { device.copy(to, from, self.addresses().len(), Stream::NULL)? };
        device.finish_stream(Stream::NULL)
    }
}
