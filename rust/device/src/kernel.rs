//! What a device needs to know of a kernel: its CUDA source, its launch and its host twin.

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::ptr::from_ref;

use crate::dtype::DType;
use crate::error::Result;
use crate::memory::Address;
use crate::stream::Event;

/// A file of CUDA C++, built into the library by [`source!`](crate::source).
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Source {
    /// What `#include` and the compiler's messages call it.
    pub name: &'static str,
    /// Its contents.
    pub text: &'static str,
}

/// The [`Source`] of the named file, which lies beside the Rust file that uses this.
#[macro_export]
macro_rules! source {
    ($name:literal) => {
        $crate::Source {
            name: $name,
            text: include_str!($name),
        }
    };
}

/// Kernels that are compiled together. Its address identifies it, so it must be a `static`.
pub struct Program {
    /// The file to compile.
    pub source: Source,
    /// All that the file includes, directly or not, but `base.cuh`, which every program gets.
    pub headers: &'static [Source],
    /// Its `extern "C" __global__` functions.
    pub entries: &'static [&'static CStr],
    /// It uses instructions that later GPUs lack, such as `wgmma`, and is compiled for `sm_90a` or
    /// the like.
    pub is_arch_specific: bool,
    /// The most dynamic shared memory that a launch asks for.
    pub max_shared_bytes: u32,
}

impl Program {
    /// One file that runs on any GPU, with no dynamic shared memory.
    pub const fn portable(source: Source, entries: &'static [&'static CStr]) -> Self {
        Self {
            source,
            headers: &[],
            entries,
            is_arch_specific: false,
            max_shared_bytes: 0,
        }
    }

    /// The program as it is compiled with `defines`.
    pub fn variant<'a>(&'static self, defines: &'a [Define]) -> Variant<'a> {
        Variant {
            program: self,
            defines,
            header: None,
        }
    }

    /// Queues the first entry, compiled with no macros.
    ///
    /// # Safety
    /// As [`Launcher::launch`].
    pub unsafe fn launch(
        &'static self,
        gpu: &dyn Launcher,
        grid: Grid,
        arguments: &[Argument],
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { gpu.launch(self.variant(&[]), 0, grid, arguments) }
    }
}

impl PartialEq for Program {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

/// A macro that is set when a program is compiled, and its value, such as the width of a tile.
pub type Define = (&'static str, usize);

/// A program with all that is chosen when it is compiled. Each variant is cached and loaded by itself.
#[derive(Clone, Copy, PartialEq)]
pub struct Variant<'a> {
    /// The source.
    pub program: &'static Program,
    /// The macros, always in the same order.
    pub defines: &'a [Define],
    /// One more header, of which there are several to choose from, such as a GEMM's epilogue.
    pub header: Option<Source>,
}

/// Points to the value of one of a kernel's parameters.
#[repr(transparent)]
pub struct Argument<'a>(*const c_void, PhantomData<&'a ()>);

impl<'a> Argument<'a> {
    /// `T` must have the parameter's layout.
    pub fn of<T>(value: &'a T) -> Self {
        Self(from_ref(value).cast(), PhantomData)
    }
}

/// The size of a launch, in one dimension.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// How many blocks.
    pub blocks: u32,
    /// Threads in each block.
    pub threads: u32,
    /// Dynamic shared memory for each block.
    pub shared_bytes: u32,
}

impl Grid {
    /// With no dynamic shared memory.
    pub const fn new(blocks: u32, threads: u32) -> Self {
        Self {
            blocks,
            threads,
            shared_bytes: 0,
        }
    }
}

/// A row-major tensor that a kernel moves in tiles, with the tensor memory accelerator.
#[derive(Clone, Copy, Debug)]
pub struct TiledTensor {
    /// A multiple of 16, as are the bytes in a row.
    pub address: Address,
    /// The elements' type. A kernel may also add to any but FP8.
    pub dtype: DType,
    /// Planes, rows and columns.
    pub shape: [usize; 3],
    /// Rows and columns. A tile's rows have 64 or 128 bytes, and are swizzled at that width.
    pub tile: [usize; 2],
}

/// A `CUtensorMap`, which describes a [`TiledTensor`] to a kernel.
#[repr(C, align(128))]
pub struct TensorMap(pub(crate) [u64; 16]);

/// Launches loaded code on one stream of a GPU.
pub trait Launcher {
    /// The map for a kernel's arguments.
    fn tensor_map(&self, tensor: &TiledTensor) -> Result<TensorMap>;

    /// Queues the function at index `entry` of a program's entries. Unless the variant is built in,
    /// its first launch [loads](crate::Device::compile) it.
    ///
    /// # Safety
    /// The arguments must match the function's parameters, and keep the rules of
    /// [`Device`](crate::Device).
    unsafe fn launch(
        &self,
        variant: Variant,
        entry: usize,
        grid: Grid,
        arguments: &[Argument],
    ) -> Result<()>;
}

/// A kernel's work on the CPU. A replayed graph runs it again. It must touch device memory only
/// through [`host_memory`](crate::host_memory) or atomics.
pub type HostTwin = Box<dyn Fn() + Send + Sync>;

/// One launch of a kernel, with its arguments.
///
/// # Safety
/// Both methods need the arguments' addresses to keep the rules of [`Device`](crate::Device).
#[allow(clippy::missing_safety_doc, reason = "the trait states it once")]
pub trait Kernel {
    /// Queues it on a GPU.
    unsafe fn launch(&self, gpu: &dyn Launcher) -> Result<()>;
    /// The same work for a host stream.
    unsafe fn host_twin(&self) -> HostTwin;
    /// An event that the launch records for the kernel's start. A stream that waits for it is queued
    /// behind the launch, in a graph too, but sees none of the kernel's writes by that. CUDA does not
    /// promise that the stream goes on before the kernel ends.
    fn start_event(&self) -> Option<&Event> {
        None
    }
}
