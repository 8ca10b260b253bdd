//! The threads that run the host device's work, and the points at which they wait for each other.
//!
//! Work that panics ends the device, as a fault ends a CUDA context: no more work runs on any of its
//! streams, so nothing passes garbage on. Points are still passed, so no stream waits for ever.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::JoinHandle;

use scopeguard::{ScopeGuard, guard};

use crate::error::{Error, Result};
use crate::lock;

type Work = Box<dyn FnOnce() + Send>;

/// A place in a stream's work, which the stream passes once.
#[derive(Clone, Default)]
pub(super) struct Point(Arc<OnceLock<()>>);

impl Point {
    pub fn passed() -> Self {
        Self(Arc::new(OnceLock::from(())))
    }

    pub fn has_passed(&self) -> bool {
        self.0.get().is_some()
    }

    /// The work that passes it. Dropping that work unrun does so too.
    pub fn pass(&self) -> impl FnOnce() + Send + use<> {
        let passing = guard(self.0.clone(), |point| *point.get_or_init(|| ()));
        move || drop(passing)
    }

    /// The work that waits until it has been passed.
    pub fn wait(&self) -> impl FnOnce() + Send + use<> {
        let point = self.0.clone();
        move || *point.wait()
    }
}

/// All workers of one device.
#[derive(Default)]
pub(super) struct Workers {
    queues: Mutex<Vec<Weak<Queue>>>,
    has_panicked: Arc<AtomicBool>,
}

impl Workers {
    pub fn add(&self) -> Worker {
        let queue = Arc::new(Queue {
            thread: Mutex::default(),
            has_panicked: self.has_panicked.clone(),
        });
        let mut queues = lock(&self.queues);
        queues.retain(|known| known.strong_count() > 0);
        queues.push(Arc::downgrade(&queue));
        // It waits while it still holds the queue, so that `finish_all` on another thread finds that.
        guard(queue, |queue| _ = queue.finish())
    }

    /// An error once any work has panicked.
    pub fn check(&self) -> Result<()> {
        match self.has_panicked.load(SeqCst) {
            true => Err(panicked()),
            false => Ok(()),
        }
    }

    /// Waits for every worker, also after an error: the caller may be about to free their memory.
    pub fn finish_all(&self) -> Result<()> {
        let queues = lock(&self.queues).clone();
        let mut outcome = Ok(());
        for queue in queues.iter().filter_map(Weak::upgrade) {
            outcome = outcome.and(queue.finish());
        }
        outcome
    }
}

/// Dropping it waits for all work.
pub(super) type Worker = ScopeGuard<Arc<Queue>, fn(Arc<Queue>)>;

/// Runs work in order, on a thread that starts with the first.
pub(super) struct Queue {
    thread: Mutex<Option<(Sender<Work>, JoinHandle<()>)>>,
    /// The device's.
    has_panicked: Arc<AtomicBool>,
}

fn panicked() -> Error {
    Error::System("a host stream has panicked".into())
}

impl Queue {
    pub fn push(&self, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut thread = lock(&self.thread);
        let (sender, _) = match &mut *thread {
            Some(running) => running,
            unstarted => {
                let (sender, receiver) = channel::<Work>();
                let has_panicked = self.has_panicked.clone();
                let run = move |work: Work| {
                    if !has_panicked.load(SeqCst) && catch_unwind(AssertUnwindSafe(work)).is_err() {
                        has_panicked.store(true, SeqCst);
                    }
                };
                let handle = std::thread::Builder::new()
                    .name("te-overlap-lane".into())
                    .spawn(move || receiver.into_iter().for_each(run))
                    .map_err(Error::os("starting a stream's thread"))?;
                unstarted.insert((sender, handle))
            }
        };
        sender.send(Box::new(work)).map_err(|_| panicked())
    }

    /// Blocks until the work so far has run.
    pub fn finish(&self) -> Result<()> {
        if lock(&self.thread).is_none() {
            return Ok(());
        }
        // After a panic the thread drops its work, and with that the sender.
        let (reached, wait) = channel();
        self.push(move || _ = reached.send(()))?;
        wait.recv().map_err(|_| panicked())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Some((sender, handle)) = lock(&self.thread).take() {
            drop(sender);
            let _ = handle.join();
        }
    }
}
