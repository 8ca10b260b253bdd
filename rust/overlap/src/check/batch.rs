//! Queues many calls with no host synchronisation between them, and then checks every element.
//!
//! Each call's inputs and outputs have a place in pinned memory. Its stream copies the inputs from
//! there before the call, and the outputs there after it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use te_overlap_device::{Mapping, Memory, ensure};

use crate::{Device, Result, Stream, Tensor};

/// A tensor, and the values that it has before or after a call.
struct Contents<'a> {
    name: &'static str,
    tensor: Tensor<'a>,
    values: Box<dyn Fn() -> Vec<f32> + 'a>,
    /// Its bytes in the batch's pinned memory.
    place: Range<usize>,
}

/// What one call reads, and what it must write.
pub struct Call<'a> {
    name: String,
    stream: Stream<'a>,
    inputs: Vec<Contents<'a>>,
    outputs: Vec<Contents<'a>>,
}

impl<'a> Call<'a> {
    /// A call on `stream`, with no tensors yet.
    pub fn new(name: String, stream: Stream<'a>) -> Self {
        Self {
            name,
            stream,
            inputs: Vec::new(),
            outputs: Vec::new(),
        }
    }

    /// Has `tensor` filled with `values` before the call.
    pub fn input(&mut self, tensor: Tensor<'a>, values: impl Fn() -> Vec<f32> + 'a) {
        let (name, values, place) = ("an input", Box::new(values), 0..0);
        self.inputs.push(Contents {
            name,
            tensor,
            values,
            place,
        });
    }

    /// Has `tensor` compared with `values` after the call.
    pub fn output(
        &mut self,
        name: &'static str,
        tensor: Tensor<'a>,
        values: impl Fn() -> Vec<f32> + 'a,
    ) {
        let (values, place) = (Box::new(values), 0..0);
        self.outputs.push(Contents {
            name,
            tensor,
            values,
            place,
        });
    }
}

/// Holds up `stream` for `duration`, as a slow kernel would. It cannot be captured.
pub fn pause(device: &dyn Device, stream: Stream, duration: Duration) -> Result<()> {
    device.call_host(stream, Box::new(move || std::thread::sleep(duration)))
}

/// How many elements were compared, and how many were wrong.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    /// The elements that were compared.
    pub elements: usize,
    /// Those that differed from the reference.
    pub wrong: usize,
    /// Where the first wrong element is, and both its values.
    pub first_wrong: Option<String>,
}

impl Tally {
    /// Adds the counts of later calls.
    pub fn add(&mut self, later: Self) {
        self.elements += later.elements;
        self.wrong += later.wrong;
        self.first_wrong = self.first_wrong.take().or(later.first_wrong);
    }
}

/// Calls, with pinned memory for their data.
pub struct Batch<'a> {
    device: &'a dyn Device,
    calls: Vec<Call<'a>>,
    /// The same memory, as the CPU and as the device address it.
    host: Arc<Mapping>,
    pinned: Memory,
}

impl<'a> Batch<'a> {
    /// Computes all inputs. It involves no other rank.
    ///
    /// # Panics
    /// If the values of an input do not fill it.
    pub fn new(
        device: &'a dyn Device,
        calls: impl IntoIterator<Item = Result<Call<'a>>>,
    ) -> Result<Self> {
        let (mut calls, mut end) = (calls.into_iter().collect::<Result<Vec<_>>>()?, 0_usize);
        for call in &mut calls {
            for Contents {
                name,
                tensor,
                place,
                ..
            } in call.inputs.iter_mut().chain(&mut call.outputs)
            {
                tensor.raw_on(device.info().id, name)?;
                ensure!(tensor.rowwise.data != 0, "{name} has no row-wise data");
                let start = end.next_multiple_of(16);
                end = start + tensor.count() * tensor.dtype.size();
                *place = start..end;
            }
        }
        let (host, pinned) = device.allocate_host(end)?;
        // SAFETY: the memory is new, so nothing else uses it.
        let bytes = unsafe { std::slice::from_raw_parts_mut(host.address() as *mut u8, end) };
        for input in calls.iter().flat_map(|call| &call.inputs) {
            let values = (input.values)();
            assert_eq!(values.len(), input.tensor.count());
            input
                .tensor
                .dtype
                .encode(&values, &mut bytes[input.place.clone()]);
        }
        Ok(Self {
            device,
            calls,
            host,
            pinned,
        })
    }

    /// Queues all calls with their copies. `queue` gets each call's index and stream, and queues the
    /// call itself.
    pub fn queue(&mut self, mut queue: impl FnMut(usize, Stream<'a>) -> Result<()>) -> Result<()> {
        let (device, start) = (self.device, self.pinned.address());
        for (index, call) in self.calls.iter().enumerate() {
            for Contents { tensor, place, .. } in &call.inputs {
                // SAFETY: both ranges have this size, and their owners wait for the device.
                unsafe {
                    device.copy(
                        tensor.rowwise.data,
                        start + place.start,
                        place.len(),
                        call.stream,
                    )?
                };
            }
            queue(index, call.stream)?;
            for Contents { tensor, place, .. } in &call.outputs {
                // SAFETY: as above.
                unsafe {
                    device.copy(
                        start + place.start,
                        tensor.rowwise.data,
                        place.len(),
                        call.stream,
                    )?
                };
            }
        }
        Ok(())
    }

    /// Waits for the device, and compares every output. The calls are numbered from `first`.
    ///
    /// # Panics
    /// If the values of an output do not fill it.
    pub fn compare(self, first: usize) -> Result<Tally> {
        self.device.finish_all()?;
        // SAFETY: the device is idle, and only `self` queues work on this memory.
        let bytes = unsafe {
            std::slice::from_raw_parts(self.host.address() as *const u8, self.host.bytes())
        };
        let (mut tally, mut found) = (Tally::default(), Vec::new());
        for (number, call) in (first..).zip(&self.calls) {
            for Contents {
                name,
                tensor,
                values,
                place,
            } in &call.outputs
            {
                let right = values();
                assert_eq!(right.len(), tensor.count());
                found.resize(right.len(), 0.0);
                tensor.dtype.decode(&bytes[place.clone()], &mut found);
                let wrong = found
                    .iter()
                    .zip(&right)
                    .enumerate()
                    .filter(|(_, (found, right))| found != right);
                let describe = |(index, (found, right))| {
                    let (row, col, call) = (index / tensor.cols, index % tensor.cols, &call.name);
                    format!(
                        "call {number} ({call}) gave {found} in row {row}, column {col} of {name}, where {right} is right"
                    )
                };
                let count = wrong.clone().count();
                let first_wrong = wrong.take(count).map(describe).next();
                tally.add(Tally {
                    elements: right.len(),
                    wrong: count,
                    first_wrong,
                });
            }
        }
        Ok(tally)
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        let _ = self.device.finish_all();
    }
}
