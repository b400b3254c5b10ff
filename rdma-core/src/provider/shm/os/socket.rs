//! Unix sockets with abstract names, which vanish with their process and leave no file behind.

use nix::{
    errno::Errno,
    sys::socket::{
        self, AddressFamily, Backlog, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr,
    },
};
use smallvec::SmallVec;
use std::{
    io::{self, IoSlice},
    os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
    sync::Arc,
};

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

/// The most descriptors in one message.
const MAX_DESCRIPTORS: usize = 3;

/// Repeats a call that a signal has interrupted.
fn restarting<T>(mut call: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
    loop {
        match call() {
            Err(Errno::EINTR) => {}
            outcome => return outcome,
        }
    }
}

fn open(kind: SockType) -> io::Result<OwnedFd> {
    Ok(socket::socket(AddressFamily::Unix, kind, FLAGS, None)?)
}

fn bind(kind: SockType, name: &str) -> io::Result<OwnedFd> {
    let socket = open(kind)?;
    let address = UnixAddr::new_abstract(name.as_bytes())?;
    restarting(|| socket::bind(socket.as_raw_fd(), &address))?;
    Ok(socket)
}

fn connect(kind: SockType, name: &str) -> io::Result<Option<OwnedFd>> {
    let socket = open(kind)?;
    let address = UnixAddr::new_abstract(name.as_bytes())?;
    match restarting(|| socket::connect(socket.as_raw_fd(), &address)) {
        Ok(()) => Ok(Some(socket)),
        Err(Errno::ECONNREFUSED) => Ok(None),
        Err(Errno::EAGAIN) => Err(io::Error::new(
            io::ErrorKind::ResourceBusy,
            "as many processes as net.core.somaxconn allows are waiting for that process already",
        )),
        Err(cause) => Err(cause.into()),
    }
}

/// Holds `name` for as long as the result lives.
pub fn claim(name: &str) -> io::Result<OwnedFd> {
    bind(SockType::Datagram, name)
}

pub fn is_claimed(name: &str) -> io::Result<bool> {
    Ok(connect(SockType::Datagram, name)?.is_some())
}

pub fn listen(name: &str) -> io::Result<OwnedFd> {
    let socket = bind(SockType::SeqPacket, name)?;
    socket::listen(&socket, Backlog::MAXCONN)?;
    Ok(socket)
}

/// `None` if nobody listens.
pub fn dial(name: &str) -> io::Result<Option<OwnedFd>> {
    connect(SockType::SeqPacket, name)
}

pub fn is_local_socket(descriptor: &OwnedFd) -> bool {
    socket::getpeername::<UnixAddr>(descriptor.as_raw_fd()).is_ok()
}

pub fn accept(listener: &OwnedFd) -> nix::Result<OwnedFd> {
    let descriptor = restarting(|| socket::accept4(listener.as_raw_fd(), FLAGS))?;
    // SAFETY: the kernel has just opened it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

pub fn send(socket: &OwnedFd, bytes: &[u8], passed: &[Arc<OwnedFd>]) -> nix::Result<()> {
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
    if passed.is_empty() {
        return restarting(|| socket::send(socket.as_raw_fd(), bytes, flags)).map(drop);
    }
    let passed: Vec<RawFd> = passed.iter().map(AsRawFd::as_raw_fd).collect();
    let (bytes, rights) = ([IoSlice::new(bytes)], [ControlMessage::ScmRights(&passed)]);
    restarting(|| socket::sendmsg::<()>(socket.as_raw_fd(), &bytes, &rights, flags, None)).map(drop)
}

pub struct Received {
    /// 0 once the peer has closed.
    pub length: usize,
    pub descriptors: SmallVec<[OwnedFd; MAX_DESCRIPTORS]>,
    /// Whether descriptors were lost, as happens when this process has too many.
    pub lost_descriptors: bool,
}

/// nix hides the descriptors of a message that lost some, which would leak them.
pub fn receive(socket: &OwnedFd, buffer: &mut [u8]) -> nix::Result<Received> {
    #[repr(C)]
    struct Rights {
        header: libc::cmsghdr,
        descriptors: [RawFd; MAX_DESCRIPTORS + 1],
    }
    let mut bytes = libc::iovec {
        iov_base: buffer.as_mut_ptr().cast(),
        iov_len: buffer.len(),
    };
    // SAFETY: both are plain C data, for which zeros are valid.
    let (mut rights, mut message): (Rights, libc::msghdr) = unsafe { std::mem::zeroed() };
    message.msg_iov = &raw mut bytes;
    message.msg_iovlen = 1;
    message.msg_control = (&raw mut rights).cast();
    message.msg_controllen = size_of::<Rights>() as _;
    let flags = libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC;
    let length = restarting(|| {
        // SAFETY: the message points at live buffers of the stated sizes.
        Errno::result(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, flags) })
    })?;
    let count = match (rights.header.cmsg_level, rights.header.cmsg_type) {
        (libc::SOL_SOCKET, libc::SCM_RIGHTS) => {
            let length: usize = rights.header.cmsg_len as _;
            length.saturating_sub(size_of::<libc::cmsghdr>()) / size_of::<RawFd>()
        }
        _ => 0,
    };
    // SAFETY: the kernel has just opened these for this process.
    let own = |descriptor: &RawFd| unsafe { OwnedFd::from_raw_fd(*descriptor) };
    Ok(Received {
        length: length as usize,
        descriptors: rights.descriptors.iter().take(count).map(own).collect(),
        lost_descriptors: message.msg_flags & libc::MSG_CTRUNC != 0 && count < MAX_DESCRIPTORS,
    })
}
