//! What the program can ask of an id.

use super::{
    host,
    id::{Attempt, Id, Stage},
    listener::Listening,
};
use crate::{
    CmEventKind, LinkSettings, Mtu, PortState,
    error::invalid,
    provider::{
        CmIdOps, QueuePairOps,
        shm::{
            error::opaque_debug,
            format::{Step, Terms},
            model::{Counted, Object},
        },
    },
};
use std::{
    io,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

pub(super) struct Handle {
    id: Arc<Id>,
    listening: OnceLock<Listening>,
    _counted: Counted,
}

opaque_debug!(Handle);

impl Handle {
    pub(super) fn new(id: Arc<Id>) -> io::Result<Self> {
        let admitted = id.node.model.admit(Object::CmId);
        let _counted = admitted.inspect_err(|_| id.abandon(Step::Reject(&[])))?;
        Ok(Self {
            id,
            listening: OnceLock::new(),
            _counted,
        })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.id.abandon(Step::Reject(&[]));
    }
}

impl CmIdOps for Handle {
    fn listen(&self, address: SocketAddr, backlog: u32) -> io::Result<()> {
        let mut state = self.id.state.lock();
        let Stage::New = state.stage else {
            return Err(state.out_of_turn());
        };
        let listening = Listening::new(&self.id, host::local(address)?, backlog)?;
        (state.stage, state.local) = (Stage::Listening, Some(listening.listener.address));
        let _ = self.listening.set(listening);
        Ok(())
    }

    fn resolve_address(
        &self,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        _timeout: Duration,
    ) -> io::Result<()> {
        let mut state = self.id.state.lock();
        let Stage::New = state.stage else {
            return Err(state.out_of_turn());
        };
        let mut destination = host::local(destination)?;
        destination.set_ip(host::specified(destination.ip()));
        let source = source.map(host::local).transpose()?;
        if source.is_some_and(|source| source.is_ipv4() != destination.is_ipv4()) {
            return Err(invalid("the source is of another address family"));
        }
        let port = source.map(|source| source.port()).filter(|port| *port != 0);
        let source = source.filter(|source| !source.ip().is_unspecified());
        let mut source = source.unwrap_or(destination);
        source.set_port(port.or(host::ephemeral_ports()?.next()).unwrap_or(0));
        (state.local, state.peer) = (Some(source), Some(destination));
        state.stage = Stage::Resolved;
        self.id.raise(CmEventKind::AddressResolved);
        Ok(())
    }

    fn resolve_route(&self, _link: &LinkSettings, _timeout: Duration) -> io::Result<()> {
        let mut state = self.id.state.lock();
        let Stage::Resolved = state.stage else {
            return Err(state.out_of_turn());
        };
        let port = self.id.node.model.port.lock().clone();
        if port.state != PortState::Active {
            let reason = "the port is not active";
            return Err(io::Error::new(io::ErrorKind::NetworkDown, reason));
        }
        (state.stage, state.mtu) = (Stage::Routed, Some(port.active_mtu));
        self.id.raise(CmEventKind::RouteResolved);
        Ok(())
    }

    fn device(&self) -> Option<(String, u8)> {
        let local = self.local_addr()?;
        (!local.ip().is_unspecified()).then(|| (self.id.node.model.name.clone(), 1))
    }

    fn local_addr(&self) -> Option<SocketAddr> {
        self.id.state.lock().local
    }

    fn peer_addr(&self) -> Option<SocketAddr> {
        self.id.state.lock().peer
    }

    fn peer_credentials(&self) -> Option<crate::Credentials> {
        self.id.state.lock().line.as_ref()?.0.credentials
    }

    fn path_mtu(&self) -> Option<Mtu> {
        self.id.state.lock().mtu
    }

    fn prepare(&self, queue_pair: &dyn QueuePairOps) -> io::Result<()> {
        let (pair, state) = (self.id.pair_of(queue_pair)?, self.id.state.lock());
        if state.peer.is_none() {
            return Err(state.out_of_turn());
        }
        queue_pair.initialize(1, 0)?;
        pair.await_on(None)
    }

    fn connect(
        &self,
        queue_pair: &dyn QueuePairOps,
        link: &LinkSettings,
        data: &[u8],
    ) -> io::Result<()> {
        let (pair, mut state) = (self.id.pair_of(queue_pair)?, self.id.state.lock());
        let Stage::Routed = state.stage else {
            return Err(state.out_of_turn());
        };
        self.id.node.check_settings(link)?;
        state.pair = Arc::downgrade(pair);
        state.stage = Stage::Connecting(Box::new(Attempt::new(pair.identity(0), link, data)));
        let dialled = self.id.dial(&mut state);
        dialled.inspect_err(|_| state.stage = Stage::Routed)
    }

    fn establish(&self, queue_pair: &dyn QueuePairOps, link: &LinkSettings) -> io::Result<()> {
        let (pair, mut state) = (self.id.pair_of(queue_pair)?, self.id.state.lock());
        let Stage::Accepted(peer) = state.stage else {
            return Err(state.out_of_turn());
        };
        self.id.connect_pair(&state, pair, peer, link)?;
        state.stage = Stage::Connected;
        self.id.send(&state, Step::Ready);
        Ok(())
    }

    fn accept(
        &self,
        queue_pair: &dyn QueuePairOps,
        link: &LinkSettings,
        data: &[u8],
    ) -> io::Result<()> {
        let (pair, mut state) = (self.id.pair_of(queue_pair)?, self.id.state.lock());
        let (&Stage::Requested(peer), Some((line, _))) = (&state.stage, &state.line) else {
            return Err(state.out_of_turn());
        };
        pair.await_on(Some(line))?;
        self.id.connect_pair(&state, pair, peer, link)?;
        (state.stage, state.pair) = (Stage::Accepting, Arc::downgrade(pair));
        self.id.send(
            &state,
            Step::Accept(Terms::new(pair.identity(0), link, data)),
        );
        Ok(())
    }

    fn reject(&self, data: &[u8]) -> io::Result<()> {
        let mut state = self.id.state.lock();
        let (Stage::Requested(_) | Stage::Accepted(_)) = state.stage else {
            return Err(state.out_of_turn());
        };
        self.id.send(&state, Step::Reject(data));
        self.id.leave(&mut state);
        state.stage = Stage::Ended;
        Ok(())
    }

    fn notify_established(&self) -> io::Result<()> {
        // The last step of the handshake cannot be lost, so there is nothing to make up for.
        Ok(())
    }

    fn disconnect(&self) -> io::Result<()> {
        let mut state = self.id.state.lock();
        match state.stage {
            Stage::Ended => {}
            Stage::Accepted(_) | Stage::Accepting | Stage::Connected => {
                self.id.send(&state, Step::Disconnect);
                self.id.end(&mut state, CmEventKind::Disconnected);
            }
            _ => return Err(state.out_of_turn()),
        }
        Ok(())
    }
}
