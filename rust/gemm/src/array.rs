//! Matrices that own their memory.

use std::sync::Arc;

use te_overlap_device::{DType, Device, Error, Memory, Result};

use crate::{RawTensor, Tensor};

/// A matrix in device memory. Dropping it waits for the device.
pub struct Array {
    device: Arc<dyn Device>,
    raw: RawTensor,
    _memory: Memory,
}

impl Array {
    /// A matrix of zeros.
    pub fn zeros(device: &Arc<dyn Device>, rows: usize, cols: usize, dtype: DType) -> Result<Self> {
        let bytes = rows
            .checked_mul(cols)
            .and_then(|it| it.checked_mul(dtype.size()));
        let memory = device.allocate(bytes.ok_or(Error::OutOfMemory(usize::MAX))?)?;
        Ok(Self {
            device: device.clone(),
            raw: RawTensor::new(memory.address(), rows, cols, dtype),
            _memory: memory,
        })
    }

    /// A matrix of `values`, row by row, rounded to `dtype`.
    pub fn new(
        device: &Arc<dyn Device>,
        rows: usize,
        cols: usize,
        dtype: DType,
        values: &[f32],
    ) -> Result<Self> {
        let array = Self::zeros(device, rows, cols, dtype)?;
        array.tensor().write(&**device, values).map(|()| array)
    }

    /// Borrows it as an operand.
    pub fn tensor(&self) -> Tensor<'_> {
        // SAFETY: the memory is the array's own, and dropping that waits for the device.
        unsafe { Tensor::on_device(self.device.info().id, self.raw) }
    }

    /// Waits for the device, and reads the elements.
    pub fn read(&self) -> Result<Vec<f32>> {
        self.tensor().read(&*self.device)
    }
}

impl Drop for Array {
    fn drop(&mut self) {
        let _ = self.device.finish_all();
    }
}
