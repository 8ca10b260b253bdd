//! Passes file descriptors between the ranks of a job that share a host.
//!
//! Each rank binds an [`Endpoint`], publishes its [`Ticket`] through the job's own all-gather and
//! calls [`Endpoint::exchange`].
//!
//! ```
//! use std::os::fd::AsFd;
//! use std::time::{Duration, Instant};
//! use te_overlap_ipcsocket::Endpoint;
//!
//! let (first, second) = (Endpoint::bind()?, Endpoint::bind()?);
//! let tickets = [first.ticket(), second.ticket()];
//! let deadline = Instant::now() + Duration::from_secs(60);
//! let file = std::fs::File::open("/dev/null")?;
//!
//! let giver = std::thread::spawn(move || second.exchange(1, &tickets, &[file.as_fd()], deadline));
//! let received = first.exchange(0, &tickets, &[], deadline)?;
//! assert_eq!(received[1].len(), 1);
//! # giver.join().unwrap()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Trust
//!
//! Anyone in the network namespace can see the sockets' names and connect. A descriptor goes only
//! to the process that listens under a ticket's name, runs as the same user and knows the secrets in
//! the tickets, and is taken only from such a process. Whoever can read the all-gather's traffic or a
//! rank's memory is trusted. A [`Mailbox`] has no ticket, and so promises less.
#![forbid(unsafe_code)]

mod endpoint;
mod error;
mod exchange;
mod lobby;
mod mailbox;
mod socket;
mod ticket;

pub use endpoint::Endpoint;
pub use error::Error;
pub use mailbox::Mailbox;
pub use ticket::Ticket;

/// The most descriptors that a rank can give in one exchange.
pub const MAX_DESCRIPTORS: usize = 4;
