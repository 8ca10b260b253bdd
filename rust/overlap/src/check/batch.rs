//! Queues many calls with no host synchronisation between them, and then checks every element.
//!
//! Each call has a place in pinned memory. Its stream copies the inputs from there before the call, and
//! the outputs over them after it.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use te_overlap_device::{Mapping, Memory, ensure};

use crate::{Device, Result, Stream, Tensor};

/// A tensor with its name and its values, row by row. Those are computed only when needed, since they
/// may be large.
type Entry<'a> = (Tensor<'a>, &'static str, Box<dyn Fn() -> Vec<f32> + 'a>);

/// What one call reads, and what it must write.
pub struct Call<'a> {
    name: String,
    stream: Stream<'a>,
    inputs: Vec<Entry<'a>>,
    outputs: Vec<Entry<'a>>,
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
        self.inputs.push((tensor, "an input", Box::new(values)));
    }

    /// Has `tensor` compared with `values` after the call.
    pub fn output(
        &mut self,
        name: &'static str,
        tensor: Tensor<'a>,
        values: impl Fn() -> Vec<f32> + 'a,
    ) {
        self.outputs.push((tensor, name, Box::new(values)));
    }
}

/// Lays tensors out from `start` on, and gives each with its bytes.
fn packed<'t, 'a>(
    entries: &'t [Entry<'a>],
    mut start: usize,
) -> impl Iterator<Item = (Range<usize>, &'t Entry<'a>)> {
    entries.iter().map(move |entry @ (tensor, ..)| {
        let bytes = start..start + tensor.count() * tensor.dtype.size();
        start = bytes.end.next_multiple_of(16);
        (bytes, entry)
    })
}

fn values_of((tensor, name, values): &Entry) -> Result<Vec<f32>> {
    let (values, count) = (values(), tensor.count());
    ensure!(values.len() == count, "the values do not fill {name}");
    Ok(values)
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
    /// Each with the offset of its place.
    calls: Vec<(usize, Call<'a>)>,
    /// The same memory, as the CPU and as the device address it.
    host: Arc<Mapping>,
    pinned: Memory,
}

impl<'a> Batch<'a> {
    /// Computes all inputs. It involves no other rank.
    pub fn new(
        device: &'a dyn Device,
        given: impl IntoIterator<Item = Result<Call<'a>>>,
    ) -> Result<Self> {
        let (mut calls, mut end) = (Vec::new(), 0_usize);
        for call in given {
            let (call, start) = (call?, end.next_multiple_of(16));
            for (bytes, (tensor, ..)) in
                packed(&call.inputs, start).chain(packed(&call.outputs, start))
            {
                let data = tensor.raw_on(device.info().id, &call.name)?.rowwise.data;
                ensure!(data != 0, "{} has no row-wise data", **tensor);
                end = end.max(bytes.end);
            }
            calls.push((start, call));
        }
        let (host, pinned) = device.allocate_host(end)?;
        // SAFETY: the memory is new, so nothing else uses it.
        let memory = unsafe { from_raw_parts_mut(host.address() as *mut u8, end) };
        for (start, call) in &calls {
            for (bytes, entry @ (tensor, ..)) in packed(&call.inputs, *start) {
                tensor.dtype.encode(&values_of(entry)?, &mut memory[bytes]);
            }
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
        for (index, (offset, call)) in self.calls.iter().enumerate() {
            let start = self.pinned.address() + offset;
            // SAFETY: each tensor has the size of its place, and the owners of both wait for the device.
            let copy = |to, from, bytes| unsafe { self.device.copy(to, from, bytes, call.stream) };
            for (place, (tensor, ..)) in packed(&call.inputs, start) {
                copy(tensor.rowwise.data, place.start, place.len())?;
            }
            queue(index, call.stream)?;
            for (place, (tensor, ..)) in packed(&call.outputs, start) {
                copy(place.start, tensor.rowwise.data, place.len())?;
            }
        }
        Ok(())
    }

    /// Waits for the device, and compares every output. The calls are numbered from `first`.
    pub fn compare(self, first: usize) -> Result<Tally> {
        self.device.finish_all()?;
        // SAFETY: the device is idle, and only `self` queues work on this memory.
        let memory = unsafe { from_raw_parts(self.host.address() as *const u8, self.host.bytes()) };
        let (mut tally, mut found) = (Tally::default(), Vec::new());
        for (number, (start, call)) in (first..).zip(&self.calls) {
            for (bytes, entry @ (tensor, name, _)) in packed(&call.outputs, *start) {
                let right = values_of(entry)?;
                found.resize(right.len(), 0.0);
                tensor.dtype.decode(&memory[bytes], &mut found);
                let pairs = || found.iter().zip(&right);
                tally.elements += right.len();
                tally.wrong += pairs().filter(|(found, right)| found != right).count();
                if tally.wrong > 0 && tally.first_wrong.is_none() {
                    let index = pairs().take_while(|(found, right)| found == right).count();
                    let (row, col) = (index / tensor.cols, index % tensor.cols);
                    tally.first_wrong = Some(format!(
                        "call {number} ({}) gave {} in row {row}, column {col} of {name}, where {} \
                         is right",
                        call.name, found[index], right[index]
                    ));
                }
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
