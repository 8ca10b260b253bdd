//! Enters an engine's calls in the ledger.

use std::num::NonZeroUsize;
use std::sync::{Mutex, OnceLock};

use lru::LruCache;
use te_overlap_device::{Result, Stream, lock};
use te_overlap_plan::{Operation, Problem, Transport};
use te_overlap_userbuffers::{CallId, Window};

use super::CurrentDevice;
use super::calls::Tally;
use super::ledger::{Carrier, Layer, Multiplier, expect_calls, ledger};
use crate::comm_gemm::{Call, Pattern};
use crate::engine::Engine;

/// How many weights' layers are found without their names being formatted.
const MAX_WEIGHTS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
/// TE names a buffer after its layer, with one of these.
const PASSES: [&str; 3] = ["_fprop", "_dgrad", "_wgrad"];

/// One engine's count of calls. They reach the report only once an entry has opened it, so those of
/// the first-contact check never do.
#[derive(Default)]
pub struct Account {
    calls: Tally,
    current: OnceLock<CurrentDevice>,
    names: Mutex<Names>,
}

/// What decides a call's layer.
#[derive(Default)]
struct Names {
    given: Option<&'static Layer>,
    /// Failing that: the layers by their weights' shapes, or with none the object's number.
    by_weight: Option<LruCache<(usize, usize), &'static Layer>>,
    latest: Option<&'static Layer>,
    runs_alone: bool,
}

/// Where in the ledger a call that has begun is to be counted, if anywhere.
pub(crate) struct Entry(Option<&'static Tally>);

impl Engine {
    /// Puts its calls and waits into the report, as one object's.
    pub fn report_as_object(&self, current: &CurrentDevice) {
        self.account().current.get_or_init(|| current.clone());
        expect_calls();
        ledger().add_group(self.group().protocol.waits());
    }

    /// The same for an engine that serves all layers. A call with no [layer](Account::set_layer)
    /// goes by its weight's shape.
    pub fn report_by_layer(&self, current: &CurrentDevice) {
        lock(&self.account().names).by_weight = Some(LruCache::new(MAX_WEIGHTS));
        self.report_as_object(current);
    }

    /// Has errors use TE's `name` for its buffer, and the report that buffer's layer.
    pub fn name_buffer(&self, name: &str) {
        self.window.set_name(name);
        let layer = PASSES.iter().find_map(|pass| name.strip_suffix(pass));
        (self.account()).set_layer(Some(Layer::named(layer.unwrap_or(name))));
    }
}

impl Account {
    /// How many calls have been queued, with the replays that have run by now.
    pub fn calls(&self) -> u64 {
        self.calls.total()
    }

    /// Says which layer the next calls belong to.
    pub fn set_layer(&self, layer: Option<&'static Layer>) {
        lock(&self.names).given = layer;
    }

    /// Says whether the next calls only stand in for ones with a GEMM, and so overlap nothing.
    pub fn set_runs_alone(&self, runs_alone: bool) {
        lock(&self.names).runs_alone = runs_alone;
    }

    /// That of the latest call to have begun, if the account is open.
    pub fn layer_name(&self) -> Option<&'static str> {
        lock(&self.names).latest.map(|layer| &*layer.name)
    }

    /// Counts the latest call as checked. `stream` is part of `capture`, if there is one.
    pub fn count_checked(&self, capture: Option<u64>, stream: Stream) -> Result<()> {
        let latest = lock(&self.names).latest;
        if let Some((layer, current)) = latest.zip(self.current.get()) {
            layer.checked.add(current.graph(capture, stream)?);
        }
        Ok(())
    }

    /// Finds the layer of a call that is beginning, and tells the watchdog.
    pub(crate) fn enter(
        &self,
        window: &Window,
        call: CallId,
        problem: &Problem,
        is_fused: bool,
    ) -> Entry {
        if self.current.get().is_none() {
            return Entry(None);
        }
        let (names, (k, n)) = (&mut *lock(&self.names), (problem.k, problem.m));
        let layer = match (names.given, &mut names.by_weight) {
            (Some(layer), _) => layer,
            (None, Some(known)) => known.get_or_insert((k, n), || Layer::of_weight(k, n)),
            (None, None) => {
                let name = format!("object {}", window.number());
                *names.given.insert(Layer::named(&name))
            }
        };
        names.latest = Some(layer);
        window.tag(call, problem.is_captured, layer.tag);
        if names.runs_alone {
            return Entry(Some(&layer.alone));
        }
        let gemm = match is_fused {
            true => Multiplier::Fused,
            false => Multiplier::Library,
        };
        let carrier = match problem.transport {
            Transport::Messages => Carrier::Nccl,
            Transport::Copies | Transport::Multicast => Carrier::SharedBuffers,
        };
        Entry(Some(layer.path(problem.operation, gemm, carrier)))
    }

    /// Counts a call that has been queued on `stream`.
    pub(crate) fn count(&self, entry: Entry, capture: Option<u64>, stream: Stream) -> Result<()> {
        let graph = (self.current.get()).map_or(Ok(None), |it| it.graph(capture, stream))?;
        (entry.0.into_iter().chain([&self.calls])).for_each(|tally| tally.add(graph));
        Ok(())
    }
}

/// Counts a call that cuBLASMp has queued on `stream`, with no engine. It goes by its global weight.
pub fn count_on_cublasmp(call: &Call, current: &CurrentDevice, stream: Stream) -> Result<()> {
    let operation = match call.pattern {
        Pattern::AllGather => Operation::GatherGemm,
        Pattern::ReduceScatter => Operation::GemmScatter,
        Pattern::AllReduce => Operation::GemmAllReduce,
    };
    let graph = current.graph(current.device.capture_of(stream)?, stream)?;
    let layer = Layer::of_weight(call.shape.k, call.shape.m);
    (layer.path(operation, Multiplier::Library, Carrier::CublasMp)).add(graph);
    Ok(())
}
