//! Replays what a capture has recorded.

use super::capture::{Action, ORIGIN, Recording, Step};
use super::stream::HostStream;
use super::worker::{Point, Worker, Workers};
use crate::device::Graph;
use crate::error::Result;
use crate::identity::DeviceId;
use crate::lock;
use crate::stream::Stream;

/// Each lane has a thread of its own, so the lanes run side by side, and apart from the streams
/// that they were captured on.
pub(super) struct HostGraph {
    device: DeviceId,
    steps: Vec<Step>,
    lanes: Vec<Worker>,
}

impl HostGraph {
    pub fn new(device: DeviceId, recording: Recording, workers: &Workers) -> Self {
        Self {
            device,
            steps: recording.steps,
            lanes: (0..recording.lanes).map(|_| workers.add()).collect(),
        }
    }
}

impl Graph for HostGraph {
    fn replay(&mut self, stream: Stream) -> Result<()> {
        let stream = HostStream::of(stream, self.device)?;
        stream.forbid_in_capture("replaying a graph")?;
        // All work lies between the start and the end of lane 0, as the other lanes fork from it
        // and are joined to it. That also orders the replays.
        let (start, end) = (Point::default(), Point::default());
        stream.run_once(start.pass())?;
        self.lanes[ORIGIN].push(start.wait())?;

        let points: Vec<_> = self.steps.iter().map(|_| Point::default()).collect();
        for (step, point) in self.steps.iter().zip(&points) {
            let lane = &self.lanes[step.lane];
            match &step.action {
                Action::Run(work) => {
                    let work = work.clone();
                    lane.push(move || work())?;
                }
                Action::Mark => lane.push(point.pass())?,
                Action::AwaitMark(mark) => lane.push(points[*mark].wait())?,
                // As on CUDA, events count in the order in which replays and other work are queued.
                Action::RecordEvent(event) => {
                    lane.push(point.pass())?;
                    *lock(event) = point.clone();
                }
                Action::AwaitEvent(event) => lane.push(lock(event).wait())?,
            }
        }
        self.lanes[ORIGIN].push(end.pass())?;
        stream.run_once(end.wait())
    }
}
