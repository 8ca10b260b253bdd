//! An object's buffer in its present shape, and copies into it.

use te_overlap_device::{Result, Stream, ensure, lock};
use te_overlap_gemm::{Form, RawTensor, Tensor};
use te_overlap_plan::Slots;

use super::Core;
use crate::capacity::BufferShape;

impl Core {
    /// What the buffer holds at present. At first that is what it was constructed with.
    pub fn shape(&self) -> BufferShape {
        *lock(&self.engine.shape)
    }

    /// Gives the buffer any shape that fits the bytes that it was constructed with. The slots move,
    /// so that they stay packed, and their contents do not.
    ///
    /// All ranks must have set the same by their next call. It queues nothing, and work that is
    /// queued or captured keeps its shape.
    pub fn set_shape(&self, shape: BufferShape) -> Result<()> {
        self.engine.guard(|| {
            self.engine.check_idle()?;
            self.engine.buffers.capacity.check("the shape", &shape)?;
            *lock(&self.engine.shape) = shape;
            Ok(())
        })
    }

    /// The whole buffer in its present [`shape`](Self::shape). Its address never changes.
    pub fn buffer(&self) -> Tensor<'_> {
        self.borrow(self.engine.buffers.matrix(&self.shape()))
    }

    /// The scales that an all-gather gathers with the buffer, as a row of
    /// [`scale_bytes`](BufferShape::scale_bytes) for each rank. Their address never changes.
    pub fn scales(&self) -> Tensor<'_> {
        self.borrow(self.engine.buffers.scales(&self.shape()))
    }

    /// The rows of the buffer that `rank` owns.
    pub fn slot(&self, rank: usize) -> Result<Tensor<'_>> {
        let ranks = self.group().ranks();
        ensure!(rank < ranks, "there is no slot {rank} among {ranks}");
        Ok(self.borrow(self.slot_as(&self.shape(), rank)))
    }

    /// `view` must lie in the buffer or its scales.
    fn borrow(&self, view: RawTensor) -> Tensor<'_> {
        // SAFETY: the engine owns that memory, and waits for the device before it frees it.
        unsafe { Tensor::on_device(self.group().device().info().id, view) }
    }

    fn slot_as(&self, shape: &BufferShape, rank: usize) -> RawTensor {
        let ranks = self.group().ranks();
        // A buffer that has no row for each rank gives none to any.
        let rows = if shape.rows >= ranks { shape.rows } else { 0 };
        let buffer = self.engine.buffers.matrix(shape);
        buffer.some_rows(&Slots::new(rows, ranks).of(rank))
    }

    /// Queues a copy of `source` into this rank's slot if `local`, and otherwise into the whole
    /// buffer. It takes the column-wise data unless `rowwise`.
    ///
    /// A source of another length, but the buffer's width, gives the buffer that length. Where
    /// the shape has scales, a local source's block scales go to this rank's row of them.
    pub fn copy_into_buffer(
        &self,
        source: Tensor,
        local: bool,
        rowwise: bool,
        stream: Stream,
    ) -> Result<()> {
        self.engine.guard(|| {
            let (device, buffers) = (self.group().device(), &self.engine.buffers);
            let mut shape = self.shape();
            let source = source.raw_on(device.info().id, "the source")?;
            let (parts, target_name) = match local {
                true => (self.group().ranks(), "this rank's slot"),
                false => (1, "the buffer"),
            };
            let target_in = |shape: &BufferShape| match local {
                true => self.slot_as(shape, self.group().rank()),
                false => buffers.matrix(shape),
            };
            let has_the_width = [source.cols, source.rows].contains(&shape.cols);
            if has_the_width && source.count() != target_in(&shape).count() {
                shape.rows = (source.count() / shape.cols).saturating_mul(parts);
                let capacity = &buffers.capacity;
                capacity.check("the source over all ranks", &shape)?;
            }
            let target = target_in(&shape);
            ensure!(
                (source.count(), source.dtype.size()) == (target.count(), target.dtype.size()),
                "the source is {source}, and {target_name} is {target}"
            );
            let (from, form) = match rowwise {
                true => (source.rowwise, Form::Rowwise),
                false => (source.columnwise, Form::Columnwise),
            };
            ensure!(from.data != 0, "the source has no {form} data");
            let to = target.addresses();
            let (scales, rank) = (source.scales_extent(from), self.group().rank());
            let copies_scales = local && shape.scale_bytes > 0 && !source.has_one_scale();
            ensure!(
                !copies_scales || scales.len() == shape.scale_bytes,
                "the source has {} bytes of scales, and the buffer's shape has {} for each rank",
                scales.len(),
                shape.scale_bytes
            );
            self.check().and(self.engine.check_idle())?;
            *lock(&self.engine.shape) = shape;
            if copies_scales {
                let own = buffers.scales(&shape).some_rows(&(rank..rank + 1));
                // SAFETY: both have this size, and last until the work has run.
                unsafe { device.copy(own.rowwise.data, scales.start, scales.len(), stream)? };
            }
            // SAFETY: both tensors have this size, and last until the work has run.
            unsafe { device.copy(to.start, from.data, to.len(), stream) }
        })
    }
}
