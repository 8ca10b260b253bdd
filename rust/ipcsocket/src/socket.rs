//! The system calls: non-blocking, close-on-exec, abstract `SOCK_SEQPACKET` sockets.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    self, AddressFamily, Backlog, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr, sockopt,
};

use crate::MAX_DESCRIPTORS;
use crate::message::Message;

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

/// How long to sleep before trying again what `poll` cannot wait for.
pub(crate) const TICK: Duration = Duration::from_millis(10);

fn open(address: &str) -> nix::Result<(OwnedFd, UnixAddr)> {
    let fd = socket::socket(AddressFamily::Unix, SockType::SeqPacket, FLAGS, None)?;
    Ok((fd, UnixAddr::new_abstract(address.as_bytes())?))
}

/// Turns "try again" into `None`.
fn unless_busy<T>(result: nix::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        // ETOOMANYREFS: the user has more descriptors in flight than RLIMIT_NOFILE, for now.
        Err(Errno::EAGAIN | Errno::EINTR | Errno::ETOOMANYREFS) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// Sleeps until one of `sockets` has news, a signal arrives or `limit` has passed.
pub(crate) fn wait<'a>(
    sockets: impl Iterator<Item = BorrowedFd<'a>>,
    limit: Duration,
) -> io::Result<()> {
    let mut set: Vec<_> = sockets
        .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
        .collect();
    let limit = PollTimeout::try_from(limit.as_micros().div_ceil(1000));
    unless_busy(poll(&mut set, limit.unwrap_or(PollTimeout::MAX))).map(drop)
}

#[derive(Debug)]
pub(crate) struct Listener(OwnedFd);

impl Listener {
    pub(crate) fn bind(address: &str) -> io::Result<Self> {
        let (fd, address) = open(address)?;
        socket::bind(fd.as_raw_fd(), &address)?;
        socket::listen(&fd, Backlog::MAXCONN)?;
        Ok(Self(fd))
    }

