//! Exchanges between honest ranks, which are threads here.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::thread::JoinHandleExt;
use std::thread;
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};
use te_overlap_ipcsocket::{Endpoint, Error, Mailbox, Ticket};

/// A deadline that only a hang reaches.
fn patient() -> Instant {
    Instant::now() + Duration::from_secs(120)
}

fn soon() -> Instant {
    Instant::now() + Duration::from_millis(50)
}

fn file_saying(text: &str) -> File {
    let mut file = File::from(memfd_create(c"test", MFdFlags::MFD_CLOEXEC).unwrap());
    file.write_all(text.as_bytes()).unwrap();
    file
}

fn text_of(descriptor: OwnedFd) -> String {
    let flags = fcntl(&descriptor, FcntlArg::F_GETFD).unwrap();
    assert_eq!(flags, FdFlag::FD_CLOEXEC.bits());
    let mut text = [0; 64];
    let length = File::from(descriptor).read_at(&mut text, 0).unwrap();
    String::from_utf8_lossy(&text[..length]).into_owned()
}

fn group(ranks: usize) -> (Vec<Endpoint>, Vec<Ticket>) {
    let endpoints: Vec<_> = (0..ranks).map(|_| Endpoint::bind().unwrap()).collect();
    let travelled = |it: &Endpoint| Ticket::from_bytes(&it.ticket().to_bytes());
    let tickets = endpoints.iter().map(travelled).collect();
    (endpoints, tickets)
}

/// Runs `rounds` exchanges with no barrier. `count(rank, round)` is how many files a rank gives.
fn check_group(ranks: usize, rounds: usize, count: fn(usize, usize) -> usize) {
    let (endpoints, tickets) = group(ranks);
    let texts = |rank, round| (0..count(rank, round)).map(move |i| format!("{rank} {round} {i}"));
    let run = |rank: usize, endpoint: Endpoint| {
        for round in 0..rounds {
            let files: Vec<_> = texts(rank, round).map(|it| file_saying(&it)).collect();
            let mine: Vec<_> = files.iter().map(AsFd::as_fd).collect();
            let received = endpoint.exchange(rank, &tickets, &mine, patient()).unwrap();
            assert_eq!(received.len(), ranks);
            for (peer, descriptors) in received.into_iter().enumerate() {
                let found: Vec<_> = descriptors.into_iter().map(text_of).collect();
                let expected: Vec<_> = texts(peer, round).filter(|_| peer != rank).collect();
                assert_eq!(found, expected);
            }
        }
    };
    thread::scope(|scope| {
        for (rank, endpoint) in endpoints.into_iter().enumerate() {
            scope.spawn(move || run(rank, endpoint));
        }
    });
}

#[test]
fn every_rank_gets_each_peers_descriptors_round_after_round() {
    for ranks in [1, 2, 3, 8] {
        check_group(ranks, 30, |rank, round| (rank + round) % 5);
    }
}

#[test]
fn two_groups_on_a_host_are_independent() {
    thread::scope(|scope| {
        scope.spawn(|| check_group(3, 20, |_, _| 1));
        scope.spawn(|| check_group(3, 20, |_, _| 2));
    });
}

#[test]
fn seventy_two_ranks_as_threads() {
    // All ranks share this process's descriptor table.
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    check_group(72, 1, |_, _| 1);
}

#[test]
fn a_peer_that_has_gone_is_named_without_waiting_for_a_silent_one() {
    let (mut endpoints, tickets) = group(3);
    endpoints.pop();
    let error = endpoints[0].exchange(0, &tickets, &[], patient());
    assert_eq!(
        error.unwrap_err().to_string(),
        "rank 2 has exited or given up, or cannot be reached from this host and network namespace \
         (Connection refused (os error 111))"
    );
}

#[test]
fn a_silent_peer_is_named_and_the_failure_reaches_it() {
    let (endpoints, tickets) = group(2);
    let error = endpoints[0].exchange(0, &tickets, &[], soon()).unwrap_err();
    assert!(
        matches!(&error, Error::Late { peers } if *peers == [1]),
        "{error}"
    );

    let error = endpoints[1]
        .exchange(1, &tickets, &[], patient())
        .unwrap_err();
    assert!(
        matches!(&error, Error::Gone { peers, .. } if *peers == [0]),
        "{error}"
    );

    let error = endpoints[0]
        .exchange(0, &tickets, &[], patient())
        .unwrap_err();
    assert!(error.to_string().contains("bind a new endpoint"), "{error}");
}

#[test]
fn bad_arguments_are_refused() {
    let file = file_saying("");
    let refusal = |rank, order: &[usize], count| {
        let (endpoints, tickets) = group(2);
        let tickets: Vec<_> = order.iter().map(|&i| tickets[i]).collect();
        let result = endpoints[0].exchange(rank, &tickets, &vec![file.as_fd(); count], patient());
        result.unwrap_err().to_string()
    };
    assert!(refusal(2, &[0, 1], 0).contains("ticket 2 of 2 is not this rank's"));
    assert!(refusal(0, &[1, 0], 0).contains("rank order"));
    assert!(refusal(0, &[0, 1, 1], 0).contains("rank 2 has the ticket of an earlier rank"));
    assert!(refusal(0, &[0, 1], 5).contains("5 descriptors"));
}

#[test]
fn signals_do_not_disturb_an_exchange() {
    extern "C" fn ignore(_: std::ffi::c_int) {}
    // SAFETY: the handler does nothing.
    unsafe { signal(Signal::SIGUSR1, SigHandler::Handler(ignore)) }.unwrap();
    let (mut endpoints, tickets) = group(2);
    let (second, theirs) = (endpoints.pop().unwrap(), tickets.clone());
    let waiting = thread::spawn(move || second.exchange(1, &theirs, &[], patient()));
    for _ in 0..50 {
        nix::sys::pthread::pthread_kill(waiting.as_pthread_t(), Signal::SIGUSR1).unwrap();
        thread::sleep(Duration::from_millis(1));
    }
    let file = file_saying("undisturbed");
    let given = endpoints[0].exchange(0, &tickets, &[file.as_fd()], patient());
    given.unwrap();
    let mut received = waiting.join().unwrap().unwrap();
    assert_eq!(text_of(received[0].remove(0)), "undisturbed");
}

#[test]
fn a_ticket_does_not_print_its_secret() {
    let mut bytes = [0xab; Ticket::LEN];
    bytes[..16].fill(1);
    let printed = format!("{:?}", Ticket::from_bytes(&bytes));
    assert_eq!(printed, format!("Ticket(te-overlap/{})", "01".repeat(16)));
}

#[test]
fn a_mailbox_delivers_in_order_and_its_waits_end() {
    let group = std::process::id().into();
    let send = |text, peer| Mailbox::send(file_saying(text).as_fd(), peer, group, soon(), || false);
    let mut mailbox = Mailbox::bind(0, group).unwrap();
    assert!(matches!(
        Mailbox::bind(0, group),
        Err(Error::Taken { rank: 0 })
    ));
    assert!(matches!(send("lost", 1), Err(Error::Gone { .. })));

    send("first", 0).unwrap();
    send("second", 0).unwrap();
    assert_eq!(
        text_of(mailbox.receive(patient(), || false).unwrap()),
        "first"
    );
    assert_eq!(
        text_of(mailbox.receive(patient(), || false).unwrap()),
        "second"
    );
    assert!(matches!(
        mailbox.receive(soon(), || false),
        Err(Error::Empty)
    ));
    assert!(matches!(
        mailbox.receive(patient(), || true),
        Err(Error::Aborted)
    ));
}
