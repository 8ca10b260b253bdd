//! CUDA graphs.

use super::context::Context;
use super::driver::{CUgraphExec, CUstream, driver, output};
use crate::device::Graph;
use crate::error::Result;
use crate::memory::Guard;
use crate::stream::Stream;

/// An instantiated graph.
pub(super) struct CudaGraph {
    context: Context,
    executable: CUgraphExec,
    _guard: Guard,
}

impl CudaGraph {
    /// Ends the stream's capture. Call it with the context current.
    ///
    /// # Safety
    /// The stream must be valid.
    pub unsafe fn end_capture(context: Context, stream: CUstream) -> Result<Self> {
        // SAFETY: the outputs are new handles, which the guards destroy once. An executable graph
        // needs its template no more, and the driver frees it only after its last launch has run.
        unsafe {
            let template = output(|graph| driver!(cuStreamEndCapture(stream, graph)))?;
            let _template = context.guard(move || driver!(cuGraphDestroy(template)));
            let executable =
                output(|graph| driver!(cuGraphInstantiateWithFlags(graph, template, 0)))?;
            Ok(Self {
                context,
                executable,
                _guard: context.guard(move || driver!(cuGraphExecDestroy(executable))),
            })
        }
    }
}

// The driver's graph objects are not safe for threads, which `&mut self` sees to.
impl Graph for CudaGraph {
    fn replay(&mut self, stream: Stream) -> Result<()> {
        let stream = stream.raw_on(self.context.id())?;
        // SAFETY: both handles are valid, and whoever began the capture vouches for its memory.
        let launch = || unsafe { driver!(cuGraphLaunch(self.executable, stream)) };
        self.context.run(launch)
    }
}
