//! Checks a constructor's arguments, and builds its object on all ranks or on none.

use std::pin::Pin;

use te_overlap::process::{self, CurrentDevice, ProcessOwned, guarded};
use te_overlap::{Collective, Direction, Options, PointToPoint, Result};
use te_overlap_device::ensure;
use te_overlap_userbuffers::refuse;

use crate::bootstrap::Callbacks;
use crate::ffi::{AllGatherCallback, Class, Construction};
use crate::gemm::GemmBackend;
use crate::layer::is_layer_installed;
use crate::matrix;
use crate::object::{Object, Overlap};

pub(crate) fn construct(
    arguments: &Construction,
    buffer_shape: &[usize],
    callback: Pin<&mut AllGatherCallback>,
) -> Result<Box<Object>> {
    guarded(|| {
        let bootstrap = &mut Callbacks::new(arguments, callback)?;
        let current = CurrentDevice::open();
        bootstrap.device = current.as_ref().ok().map(|current| current.device.clone());
        // A rank's group may have failed without the others knowing. Then all take new ones.
        loop {
            let prepare = || {
                let options = arguments.options(buffer_shape)?;
                let [rank, ranks] = arguments.place()?;
                let (current, settings) = (current.clone()?, process::settings()?);
                let group = process::group(current, settings, rank, ranks)?;
                Ok((group.device().create_event()?, group, options))
            };
            let (event, group, options) = prepare().map_err(|error| refuse(bootstrap, error))?;
            let mut ring = |direction| PointToPoint::new(&group, bootstrap, &options, direction);
            let overlap = match arguments.kind {
                Class::RingAllGather => ring(Direction::AllGather).map(Overlap::Ring),
                Class::RingReduceScatter => ring(Direction::ReduceScatter).map(Overlap::Ring),
                _ => Collective::new(&group, bootstrap, &options).map(Overlap::Collective),
            };
            if overlap.is_ok() || !group.is_retired() {
                let (overlap, current) = (overlap?, current?);
                let object = Box::new(Object {
                    overlap: ProcessOwned::new(overlap),
                    spare_event: ProcessOwned::new(event),
                    backend: GemmBackend::choose(&current, group.settings()),
                    current,
                });
                object.core().as_ref().report_as_object(&object.current);
                return Ok(object);
            }
        }
    })
}

impl Construction {
    /// The rank in the job, and the size of its group.
    fn place(&self) -> Result<[usize; 2]> {
        let (myrank, numranks, tp_size) = (self.myrank, self.numranks, self.tp_size);
        ensure!(
            tp_size > 0 && numranks % tp_size == 0,
            "tp_size is {tp_size}, which does not divide numranks, {numranks}"
        );
        ensure!(
            (0..numranks).contains(&myrank),
            "myrank is {myrank}, and numranks is {numranks}"
        );
        Ok([myrank, tp_size].map(|it| it.unsigned_abs() as usize))
    }

    fn options(&self, shape: &[usize]) -> Result<Options> {
        ensure!(
            shape.len() >= 2,
            "buffer_shape is {shape:?}, and needs two dimensions or more"
        );
        let rows = shape[..shape.len() - 1]
            .iter()
            .fold(1_usize, |rows, &it| rows.saturating_mul(it));
        let dtype = matrix::dtype("buffer_dtype", self.buffer_dtype)?;
        let mut options = Options::new(rows, shape[shape.len() - 1], dtype);
        (options.gemm_priority, options.comm_priority) = (self.gemm_priority, self.comm_priority);
        // TE's Python calls its objects from one thread at a time, in the same order on all ranks.
        options.shares_streams = is_layer_installed();

        // The cost model makes these choices, so they change nothing. A value that TE could not run
        // with, or ranks that differ, are still signs of a mistake.
        let hints = [
            ("num_splits", self.num_splits, 1),
            ("num_max_streams", self.num_max_streams, 1),
            ("comm_cga_size", self.comm_cga_size, 1),
            ("num_comm_sm", self.num_comm_sm, 0),
            ("atomic_gemm", self.atomic_gemm.into(), 0),
            ("aggregate", self.aggregate.into(), 0),
        ];
        for (name, value, least) in hints {
            ensure!(
                value >= least,
                "{name} is {value}, and must be at least {least}"
            );
            options.terms.push((name, value.to_string()));
        }
        Ok(options)
    }
}
