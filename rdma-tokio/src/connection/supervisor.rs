//! The task that watches one connection from its handshake to its teardown: connection manager
//! events, the keepalive and the background close. It is not on the data path.

use super::{
    Shared, Transport,
    data_path::Pace,
    state::{Awaited, peer_gone},
};
use crate::{Error, Result, protocol::Role};
use rdma_core::CmEventKind;
use std::{io, pin::pin, time::Duration};
use tokio::time::sleep;

/// How long an acceptor waits for the handshake's last message once data has overtaken it.
const CONFIRMATION_GRACE: Duration = Duration::from_millis(500);

/// Every idle connection holds this future, so it borrows, and boxes the timers that seldom run.
pub(super) async fn supervise(transport: &mut Transport, shared: &Shared, role: Role) {
    let cause = tokio::select! {
        biased;
        () = shared.when(Awaited::Ending, |_| ()) => {
            Error::new(io::ErrorKind::NotConnected, "this end dropped the connection")
        }
        Err(cause) = follow_events(transport, shared, role) => cause,
        cause = close_when_dropped(shared) => cause,
        Some(cause) = keep_alive(shared) => cause,
    };
    // What the peer sent before it went is still to be read.
    shared.identity.queue.drain();
    shared.fail_now(cause);
}

async fn follow_events(transport: &mut Transport, shared: &Shared, role: Role) -> Result<()> {
    let mut unconfirmed = role == Role::Acceptor;
    let mut overdue = pin!(async {
        shared.when(Awaited::Ready, |_| ()).await;
        Box::pin(sleep(CONFIRMATION_GRACE)).await;
    });
    loop {
        tokio::select! {
            biased;
            event = transport.events.next() => match event? {
                CmEventKind::Established => unconfirmed = false,
                CmEventKind::Disconnected | CmEventKind::Rejected(_) => return Err(peer_gone()),
                CmEventKind::Failed(error) => return Err(error.into()),
                CmEventKind::DeviceRemoved => {
                    return Err(Error::new(io::ErrorKind::NetworkDown, "the device was removed"));
                }
                _ => {}
            },
            () = &mut overdue, if unconfirmed => {
                unconfirmed = false;
                if let Err(error) = transport.id.notify_established() {
                    tracing::debug!(%error, "the handshake stays unconfirmed");
                }
            }
        }
    }
}

/// Resolves only if the close runs out of time.
async fn close_when_dropped(shared: &Shared) -> Error {
    shared.dropped.notified().await;
    shared.update(|state| {
        state.session.abandon();
        state.pump(Pace::Everything);
    });
    let deadline = shared.identity.adapter.config.close_timeout;
    Box::pin(sleep(deadline)).await;
    Error::new(
        io::ErrorKind::TimedOut,
        format!("the peer took no close within {deadline:?}"),
    )
}

/// Looks four times per keepalive period: one silent look sends a probe, and three end the wait.
async fn keep_alive(shared: &Shared) -> Option<Error> {
    let adapter = &shared.identity.adapter;
    let is_needed = !adapter.device().attributes().detects_peer_loss;
    let period = adapter.config.keepalive.filter(|_| is_needed)?;
    shared.when(Awaited::Ready, |_| ()).await;
    let mut silent_looks = 0;
    while silent_looks < 3 {
        sleep(period / 4).await;
        if silent_looks > 0 {
            // After a pause of this process, the answer may be waiting in the queue.
            shared.identity.queue.drain();
        }
        shared.update(|state| {
            silent_looks = if state.liveness.take_heard() {
                0
            } else {
                silent_looks + 1
            };
            if silent_looks == 1 {
                state.probe();
            }
        });
    }
    let message = format!("the peer has been silent for the keepalive time of {period:?}");
    Some(Error::new(io::ErrorKind::TimedOut, message))
}
