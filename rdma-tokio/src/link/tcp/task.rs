//! The one task of a TCP link: it reads the socket, writes what did not fit, and ends the link.

use crate::{
    Config, Error,
    link::{
        counters::Counted,
        state::{Awaited, State},
        supervisor::{close_when_dropped, dropped, silence},
    },
    reactor::{AfterUnlock, Handler, Monitor},
};
use futures::task::AtomicWaker;
use nix::libc;
use socket2::{SockRef, TcpKeepalive};
use std::{
    future::poll_fn,
    io,
    net::Shutdown,
    os::fd::AsRawFd,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};

/// The kernel's range for the times between probes.
const PROBE_TIMES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(32767));

/// What the link's state and its task share.
pub(super) struct Socket {
    pub stream: TcpStream,
    task: AtomicWaker,
    is_turn_due: AtomicBool,
    /// Output waits for room in the socket. It changes under the link's lock.
    is_full: AtomicBool,
    lingers: AtomicBool,
}

/// It is weak, since the state outlives the task and must not keep the socket open.
struct Resume(Weak<Socket>);

impl Wake for Resume {
    fn wake(self: Arc<Self>) {
        if let Some(socket) = self.0.upgrade() {
            socket.is_turn_due.store(true, Ordering::Release);
            socket.task.wake();
        }
    }
}

impl Socket {
    /// Has the task give the link a turn.
    pub fn waker(self: &Arc<Self>) -> Waker {
        Arc::new(Resume(Arc::downgrade(self))).into()
    }

    pub fn new(stream: TcpStream, config: &Config) -> io::Result<Arc<Self>> {
        stream.set_nodelay(true)?;
        if let Some(period) = config.keepalive {
            let time = (period / 4).clamp(PROBE_TIMES.0, PROBE_TIMES.1);
            let probes = TcpKeepalive::new().with_time(time).with_interval(time);
            SockRef::from(&stream).set_tcp_keepalive(&probes)?;
        }
        Ok(Arc::new(Self {
            stream,
            task: AtomicWaker::new(),
            is_turn_due: AtomicBool::new(false),
            is_full: AtomicBool::new(false),
            lingers: AtomicBool::new(false),
        }))
    }

    /// Says whether it has just become full.
    #[inline]
    pub fn set_full(&self, is_full: bool) -> bool {
        let was_full = self.is_full.load(Ordering::Relaxed);
        self.is_full.store(is_full, Ordering::Release);
        is_full && !was_full
    }

    /// Has the link end only once the peer has read all that was written.
    pub fn linger(&self) {
        self.lingers.store(true, Ordering::Release);
    }

    /// An error means that the runtime is going, which the turn then finds out.
    fn poll_turn(&self, cx: &mut Context<'_>) -> bool {
        self.task.register(cx.waker());
        self.is_turn_due.load(Ordering::Acquire)
            || self.stream.poll_read_ready(cx).is_ready()
            || (self.is_full.load(Ordering::Acquire) && self.stream.poll_write_ready(cx).is_ready())
    }

    /// How long the peer's kernel has left data or probes unanswered. `TCP_USER_TIMEOUT` would also
    /// end a link whose peer answers them and is only too busy to read.
    fn unanswered_time(&self) -> Duration {
        let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: zeros are a valid `tcp_info`, and the kernel writes at most `length` bytes of it.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let (socket, value) = (self.stream.as_raw_fd(), (&raw mut info).cast());
            libc::getsockopt(socket, libc::SOL_TCP, libc::TCP_INFO, value, &mut length);
            info
        };
        let silence = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
        match info.tcpi_retransmits > 0 || info.tcpi_probes > 1 {
            true => Duration::from_millis(silence.into()),
            false => Duration::ZERO,
        }
    }

    /// Closing with unread input would reset the peer, and discard what it has not been sent.
    async fn close_gently(&self) -> io::Result<()> {
        SockRef::from(&self.stream).shutdown(Shutdown::Write)?;
        let mut discarded = vec![0; 16 << 10];
        loop {
            tokio::task::coop::consume_budget().await;
            self.stream.readable().await?;
            match self.stream.try_read(&mut discarded) {
                Ok(0) => return Ok(()),
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                _ => {}
            }
        }
    }
}

/// Releases the link when its task ends, or is dropped with the runtime.
pub(super) struct Running {
    pub monitor: Arc<Monitor<State>>,
    pub _counted: Counted,
}

impl Drop for Running {
    fn drop(&mut self) {
        Monitor::fail(&self.monitor, Error::runtime_gone());
        self.monitor.release(true);
    }
}

pub(super) async fn run(running: Running, socket: Arc<Socket>, config: Arc<Config>) {
    let monitor = &*running.monitor;
    // One turn in each poll, so that the tasks that it wakes run before the next.
    let serve = poll_fn(|cx| {
        if socket.poll_turn(cx) {
            socket.is_turn_due.swap(false, Ordering::Acquire);
            monitor.resume(true, &mut AfterUnlock::default());
            if socket.poll_turn(cx) {
                cx.waker().wake_by_ref();
            }
        }
        Poll::Pending
    });
    let cause = tokio::select! {
        biased;
        cause = serve => cause,
        () = monitor.when(Awaited::Ending, |_, _| ()) => dropped(),
        cause = close_when_dropped(monitor, config.close_timeout) => cause,
        Some(cause) = watch_peer(&socket, config.keepalive) => cause,
    };
    let is_orderly = monitor.inspect(|state| state.session.is_finished());
    monitor.drain_and_fail(cause);
    drop(running);
    if is_orderly || socket.lingers.load(Ordering::Acquire) {
        // The peer may be gone already.
        let _ = Box::pin(timeout(config.close_timeout, socket.close_gently())).await;
    }
}

/// Looks four times in each period.
async fn watch_peer(socket: &Socket, period: Option<Duration>) -> Option<Error> {
    let period = period?;
    while socket.unanswered_time() < period * 3 / 4 {
        sleep(period / 4).await;
    }
    Some(silence(period))
}
