//! The parent's side.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use crate::Control;

/// What a rank's standard output and error are. Its standard input is always the socket.
#[derive(Clone, Copy)]
pub enum Outputs {
    /// Both go to this process's standard error, so that nothing a library prints mixes with the
    /// results. The rank writes to the socket through its standard input.
    ToStderr,
    /// Standard output is the socket too, and standard error becomes [`Event::Printed`].
    Captured,
}

/// What a rank has done.
#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// It has sent this line.
    Sent(String),
    /// It has joined an all-gather. If it was the last, all ranks have been sent the result.
    Gathering,
    /// It has said why it is about to exit.
    Failed(String),
    /// It has written this line to a captured standard error.
    Printed(String),
    /// It has closed its socket, which it does by exiting. Only printed lines can follow.
    Ended {
        /// Whether it exited with status 0.
        success: bool,
        /// Its status, in words.
        how: String,
    },
}

/// A rank's number and the line that it has sent or printed, or `None` once its socket has closed.
type Input = (usize, Option<Event>);

struct Rank {
    process: Child,
    socket: UnixStream,
    /// Its share of the all-gather that is under way.
    share: Option<String>,
    ended: bool,
}

/// Processes, a rank each. Dropping this kills them.
pub struct Ranks {
    ranks: Vec<Rank>,
    inputs: Receiver<Input>,
    patience: Duration,
}

impl Ranks {
    /// Starts a rank for each command. A rank gets `patience` to take a line, and to finish exiting.
    pub fn start(
        commands: impl IntoIterator<Item = Command>,
        outputs: Outputs,
        patience: Duration,
    ) -> io::Result<Self> {
        let (sender, inputs) = channel();
        let mut started = Self {
            ranks: Vec::new(),
            inputs,
            patience,
        };
        for (rank, command) in commands.into_iter().enumerate() {
            let program = command.get_program().display().to_string();
            started.add(command, outputs, &sender).map_err(|cause| {
                let text = format!("cannot run {program} as rank {rank}: {cause}");
                io::Error::new(cause.kind(), text)
            })?;
        }
        Ok(started)
    }

    /// Consumes `command`, which holds the rank's end of the socket and would keep it from closing.
    fn add(
        &mut self,
        mut command: Command,
        outputs: Outputs,
        to: &Sender<Input>,
    ) -> io::Result<()> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_write_timeout(Some(self.patience))?;
        let lines = lines_of(socket.try_clone()?).map(Event::Sent).map(Some);
        command.stdin(OwnedFd::from(theirs.try_clone()?));
        match outputs {
            Outputs::ToStderr => command.stdout(io::stderr()),
            Outputs::Captured => command.stdout(OwnedFd::from(theirs)).stderr(Stdio::piped()),
        };
        let mut process = command.spawn()?;
        let printed = process.stderr.take();
        let rank = self.ranks.len();
        self.ranks.push(Rank {
            process,
            socket,
            share: None,
            ended: false,
        });
        if let Some(printed) = printed {
            pass_on(lines_of(printed).map(Event::Printed).map(Some), rank, to)?;
        }
        pass_on(lines.chain([None]), rank, to)
    }

    /// How many ranks were started.
    pub fn count(&self) -> usize {
        self.ranks.len()
    }

    /// Whether every rank's [`Event::Ended`] has been returned.
    pub fn all_ended(&self) -> bool {
        self.ranks.iter().all(|rank| rank.ended)
    }

    /// Whether `rank` has neither ended nor is waiting for the others in an all-gather.
    pub fn is_working(&self, rank: usize) -> bool {
        !self.ranks[rank].ended && self.ranks[rank].share.is_none()
    }

    /// Sends a line. There is no error: a rank that cannot take it is seen to end, or to stall.
    pub fn send(&self, rank: usize, line: &str) {
        let _ = (&self.ranks[rank].socket).write_all(format!("{line}\n").as_bytes());
    }

    /// Sends every rank the same line.
    pub fn send_to_all(&self, line: &str) {
        (0..self.count()).for_each(|rank| self.send(rank, line));
    }

    /// The next event and its rank, if one comes before `deadline`. All-gathers are served only
    /// during this call.
    pub fn next_event(&mut self, deadline: Instant) -> Option<(usize, Event)> {
        let left = deadline.saturating_duration_since(Instant::now());
        let (rank, input) = self.inputs.recv_timeout(left).ok()?;
        let event = match input {
            Some(Event::Sent(line)) => match serde_json::from_str(&line) {
                Ok(Control::Gather(share)) => {
                    self.gather(rank, share);
                    Event::Gathering
                }
                Ok(Control::Error(cause)) => Event::Failed(cause),
                Err(_) => Event::Sent(line),
            },
            Some(printed) => printed,
            None => self.ranks[rank].reap(self.patience),
        };
        Some((rank, event))
    }

    fn gather(&mut self, rank: usize, share: String) {
        self.ranks[rank].share = Some(share);
        if self.ranks.iter().all(|rank| rank.share.is_some()) {
            let shares = self.ranks.iter_mut().filter_map(|rank| rank.share.take());
            let all: String = shares.collect();
            self.send_to_all(&all);
        }
    }

    /// Kills the ranks without waiting for them, so that several groups can end at once.
    pub fn kill(&mut self) {
        for rank in &mut self.ranks {
            let _ = rank.process.kill();
        }
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.kill();
        for rank in &mut self.ranks {
            rank.reap(self.patience);
        }
    }
}

