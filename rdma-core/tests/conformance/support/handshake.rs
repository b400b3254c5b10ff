//! Connections through the connection manager, whole or step by step.

use super::*;
use std::net::SocketAddr;

/// An id with the channel of its events.
pub struct Managed {
    pub id: CmId,
    pub channel: CmChannel,
}

impl Managed {
    pub fn new(device: &Device) -> Self {
        let channel = CmChannel::new(device.provider()).unwrap();
        let id = CmId::new(&channel).unwrap();
        Self { id, channel }
    }

    pub fn listener(device: &Device, address: SocketAddr) -> Self {
        // On iWARP the port that rdma_cm picks may be in use by TCP.
        eventually("a free port", || {
            let listener = Self::new(device);
            match listener.id.listen(address, 16) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => None,
                outcome => Some(outcome.map(|()| listener).unwrap()),
            }
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.id.local_addr().unwrap()
    }

    #[track_caller]
    pub fn event(&self) -> CmEventKind {
        let event = when_readable(&self.channel, "a connection event", || {
            self.channel.next_event().unwrap()
        });
        assert_eq!(event.id, self.id.id(), "{event:?}");
        event.kind
    }

    #[track_caller]
    pub fn request(&self) -> (Managed, Offer) {
        let channel = self.channel.clone();
        match self.event() {
            CmEventKind::Request(id, offer) => (Self { id, channel }, offer),
            other => panic!("expected a request, got {other:?}"),
        }
    }
}

/// The next event of a [`Managed`] must match the pattern.
macro_rules! expect_event {
    ($managed:expr, $kind:pat $(=> $value:expr)?) => {
        match $managed.event() {
            $kind => { $($value)? }
            other => panic!("expected {}, got {other:?}", stringify!($kind)),
        }
    };
}
pub(crate) use expect_event;

/// How one end connects.
#[derive(Clone)]
pub struct Plan {
    pub host: Host,
    pub capacity: Capacity,
    pub link: LinkSettings,
    pub data: Vec<u8>,
}

impl Plan {
    pub fn new() -> Self {
        Self::on(Host::new())
    }

    pub fn on(host: Host) -> Self {
        let mut link = LinkSettings::new(host.device.port(1).unwrap().active_mtu);
        // About 4 s: an emulated machine can stall for longer than the default allows.
        link.ack_timeout = 20;
        let capacity = Capacity::new(128, 128);
        Self {
            host,
            capacity,
            link,
            data: Vec::new(),
        }
    }

    pub fn listen(&self) -> Managed {
        Managed::listener(&self.host.device, self.host.address())
    }

    /// Gets as far as a prepared queue pair.
    pub fn approach(&self, source: Option<SocketAddr>, destination: SocketAddr) -> End {
        let managed = Managed::new(&self.host.device);
        managed
            .id
            .resolve_address(source, destination, PATIENCE)
            .unwrap();
        expect_event!(managed, CmEventKind::AddressResolved);
        managed.id.resolve_route(&self.link, PATIENCE).unwrap();
        expect_event!(managed, CmEventKind::RouteResolved);
        self.prepare(managed)
    }

    /// Gets as far as sending the request.
    pub fn call(&self, destination: SocketAddr) -> End {
        let end = self.approach(Some(self.host.address()), destination);
        self.request(&end).unwrap();
        end
    }

    pub fn request(&self, end: &End) -> Result<()> {
        end.cm().id.connect(&end.queue_pair, &self.link, &self.data)
    }

    pub fn prepare(&self, managed: Managed) -> End {
        let mut end = self.host.end(RC, self.capacity);
        managed.id.prepare(&end.queue_pair).unwrap();
        end.managed = Some(managed);
        end
    }

    pub fn accept(&self, end: &End) -> Result<()> {
        end.cm().id.accept(&end.queue_pair, &self.link, &self.data)
    }

    /// Waits for the acceptance and ends the connector's part.
    pub fn establish(&self, end: &End) -> Offer {
        let offer = expect_event!(end.cm(), CmEventKind::Accepted(offer) => offer);
        end.cm().id.establish(&end.queue_pair, &self.link).unwrap();
        offer
    }

    /// Takes a request that `client` has sent to `listener` through to the end.
    pub fn complete(&self, client: &End, acceptor: &Plan, listener: &Managed) -> End {
        let server = acceptor.prepare(listener.request().0);
        acceptor.accept(&server).unwrap();
        self.establish(client);
        expect_event!(server.cm(), CmEventKind::Established);
        server
    }

    /// Gives the connector's end, which on iWARP has to send first, and the acceptor's.
    pub fn connect(&self, acceptor: &Plan) -> (End, End) {
        let listener = acceptor.listen();
        let client = self.call(listener.address());
        let server = self.complete(&client, acceptor, &listener);
        (client, server)
    }
}

pub fn pair() -> (End, End) {
    pair_with(|_| ())
}

pub fn pair_with(adjust: impl Fn(&mut Plan)) -> (End, End) {
    let mut plans = [Plan::new(), Plan::new()];
    plans.iter_mut().for_each(adjust);
    plans[0].connect(&plans[1])
}
