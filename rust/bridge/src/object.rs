//! The Rust half of one C++ object.

use std::time::Duration;

use te_overlap::process::{CurrentDevice, ProcessOwned, Tally, guarded};
use te_overlap::{BufferShape, RawTensor, Result, Tensor};
use te_overlap::{Collective, Core, DType, Error, Gemm, Operands, PointToPoint};
use te_overlap_device::{Event, ensure};

use crate::ffi::{GemmArguments, GemmCallback, Matrix, Members, Operand};
use crate::gemm::GemmBackend;
use crate::matrix::{self, check_inside, stream};

pub(crate) enum Overlap {
    Ring(PointToPoint),
    Collective(Collective),
}

impl Overlap {
    fn core(&self) -> &Core {
        match self {
            Self::Ring(ring) => ring,
            Self::Collective(collective) => collective,
        }
    }
}

struct Parts {
    overlap: Overlap,
    /// For PyTorch, which orders its copies with it.
    spare_event: Event,
}

pub(crate) struct Object {
    parts: ProcessOwned<Parts>,
    backend: GemmBackend,
    current: CurrentDevice,
    calls: Tally,
}

impl Object {
    pub fn new(overlap: Overlap, spare_event: Event, current: CurrentDevice) -> Self {
        let group = overlap.core().group();
        let backend = GemmBackend::choose(&**group.device(), group.settings());
        Self {
            parts: ProcessOwned::new(Parts {
                overlap,
                spare_event,
            }),
            backend,
            current,
            calls: Tally::new(),
        }
    }

    fn core(&self) -> &Core {
        self.parts.overlap.core()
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
        self.calls.total()
    }

    fn collective(&self) -> Result<&Collective> {
        match &self.parts.overlap {
            Overlap::Collective(it) => Ok(it),
            Overlap::Ring(_) => Err(Error::Invalid("this needs a CommOverlapBase".into())),
        }
    }

    fn ring(&self) -> Result<&PointToPoint> {
        match &self.parts.overlap {
            Overlap::Ring(it) => Ok(it),
            Overlap::Collective(_) => Err(Error::Invalid("this needs a CommOverlapP2PBase".into())),
        }
    }

    /// An overlapped operation, which ends on the stream `main`.
    fn operation(&self, main: usize, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        self.guard(|| {
            queue()?;
            self.current.count_call(Some(&self.calls), stream(main))
        })
    }

    fn call(
        &self,
        callback: &GemmCallback,
        arguments: &GemmArguments,
        main: usize,
        call: impl FnOnce(&dyn Gemm, &Operands) -> Result<()>,
    ) -> Result<()> {
        self.operation(main, || {
            let operands = &arguments.operands()?;
            let te_gemm = (
                callback,
                Some(operands),
                Operand::callers(arguments.workspace),
            );
            (self.backend).run(self.core().group().device(), te_gemm, |gemm| {
                call(gemm, operands)
            })
        })
    }

    pub fn members(&self) -> Members {
        let (core, buffer) = (self.core(), *self.core().buffer());
        let [signal_stream, copy_stream] = core.streams().map(|it| it.raw());
        Members {
            buffer: buffer.into(),
            slot_bytes: buffer.rows / core.group().ranks() * buffer.cols * buffer.dtype.size(),
            signal_stream,
            copy_stream,
            spare_event: self.parts.spare_event.raw(),
            gemm_sms: core.gemm_sms(),
            scales: core.scales().rowwise.data,
        }
    }

    pub fn set_shape(
        &self,
        rows: usize,
        cols: usize,
        dtype: i32,
        scale_bytes: usize,
    ) -> Result<()> {
        self.guard(|| {
            let dtype = matrix::dtype("the shape", dtype)?;
            let mut shape = BufferShape::new(rows, cols, dtype);
            shape.scale_bytes = scale_bytes;
            self.core().set_shape(shape)
        })
    }

    pub fn gather_gemm(
        &self,
        gemm: &GemmCallback,
        arguments: &GemmArguments,
        copy: &Matrix,
        main: usize,
    ) -> Result<()> {
        self.call(gemm, arguments, main, |gemm, operands| {
            let (ring, copy) = (self.ring()?, copy.optional("B_copy")?);
            ring.all_gather_gemm(gemm, operands, copy, stream(main))
        })
    }

    pub fn gemm_scatter(
        &self,
        gemm: &GemmCallback,
        arguments: &GemmArguments,
        output: &Matrix,
        main: usize,
    ) -> Result<()> {
        self.call(gemm, arguments, main, |gemm, operands| {
            self.core().gemm_reduce_scatter(
                gemm,
                operands,
                output.tensor("rs_output")?,
                stream(main),
            )
        })
    }

    pub fn bulk_gather(
        &self,
        gemm: &GemmCallback,
        arguments: &GemmArguments,
        main: usize,
    ) -> Result<()> {
        self.call(gemm, arguments, main, |gemm, operands| {
            self.collective()?
                .bulk_all_gather(gemm, operands, stream(main))
        })
    }

    pub fn bulk_scatter(
        &self,
        gemm: &GemmCallback,
        arguments: &GemmArguments,
        output: &Matrix,
        scale_inv: usize,
        main: usize,
    ) -> Result<()> {
        self.call(gemm, arguments, main, |gemm, operands| {
            let (object, mut parts) = (self.collective()?, *self.core().buffer());
            if parts.dtype.size() > 1 {
                return object.bulk_reduce_scatter(gemm, operands, stream(main));
            }
            // A buffer of bytes holds a gradient, and so does B.
            if parts.dtype == DType::Byte && operands.b.dtype.is_fp8() {
                parts.dtype = operands.b.dtype;
            }
            parts.rowwise.scale_inv = scale_inv;
            // SAFETY: it is the object's buffer, and the caller keeps the scale.
            let parts = unsafe { Tensor::from_raw(parts) };
            object.bulk_reduce_scatter_fp8(
                gemm,
                operands,
                parts,
                output.tensor("rs_output")?,
                stream(main),
            )
        })
    }

    pub fn external_gather(&self, send: usize, receive: usize, main: usize) -> Result<()> {
        self.operation(main, || {
            self.collective()?
                .all_gather(&[stream(send), stream(receive)], stream(main))
        })
    }

    pub fn copy_into_buffer(
        &self,
        source: &Matrix,
        local: bool,
        rowwise: bool,
        on: usize,
    ) -> Result<()> {
        self.guard(|| {
            let source = source.tensor("the source")?;
            self.core()
                .copy_into_buffer(source, local, rowwise, stream(on))
        })
    }

    pub fn buffer_chunk(
        &self,
        source: &Matrix,
        offset: usize,
        rows: usize,
        cols: usize,
    ) -> Result<Matrix> {
        guarded(|| {
            self.in_buffer(
                source.tensor("the tensor")?.chunk(offset, rows, cols)?,
                offset,
            )
        })
    }

    /// As in TE, the scales are the source's first.
    pub fn slot_chunk(&self, source: &Matrix, slot: usize) -> Result<Matrix> {
        guarded(|| {
            let rows = self.core().slot(slot)?;
            self.in_buffer(
                source
                    .tensor("the tensor")?
                    .chunk(0, rows.rows, rows.cols)?,
                slot * rows.count(),
            )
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
        for usage in [&mut chunk.rowwise, &mut chunk.columnwise]
            .into_iter()
            .filter(|it| it.data != 0)
        {
            usage.data = buffer.rowwise.data + offset * size;
        }
        Ok(chunk.into())
    }
}
