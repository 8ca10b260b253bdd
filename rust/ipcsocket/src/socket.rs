//! The system calls: non-blocking, close-on-exec, abstract `SOCK_SEQPACKET` sockets.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    self, AddressFamily, Backlog, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr, sockopt,
};
// Unlike nix's, its `accept` and `recvmsg` give owned descriptors, also from a truncated message.
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SocketFlags};

use crate::{Error, MAX_DESCRIPTORS};

/// More than any packet has, so that a longer one, cut to this length, matches none.
const MAX_PACKET_BYTES: usize = 64;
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

fn from_rustix(error: rustix::io::Errno) -> Errno {
    Errno::from_raw(error.raw_os_error())
}

/// Sleeps until one of `sockets` can be read, a signal arrives or a [`TICK`] has passed.
pub(crate) fn wait<'a>(sockets: impl Iterator<Item = BorrowedFd<'a>>) -> io::Result<()> {
    let mut set = Vec::from_iter(sockets.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
    let limit = PollTimeout::try_from(TICK).expect("it is short");
    unless_busy(poll(&mut set, limit)).map(drop)
}

pub(crate) fn listen(address: &str) -> io::Result<OwnedFd> {
    let (fd, address) = open(address)?;
    socket::bind(fd.as_raw_fd(), &address)?;
    socket::listen(&fd, Backlog::MAXCONN)?;
    Ok(fd)
}

/// The next caller, if one is waiting.
pub(crate) fn accept(listener: &OwnedFd) -> io::Result<Option<Connection>> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    match rustix::net::accept_with(listener, flags).map_err(from_rustix) {
        // The caller has left, which is no fault of the listener.
        Err(Errno::ECONNABORTED) => Ok(None),
        other => unless_busy(other)?.map(Connection::new).transpose(),
    }
}

#[derive(Debug)]
pub(crate) struct Packet {
    pub(crate) bytes: Vec<u8>,
    pub(crate) descriptors: Vec<OwnedFd>,
}

#[derive(Debug)]
pub(crate) struct Connection {
    pub(crate) fd: OwnedFd,
    /// The process at the other end, as the kernel numbers it in this process's namespace.
    pub(crate) pid: i32,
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

    /// Connects to the socket of `peer`. `None` while the listener's backlog is full.
    pub(crate) fn to_same_user(address: &str, peer: usize) -> Result<Option<Self>, Error> {
        let connect = || {
            let (fd, address) = open(address)?;
            let connected = unless_busy(socket::connect(fd.as_raw_fd(), &address))?;
            connected.map(|()| Self::new(fd)).transpose()
        };
        match connect().map_err(Error::with_peer(peer, "connect to"))? {
            Some(link) if !link.same_user => {
                let reason = "runs as another user";
                Err(Error::Untrusted { peer, reason })
            }
            link => Ok(link),
        }
    }

    /// False if the packet must be sent again later.
    pub(crate) fn send(&self, packet: &[u8], fds: &[BorrowedFd]) -> io::Result<bool> {
        let raw: Vec<RawFd> = fds.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = (!raw.is_empty()).then_some(ControlMessage::ScmRights(&raw));
        let (fd, data) = (self.fd.as_raw_fd(), &[IoSlice::new(packet)]);
        let sent = socket::sendmsg::<()>(fd, data, rights.as_slice(), MsgFlags::MSG_NOSIGNAL, None);
        Ok(unless_busy(sent)?.is_some())
    }

    /// Reads one packet, if there is one. The end of the connection is the error `ConnectionReset`.
    pub(crate) fn receive(&self) -> io::Result<Option<Packet>> {
        match self.receive_once() {
            // Linux checks the queue first, and then whether the peer has closed. If the peer sends
            // and closes between the two checks, the end is reported ahead of its packet.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => self.receive_once(),
            other => other,
        }
    }

    fn receive_once(&self) -> io::Result<Option<Packet>> {
        let mut bytes = vec![0; MAX_PACKET_BYTES];
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut room);
        let (data, flags) = (&mut [IoSliceMut::new(&mut bytes)], RecvFlags::CMSG_CLOEXEC);
        let received = rustix::net::recvmsg(&self.fd, data, &mut control, flags);
        let Some(received) = unless_busy(received.map_err(from_rustix))? else {
            return Ok(None);
        };
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        if received.bytes == 0 {
            return Err(Errno::ECONNRESET.into());
        }
        if received.flags.contains(ReturnFlags::CTRUNC) && descriptors.len() < MAX_DESCRIPTORS {
            // The buffer had room, so it is this process's descriptor table that is full.
            return Err(Errno::EMFILE.into());
        }
        bytes.truncate(received.bytes);
        Ok(Some(Packet { bytes, descriptors }))
    }
}