impl Rank {
    /// Waits for the process. One that is stuck in the GPU's driver may not go in time.
    fn reap(&mut self, patience: Duration) -> Event {
        self.ended = true;
        let start = Instant::now();
        let (success, how) = loop {
            match self.process.try_wait() {
                Ok(Some(status)) => break (status.success(), status.to_string()),
                Ok(None) if start.elapsed() < patience => thread::sleep(Duration::from_millis(2)),
                Ok(None) | Err(_) => break (false, "a process that lingers".to_owned()),
            }
        };
        Event::Ended { success, how }
    }
}

fn lines_of(source: impl Read) -> impl Iterator<Item = String> {
    let lines = BufReader::new(source).split(b'\n').map_while(Result::ok);
    lines.map(|line| String::from_utf8_lossy(&line).into_owned())
}

/// Reads `inputs` on a thread, which ends when they do or when nobody listens.
fn pass_on(
    mut inputs: impl Iterator<Item = Option<Event>> + Send + 'static,
    rank: usize,
    sender: &Sender<Input>,
) -> io::Result<()> {
    let sender = sender.clone();
    let read = move || inputs.all(|input| sender.send((rank, input)).is_ok());
    thread::Builder::new().spawn(read).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    fn start(scripts: &[&str]) -> Ranks {
        let commands = scripts.iter().map(|script| {
            let mut command = Command::new("sh");
            command.args(["-c", script]);
            command
        });
        Ranks::start(commands, Outputs::Captured, PATIENCE).unwrap()
    }

    /// Each rank's events, until all have exited.
    fn events(mut ranks: Ranks) -> Vec<Vec<Event>> {
        let mut events: Vec<Vec<Event>> = (0..ranks.count()).map(|_| Vec::new()).collect();
        let deadline = Instant::now() + PATIENCE;
        while let Some((rank, event)) = ranks.next_event(deadline) {
            events[rank].push(event);
        }
        assert!(ranks.all_ended());
        events
    }

    #[test]
    fn shares_come_back_in_rank_order_whoever_is_first() {
        let mut ranks = start(&[
            r#"read go; echo '{"gather":"aa"}'; read all; echo $all"#,
            r#"echo '{"gather":"bb"}'; read all; echo $all"#,
        ]);
        let first = ranks.next_event(Instant::now() + PATIENCE);
        assert_eq!(first, Some((1, Event::Gathering)));
        assert!(ranks.is_working(0) && !ranks.is_working(1));
        ranks.send(0, "go");
        for events in events(ranks) {
            assert!(events.contains(&Event::Sent("aabb".into())), "{events:?}");
        }
    }

    #[test]
    fn a_rank_that_fails_gives_its_cause_its_output_and_its_status() {
        let script = r#"echo oops >&2; echo '{"error":"no GPU"}'; exit 3"#;
        let events = &events(start(&[script]))[0];
        assert!(events.contains(&Event::Printed("oops".into())));
        assert!(events.contains(&Event::Failed("no GPU".into())));
        let (success, how) = (false, "exit status: 3".into());
        assert!(events.contains(&Event::Ended { success, how }));
    }

    #[test]
    fn a_silent_rank_times_out_and_goes_with_its_group() {
        let mut ranks = start(&["exec sleep 600"]);
        let soon = Instant::now() + Duration::from_millis(20);
        assert_eq!(ranks.next_event(soon), None);
        let entry = format!("/proc/{}", ranks.ranks[0].process.id());
        drop(ranks);
        assert!(!std::fs::exists(entry).unwrap());
    }
}
