//! A TCP link while its ends agree on terms.

use super::{
    Table, Tcp, socket_error,
    task::{Running, Socket, run},
};
use crate::{
    Config, Error, Result,
    config::TCP as DEVICE,
    link::{Counters, Details, Link, Params, Reach, carrier::Carrier, rdma::Session, state::State},
    memory::Backings,
    protocol::{
        Features, Role, Terms, Tuning,
        record::{GREETING_PREFIX, encode_greeting, greeting_length},
        sizing,
    },
    queue_pair::Status,
    reactor::{Blocking, Monitor, Slot},
};
use bytes::Bytes;
use rdma_core::Capacity;
use std::{io, net::SocketAddr, sync::Arc};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

/// A connected socket that is not a link yet.
pub(crate) struct Stream {
    socket: TcpStream,
    local_addr: SocketAddr,
    pub peer_addr: SocketAddr,
}

impl Stream {
    pub fn new(socket: TcpStream) -> Result<Self> {
        // An IPv4 peer of a listener on `[::]` has a mapped address.
        let plain = |address: io::Result<SocketAddr>| {
            let mut address = address.map_err(socket_error)?;
            address.set_ip(address.ip().to_canonical());
            Ok::<_, Error>(address)
        };
        Ok(Self {
            local_addr: plain(socket.local_addr())?,
            peer_addr: plain(socket.peer_addr())?,
            socket,
        })
    }

    /// This end's bounds.
    pub fn terms(config: &Config) -> Terms {
        Terms {
            mtu: config.mtu,
            send_depth: config.send_depth.min(sizing::MAX_DEPTH),
            recv_depth: config.recv_depth.min(sizing::MAX_DEPTH),
            buffer_size: config.buffer_size as u32,
            max_message_size: config.max_message_size as u32,
            read_depth: sizing::servable_reads(config.read_depth as u8),
            features: Features::empty(),
        }
    }

    pub async fn greet(&mut self, body: &[u8]) -> Result<()> {
        let greeting = encode_greeting(body);
        self.socket.write_all(&greeting).await.map_err(socket_error)
    }

    /// The peer's greeting, and not a byte more.
    pub async fn greeting(&mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        loop {
            let missing = greeting_length(&bytes)? - bytes.len();
            if missing == 0 {
                return Ok(bytes.split_off(GREETING_PREFIX));
            }
            let mut rest = (&mut self.socket).take(missing as u64);
            if rest.read_buf(&mut bytes).await.map_err(socket_error)? == 0 {
                let message = "the peer broke off the handshake";
                return Err(Error::new(io::ErrorKind::ConnectionReset, message));
            }
        }
    }

    /// Greets for the last time. A new socket has room for that, so it does not wait.
    pub fn refuse(self, body: &[u8]) -> Result<()> {
        let socket = socket2::SockRef::from(&self.socket);
        let sent = socket.send_with_flags(&encode_greeting(body), nix::libc::MSG_NOSIGNAL);
        sent.map(drop).map_err(socket_error)
    }
}

/// A socket whose ends have agreed. Until the connector opens it, the acceptor yields nothing.
pub(crate) struct Greeted {
    pub stream: Stream,
    pub role: Role,
    pub terms: Terms,
    pub peer_data: Bytes,
    /// The link ends with it until it is [claimed](Link::claim).
    pub listener: Option<CancellationToken>,
    /// Why the connector did not take RDMA.
    pub fallback_reason: Option<Error>,
}

impl Greeted {
    /// Starts the link's task, and waits for the handshake's last step.
    pub async fn open(
        self,
        config: &Arc<Config>,
        blocking: &Blocking,
        counters: &Arc<Counters>,
        backings: &Arc<Backings>,
    ) -> Result<Link> {
        let (terms, runtime, peer_addr) = (self.terms, blocking.runtime(), self.stream.peer_addr);
        // The caller may be on another runtime than the endpoint.
        let socket = self.stream.socket.into_std().and_then(|stream| {
            let _context = runtime.enter();
            Socket::new(TcpStream::from_std(stream)?, config)
        });
        let (socket, table) = (socket.map_err(socket_error)?, Arc::<Table>::default());
        // A new registration refuses every write until the runtime has looked at it.
        socket.stream.writable().await.map_err(socket_error)?;
        let span = tracing::info_span!("connection", peer = %peer_addr, device = DEVICE);
        let context = format!("the connection with {peer_addr} on {DEVICE} failed");
        let tuning = Tuning {
            credit_threshold: config.credit_threshold,
            ..Tuning::PLAIN
        };
        let mut state = State::new(
            Session::new(self.role, &terms, tuning),
            Status::new(None, Slot::default(), context, span.clone(), false),
            Carrier::Tcp(Box::new(Tcp::new(socket.clone(), table.clone(), &terms))),
            socket.waker(),
        );
        state.listener = self.listener;
        state.session.stats.fallbacks = self.fallback_reason.is_some().into();
        let monitor = Monitor::on(state, None, runtime.clone());
        let running = Running {
            _counted: counters.add(DEVICE, monitor.clone()),
            monitor: monitor.clone(),
        };
        let mut capacity = Capacity::new(
            sizing::send_slots(terms.send_depth, terms.read_depth.into()),
            sizing::receive_slots(terms.recv_depth),
        );
        capacity.inline = 0;
        let params = Params {
            device: DEVICE.to_owned(),
            port: 1,
            terms,
            requested: capacity,
            granted: capacity,
            route: None,
            fallback_reason: self.fallback_reason,
        };
        tracing::debug!(parent: &span, ?params, "negotiated");
        let link = Link {
            monitor,
            max_message_size: params.max_message_size(),
            details: Box::new(Details {
                fetching: Details::fetching(&params),
                params,
                local_addr: self.stream.local_addr,
                peer_addr,
                peer_data: self.peer_data,
                peer_credentials: None,
                backings: backings.clone(),
                blocking: blocking.clone(),
                reach: Reach::Tcp(table),
            }),
        };
        runtime.spawn(run(running, socket, config.clone()).instrument(span));
        link.when_ready().await
    }
}