    /// The next caller, if one is waiting.
    pub(crate) fn accept(&self) -> io::Result<Option<Connection>> {
        let accepted = match socket::accept4(self.0.as_raw_fd(), FLAGS) {
            // The caller has left, which is no fault of the listener.
            Err(Errno::ECONNABORTED) => None,
            other => unless_busy(other)?,
        };
        let Some(fd) = accepted else {
            return Ok(None);
        };
        // SAFETY: accept4 has just made this descriptor, and nothing else owns it.
        Connection::new(unsafe { OwnedFd::from_raw_fd(fd) }).map(Some)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// What a connection had to read.
#[derive(Debug)]
pub(crate) enum Received {
    Nothing,
    /// A packet that is no message. Its descriptors have been closed.
    Garbage,
    Message(Message, Vec<OwnedFd>),
}

#[derive(Debug)]
pub(crate) struct Connection {
    fd: OwnedFd,
    /// The process at the other end, as the kernel numbers it in this process's namespace.
    pub(crate) pid: libc::pid_t,
    pub(crate) same_user: bool,
}

impl Connection {
    fn new(fd: OwnedFd) -> io::Result<Self> {
        let peer = socket::getsockopt(&fd, sockopt::PeerCredentials)?;
        Ok(Self {
            fd,
            pid: peer.pid(),
            same_user: peer.uid() == nix::unistd::geteuid().as_raw(),
        })
    }

    /// `None` while the listener's backlog is full.
    pub(crate) fn to(address: &str) -> io::Result<Option<Self>> {
        let (fd, address) = open(address)?;
        unless_busy(socket::connect(fd.as_raw_fd(), &address))?
            .map(|()| Self::new(fd))
            .transpose()
    }

    /// False if the message must be sent again later.
    pub(crate) fn send(&self, message: Message, descriptors: &[BorrowedFd]) -> io::Result<bool> {
        self.send_packet(&message.encode(), descriptors)
    }

    pub(crate) fn send_packet(&self, packet: &[u8], fds: &[BorrowedFd]) -> io::Result<bool> {
        let raw: Vec<RawFd> = fds.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = (!raw.is_empty()).then_some(ControlMessage::ScmRights(&raw));
        let sent = socket::sendmsg::<()>(
            self.fd.as_raw_fd(),
            &[IoSlice::new(packet)],
            rights.as_slice(),
            MsgFlags::MSG_NOSIGNAL,
            None,
        );
        Ok(unless_busy(sent)?.is_some())
    }

    /// Reads one packet. The end of the connection is the error `ConnectionReset`.
    pub(crate) fn receive(&self) -> io::Result<Received> {
        match self.receive_once() {
            // Linux looks at the queue and then, apart, at whether the peer has closed. A peer that
            // sends and closes between the two leaves its packet behind the end.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => self.receive_once(),
            other => other,
        }
    }

    /// This calls libc because nix hides the descriptors of a truncated message, which leaks them.
    fn receive_once(&self) -> io::Result<Received> {
        // One byte and a few descriptors more than any message has, so that excess fails to parse.
        let mut packet = [0u8; Message::MAX_LEN + 1];
        let mut control = [0usize; 16];
        let mut data = libc::iovec {
            iov_base: packet.as_mut_ptr().cast(),
            iov_len: packet.len(),
        };
        // SAFETY: msghdr is plain data, for which all zeros is a valid value.
        let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
        header.msg_iov = &raw mut data;
        header.msg_iovlen = 1;
        header.msg_control = control.as_mut_ptr().cast();
        header.msg_controllen = size_of_val(&control);

        let fd = self.fd.as_raw_fd();
        // SAFETY: the header points at live buffers of the lengths that it states.
        let length = unsafe { libc::recvmsg(fd, &raw mut header, libc::MSG_CMSG_CLOEXEC) };
        let Some(length) = unless_busy(Errno::result(length))? else {
            return Ok(Received::Nothing);
        };
        // SAFETY: recvmsg has just filled the header in, and `control` is aligned for cmsghdr.
        let descriptors = unsafe { take_descriptors(&header) };

        if length == 0 {
            return Err(Errno::ECONNRESET.into());
        }
        if header.msg_flags & libc::MSG_CTRUNC != 0 && descriptors.len() < MAX_DESCRIPTORS {
            // The buffer had room, so it is this process's descriptor table that is full.
            return Err(Errno::EMFILE.into());
        }
        let whole = header.msg_flags & (libc::MSG_TRUNC | libc::MSG_CTRUNC) == 0;
        let message = whole
            .then(|| Message::parse(&packet[..length.unsigned_abs()], descriptors.len()))
            .flatten();
        Ok(message.map_or(Received::Garbage, |it| Received::Message(it, descriptors)))
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Takes ownership of every descriptor that came with a packet.
///
/// # Safety
/// `header` must come straight from a successful `recvmsg`, and be given to this function once.
unsafe fn take_descriptors(header: &libc::msghdr) -> Vec<OwnedFd> {
    let mut descriptors = Vec::new();
    // SAFETY: the kernel wrote well-formed control messages, and the CMSG functions stay inside
    // them. The numbers in SCM_RIGHTS are new descriptors that nothing else owns.
    unsafe {
        let mut next = libc::CMSG_FIRSTHDR(header);
        while let Some(control) = next.as_ref() {
            if (control.cmsg_level, control.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                let first = libc::CMSG_DATA(next).cast::<RawFd>();
                let count = (control.cmsg_len - libc::CMSG_LEN(0) as usize) / size_of::<RawFd>();
                let numbers = (0..count).map(|i| first.add(i).read_unaligned());
                descriptors.extend(numbers.map(|fd| OwnedFd::from_raw_fd(fd)));
            }
            next = libc::CMSG_NXTHDR(header, next);
        }
    }
    descriptors
}
