//! The events by which a step waits for steps on other lanes.

use te_overlap_device::{Device, Event, Reach, Result};
use te_overlap_plan::{Lane, Plan, Step, StepId};

use super::lanes::Streams;

#[derive(Default)]
struct StepEnd {
    /// Made when a plan first needs it, and kept.
    event: Option<Event>,
    /// Whether another step waits for it in this call.
    awaited: bool,
}

/// An event for each step that another waits for.
///
/// An event is recorded as late as it can be. With one hardware queue, a record that waits for a
/// GEMM can hold up steps of other lanes behind it.
#[derive(Default)]
pub(super) struct StepEvents {
    ends: Vec<StepEnd>,
    /// For each lane, its latest step, if that step's event is still to be recorded.
    unrecorded: [Option<StepId>; Lane::ALL.len()],
}

impl StepEvents {
    /// Makes the events that `plan` needs.
    pub fn prepare(&mut self, device: &dyn Device, plan: &Plan) -> Result<()> {
        self.unrecorded = Default::default();
        let ends = &mut self.ends;
        ends.resize_with(ends.len().max(plan.steps.len()), StepEnd::default);
        ends.iter_mut().for_each(|end| end.awaited = false);
        for &earlier in plan.steps.iter().flat_map(|step| &step.after) {
            let end = &mut ends[earlier];
            if end.event.is_none() {
                end.event = Some(device.create_event()?);
            }
            end.awaited = true;
        }
        Ok(())
    }

    /// Makes the step's lane wait for the steps that it comes after.
    pub fn await_predecessors(
        &mut self,
        device: &dyn Device,
        plan: &Plan,
        step: &Step,
        streams: &Streams,
    ) -> Result<()> {
        let lanes = step.after.iter().map(|&earlier| plan.steps[earlier].lane);
        for lane in lanes.chain([step.lane]).map(|lane| lane as usize) {
            if let Some(event) = self.unrecorded[lane].take().and_then(|id| self.event(id)) {
                device.record(event, streams[lane], Reach::Local)?;
            }
        }
        let mut events = step.after.iter().filter_map(|&earlier| self.event(earlier));
        events.try_for_each(|event| device.wait(streams[step.lane as usize], event, Reach::Local))
    }

    pub fn mark_queued(&mut self, id: StepId, step: &Step) {
        self.unrecorded[step.lane as usize] = self.ends[id].awaited.then_some(id);
    }

    fn event(&self, step: StepId) -> Option<&Event> {
        self.ends[step].event.as_ref()
    }
}
