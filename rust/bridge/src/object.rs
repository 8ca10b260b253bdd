//! The Rust half of one C++ object.

use std::time::Duration;

use te_overlap::process::{CurrentDevice, ProcessOwned, guarded};
use te_overlap::{BufferShape, Collective, Core, DType, PointToPoint, RawTensor, Result, Tensor};
use te_overlap::{Error, Gemm, Operands};
use te_overlap_device::{Event, ensure};

use crate::ffi::{GemmArguments, GemmCallback, Matrix, Members, Operation};
use crate::gemm::GemmBackend;
use crate::matrix::{self, check_inside, stream};

pub(crate) enum Overlap {
    Ring(PointToPoint),
    Collective(Collective),
}

pub(crate) struct Object {
    pub overlap: ProcessOwned<Overlap>,
    /// For PyTorch, which orders its copies with it.
    pub spare_event: ProcessOwned<Event>,
    pub backend: GemmBackend,
    pub current: CurrentDevice,
}

impl Object {
    pub fn core(&self) -> &Core {
        match &*self.overlap {
            Overlap::Ring(ring) => ring,
            Overlap::Collective(collective) => collective,
        }
    }

    /// Surrounds each entry after which the ranks must still be in step.
    fn guard<T>(&self, entry: impl FnOnce() -> Result<T>) -> Result<T> {
        guarded(|| self.core().as_ref().guard(entry))
    }

    /// For a call that has ended in C++ or Python, before it came here.
    pub fn count_refused(&self, reason: &[u8]) {
        (self.core().as_ref()).count_refused(1, &String::from_utf8_lossy(reason));
    }

    pub fn follow_job_timeout(&self, milliseconds: u64) {
        (self.core().group()).follow_job_timeout(Duration::from_millis(milliseconds));
    }

    pub fn calls(&self) -> u64 {
        self.core().as_ref().account().calls()
    }

    /// The name comes from C, and need not be UTF-8.
    pub fn name_buffer(&self, name: &[u8]) {
        (self.core().as_ref()).name_buffer(&String::from_utf8_lossy(name));
    }

    pub fn members(&self) -> Members {
        let (core, buffer) = (self.core(), *self.core().buffer());
        let [signal_stream, copy_stream] = core.streams().map(|it| it.raw());
        Members {
            buffer: buffer.into(),
            slot_bytes: buffer.rows / core.group().ranks() * buffer.cols * buffer.dtype.size(),
            signal_stream,
            copy_stream,
            spare_event: self.spare_event.raw(),
            gemm_sms: core.gemm_sms(),
            scales: core.scales().rowwise.data,
        }
    }

    pub fn set_shape(&self, rows: usize, cols: usize, dtype: i32, scales: usize) -> Result<()> {
        self.guard(|| {
            let mut shape = BufferShape::new(rows, cols, matrix::dtype("the shape", dtype)?);
            shape.scale_bytes = scales;
            self.core().set_shape(shape)
        })
    }

    /// `extra` is TE's `B_copy` or `rs_output`. `scale_inv` is that of an FP8 buffer in a bulk sum.
    pub fn overlap(
        &self,
        callback: &GemmCallback,
        arguments: &GemmArguments,
        operation: Operation,
        extra: &Matrix,
        scale_inv: usize,
        main: usize,
    ) -> Result<()> {
        let (core, main, output) = (self.core(), stream(main), || extra.tensor("rs_output"));
        let queue = |gemm: &dyn Gemm, operands: &Operands| match (operation, &*self.overlap) {
            (Operation::GemmScatter, _) => {
                core.gemm_reduce_scatter(gemm, operands, output()?, main)
            }
            (Operation::GatherGemm, Overlap::Ring(ring)) => {
                ring.all_gather_gemm(gemm, operands, extra.optional("B_copy")?, main)
            }
            (Operation::BulkGather, Overlap::Collective(object)) => {
                object.bulk_all_gather(gemm, operands, main)
            }
            (Operation::BulkScatter, Overlap::Collective(object)) => {
                let mut parts = *core.buffer();
                if parts.dtype.size() > 1 {
                    return object.bulk_reduce_scatter(gemm, operands, main);
                }
                // A buffer of bytes holds a gradient, and so does B.
                if parts.dtype == DType::Byte && operands.b.dtype.is_fp8() {
                    parts.dtype = operands.b.dtype;
                }
                parts.rowwise.scale_inv = scale_inv;
                // SAFETY: it is the object's buffer, and the caller keeps the scale.
                let parts = unsafe { Tensor::from_raw(parts) };
                object.bulk_reduce_scatter_fp8(gemm, operands, parts, output()?, main)
            }
            _ => Err(wrong_class()),
        };
        self.guard(|| (self.backend).run(core.group().device(), callback, arguments, None, queue))
    }

    pub fn external_gather(&self, send: usize, receive: usize, main: usize) -> Result<()> {
        self.guard(|| {
            let Overlap::Collective(object) = &*self.overlap else {
                return Err(wrong_class());
            };
            object.all_gather(&[stream(send), stream(receive)], stream(main))
        })
    }

    pub fn copy_in(&self, source: &Matrix, local: bool, rowwise: bool, on: usize) -> Result<()> {
        self.guard(|| {
            let source = source.tensor("the source")?;
            (self.core()).copy_into_buffer(source, local, rowwise, stream(on))
        })
    }

    pub fn buffer_chunk(&self, like: &Matrix, at: usize, size: [usize; 2]) -> Result<Matrix> {
        guarded(|| self.in_buffer(like.chunk(at, size)?, at))
    }

    /// As in TE, the scales are the first ones of `like`.
    pub fn slot_chunk(&self, like: &Matrix, slot: usize) -> Result<Matrix> {
        guarded(|| {
            let rows = self.core().slot(slot)?;
            self.in_buffer(like.chunk(0, [rows.rows, rows.cols])?, slot * rows.count())
        })
    }

    /// Moves a chunk's data to element `offset` of the buffer.
    fn in_buffer(&self, mut chunk: RawTensor, offset: usize) -> Result<Matrix> {
        let (buffer, size) = (*self.core().buffer(), chunk.dtype.size());
        ensure!(
            size == buffer.dtype.size(),
            "the chunk is {chunk} and the buffer is {buffer}; their elements differ in size"
        );
        check_inside(&buffer, &chunk, offset)?;
        let usages = [&mut chunk.rowwise, &mut chunk.columnwise];
        for usage in usages.into_iter().filter(|it| it.data != 0) {
            usage.data = buffer.rowwise.data + offset * size;
        }
        Ok(chunk.into())
    }
}

fn wrong_class() -> Error {
    Error::Invalid("the object's class has no such operation".into())
}
