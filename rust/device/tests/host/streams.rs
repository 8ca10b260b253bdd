//! What lets an owner of memory rely on `finish_all` before it frees that.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::channel;
use std::time::Duration;

use te_overlap_device::{Device, Error, Reach, Result, Stream};

use crate::common::Buffer;
use crate::common::graphs::{Bench, add};
use crate::{PATIENCE, host};

/// Queues slow work, and returns what it sets at its end.
fn slow_work(device: &dyn Device, stream: Stream) -> Result<Arc<AtomicBool>> {
    let done = Arc::new(AtomicBool::new(false));
    let flag = done.clone();
    let work = move || {
        std::thread::sleep(Duration::from_millis(100));
        flag.store(true, SeqCst);
    };
    device.call_host(stream, Box::new(work)).map(|()| done)
}

#[test]
fn another_devices_streams_and_events_are_refused() -> Result<()> {
    let (ours, theirs) = (Bench::new(&host()), Bench::new(&host()));
    let (device, foreign) = (&ours.device, theirs.origin.stream());
    let number = Buffer::of_f32(device, &[1.0]);
    ours.begin(ours.origin.stream())?;
    let mut graph = device.end_capture(ours.origin.stream())?;
    let outcomes = [
        add(&**device, &number, &number, foreign),
        // SAFETY: the buffer waits for the device before it is freed.
        unsafe { device.copy(number.address(), number.address(), 4, foreign) },
        device.call_host(foreign, Box::new(|| ())),
        device.finish_stream(foreign),
        device.record(&ours.event, foreign, Reach::Local),
        device.record(&theirs.event, ours.origin.stream(), Reach::Local),
        device.wait(ours.origin.stream(), &theirs.event, Reach::Local),
        graph.replay(foreign),
    ];
    for (index, outcome) in outcomes.into_iter().enumerate() {
        let refused = matches!(&outcome, Err(Error::Invalid(text)) if text.contains("another"));
        assert!(refused, "call {index}: {outcome:?}");
    }
    Ok(())
}

#[test]
fn finish_all_waits_for_a_stream_that_another_thread_is_dropping() -> Result<()> {
    let device = host();
    let stream = device.create_stream(0)?;
    let done = slow_work(&*device, stream.stream())?;
    let dropping = std::thread::spawn(move || drop(stream));
    std::thread::sleep(Duration::from_millis(20));
    device.finish_all()?;
    assert!(done.load(SeqCst));
    dropping.join().unwrap();
    Ok(())
}

#[test]
fn finish_all_waits_for_the_other_streams_when_one_has_panicked() -> Result<()> {
    let device = host();
    let (broken, sound) = (device.create_stream(0)?, device.create_stream(0)?);
    let (done, (start, has_started)) = (Arc::new(AtomicBool::new(false)), channel());
    let flag = done.clone();
    let work = move || {
        start.send(()).unwrap();
        std::thread::sleep(Duration::from_millis(100));
        flag.store(true, SeqCst);
    };
    device.call_host(sound.stream(), Box::new(work))?;
    has_started.recv_timeout(PATIENCE).unwrap();
    device.call_host(broken.stream(), Box::new(|| panic!("on purpose")))?;
    assert!(device.finish_all().is_err());
    assert!(done.load(SeqCst));
    Ok(())
}

/// Threads that stand for processes have streams that wait for each other.
#[test]
fn finish_all_does_not_wait_for_another_device() -> Result<()> {
    let (ours, theirs) = (host(), host());
    let (stream, (release, held)) = (theirs.create_stream(0)?, channel());
    let wait = move || held.recv_timeout(PATIENCE).unwrap();
    theirs.call_host(stream.stream(), Box::new(wait))?;
    ours.finish_all()?;
    release.send(()).unwrap();
    theirs.finish_all()
}

#[test]
fn work_that_panics_ends_the_device_and_leaves_no_stream_waiting() -> Result<()> {
    let device = host();
    let (first, second) = (device.create_stream(0)?, device.create_stream(0)?);
    let (event, (release, hold)) = (device.create_event()?, channel::<()>());
    device.call_host(
        first.stream(),
        Box::new(move || panic!("as planned: {:?}", hold.recv())),
    )?;
    device.record(&event, first.stream(), Reach::Local)?;
    device.wait(second.stream(), &event, Reach::Local)?;
    let has_run = slow_work(&*device, second.stream())?;
    drop(release);
    assert!(device.finish_stream(second.stream()).is_err());
    assert!(device.check().is_err() && !has_run.load(SeqCst));
    Ok(())
}
