//! Ports, GID tables and asynchronous events.

use super::{
    addresses,
    completion::Channel,
    context::{Context, mtu_from_code},
    domain::Domain,
    gids,
    outcome::got_event,
    sys::*,
};
use crate::{
    DeviceAttributes, DeviceEvent, GidEntry, LinkLayer, Mtu, PortAttributes, PortState, Workaround,
    provider::{ChannelOps, DeviceOps, DomainOps},
};
use std::{
    io,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

#[derive(Debug)]
pub(super) struct Device(pub(super) Arc<Context>);

impl DeviceOps for Device {
    fn attributes(&self) -> &DeviceAttributes {
        &self.0.attributes
    }

    fn workarounds(&self) -> Vec<Workaround> {
        self.0.quirks.describe()
    }

    fn port(&self, port: u8) -> io::Result<PortAttributes> {
        port_attributes(&self.0, port)
    }

    fn gids(&self, port: u8) -> io::Result<Vec<GidEntry>> {
        gids::of_port(&self.0, port)
    }

    fn addresses(&self, port: u8) -> io::Result<Vec<SocketAddr>> {
        addresses::of_port(self.0.attributes.transport, &self.gids(port)?)
    }

    fn next_event(&self) -> io::Result<Option<DeviceEvent>> {
        let verbs = self.0.verbs();
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open.
        if !got_event(|| unsafe { verbs.ibv_get_async_event(self.0.handle.get(), &mut event) })? {
            return Ok(None);
        }
        // SAFETY: the event is fresh, and is acknowledged once, after its last use.
        unsafe {
            let translated = device_event(&event);
            verbs.ibv_ack_async_event(&mut event);
            Ok(Some(translated))
        }
    }

    fn reports_removal(&self) -> bool {
        false
    }

    fn let_go(&self) {
        self.0.removal.begin();
    }

    fn create_domain(&self) -> io::Result<Box<dyn DomainOps>> {
        Ok(Box::new(Domain::new(&self.0)?))
    }

    fn create_channel(&self) -> io::Result<Box<dyn ChannelOps>> {
        Ok(Box::new(Channel::new(&self.0)?))
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(super) fn port_attributes(context: &Context, number: u8) -> io::Result<PortAttributes> {
    let port = context.port(number)?;
    let ethernet = u32::from(port.link_layer) == IBV_LINK_LAYER_ETHERNET;
    Ok(PortAttributes {
        number,
        state: match port.state {
            IBV_PORT_INIT => PortState::Initializing,
            IBV_PORT_ARMED => PortState::Armed,
            IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => PortState::Active,
            _ => PortState::Down,
        },
        link_layer: match ethernet {
            true => LinkLayer::Ethernet,
            false => LinkLayer::InfiniBand,
        },
        // A port without a link may have no MTU.
        active_mtu: mtu_from_code(port.active_mtu).unwrap_or(Mtu::MIN),
        lid: if ethernet { 0 } else { port.lid },
        lmc: port.lmc,
        needs_gid: ethernet || u32::from(port.flags) & IB_UVERBS_QPF_GRH_REQUIRED != 0,
        max_message_size: port.max_msg_sz,
    })
}

/// # Safety
/// The event must not be acknowledged yet, which keeps its object from being destroyed.
unsafe fn device_event(event: &ibv_async_event) -> DeviceEvent {
    use DeviceEvent::*;
    let element = event.element;
    // SAFETY: the type says which member of the union is set, and the object is alive.
    unsafe {
        match event.event_type {
            IBV_EVENT_PORT_ACTIVE => PortActive(element.port_num as u8),
            IBV_EVENT_PORT_ERR => PortDown(element.port_num as u8),
            IBV_EVENT_GID_CHANGE => GidChanged(element.port_num as u8),
            IBV_EVENT_DEVICE_FATAL => Fatal,
            IBV_EVENT_CQ_ERR => CompletionQueueError((*element.cq).cq_context.addr() as u64),
            IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                QueuePairError((*element.qp).qp_num)
            }
            IBV_EVENT_COMM_EST => CommunicationEstablished((*element.qp).qp_num),
            IBV_EVENT_QP_LAST_WQE_REACHED => LastReceiveReached((*element.qp).qp_num),
            IBV_EVENT_SRQ_LIMIT_REACHED => {
                SharedQueueLimitReached((*element.srq).srq_context.addr() as u64)
            }
            IBV_EVENT_SRQ_ERR => SharedQueueError((*element.srq).srq_context.addr() as u64),
            other => Other(other),
        }
    }
}
