//! A peer that uses the connection manager directly, and so speaks whatever a test likes. It posts
//! no receives.

use crate::support::{Duration, bounded, mtu};
use rdma_core::*;
use std::net::SocketAddr;

pub struct Foreign {
    queue_pair: QueuePair,
    ids: Vec<CmId>,
    channel: CmChannel,
    device: Device,
}

impl Foreign {
    pub fn new(device: &str) -> Self {
        let device = Device::open(device).unwrap();
        let domain = ProtectionDomain::new(&device).unwrap();
        let queue = CompletionQueue::new(&CompletionChannel::new(&device).unwrap(), 8, 0).unwrap();
        let (kind, capacity) = (QueuePairType::ReliableConnected, Capacity::new(1, 1));
        let channel = CmChannel::new(device.provider()).unwrap();
        Self {
            queue_pair: QueuePair::new(&domain, kind, &queue, None, capacity).unwrap(),
            ids: vec![CmId::new(&channel).unwrap()],
            channel,
            device,
        }
    }

    async fn next_event(&self) -> CmEventKind {
        let poll = async {
            loop {
                match self.channel.next_event().unwrap() {
                    Some(event) => break event.kind,
                    None => tokio::time::sleep(Duration::from_millis(2)).await,
                }
            }
        };
        bounded(poll).await
    }

    pub fn listen(&self) -> SocketAddr {
        self.ids[0].listen(([0; 4], 0).into(), 4).unwrap();
        self.ids[0].local_addr().unwrap()
    }

    /// Accepts the next request with `Ok` data or rejects it with `Err` data, made from its hello.
    pub async fn answer(&mut self, reply: impl FnOnce(Vec<u8>) -> Result<Vec<u8>, Vec<u8>>) {
        let CmEventKind::Request(id, offer) = self.next_event().await else {
            panic!("the first event is no request");
        };
        match reply(offer.private_data) {
            Ok(data) => {
                id.prepare(&self.queue_pair).unwrap();
                let link = LinkSettings::new(mtu(1024));
                id.accept(&self.queue_pair, &link, &data).unwrap();
            }
            Err(data) => id.reject(&data).unwrap(),
        }
        self.ids.push(id);
    }

    /// Asks the listener on this port of the device's own address, and gives its answer.
    pub async fn request(&self, port: u16, hello: &[u8]) -> CmEventKind {
        let (id, link) = (&self.ids[0], LinkSettings::new(mtu(1024)));
        let (mut address, patience) = (
            self.device.addresses(1).unwrap()[0],
            Duration::from_secs(30),
        );
        address.set_port(port);
        id.resolve_address(None, address, patience).unwrap();
        self.next_event().await;
        id.resolve_route(&link, patience).unwrap();
        self.next_event().await;
        id.prepare(&self.queue_pair).unwrap();
        id.connect(&self.queue_pair, &link, hello).unwrap();
        self.next_event().await
    }
}
