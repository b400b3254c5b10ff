//! The task that watches one link from its handshake to its teardown: connection manager events,
//! the keepalive and the background close. It is not on the data path.

use super::{
    Handshake,
    state::{Awaited, State},
};
use crate::{Error, Result, protocol::Role, queue_pair::established, reactor::Monitor};
use futures::future::OptionFuture;
use std::{io, time::Duration};
use tokio::time::sleep;

/// How long an acceptor waits for the handshake's last message once data has overtaken it.
const CONFIRMATION_GRACE: Duration = Duration::from_millis(500);

/// Every idle link holds this future, so it borrows, and boxes what runs seldom or briefly.
pub(super) async fn supervise(handshake: &mut Handshake, monitor: &Monitor<State>, role: Role) {
    let adapter = &handshake.queue_pair.adapter;
    let close_timeout = adapter.config.close_timeout;
    let keepalive = (adapter.config.keepalive)
        .filter(|_| !adapter.device().attributes().detects_peer_loss)
        .map(|period| Box::pin(keep_alive(monitor, period)));
    let sign = tokio::select! {
        biased;
        () = monitor.when(Awaited::Ending, |_, _| ()) => None,
        Err(cause) = follow_events(handshake, monitor, role) => Some(cause),
        cause = close_when_dropped(monitor, close_timeout) => Some(cause),
        Some(cause) = OptionFuture::from(keepalive) => Some(cause),
    };
    if let Some(cause) = sign {
        monitor.update(|state| state.status.stop(cause));
    }
    monitor.drain_and_fail(dropped());
}

/// The cause of a link that has ended in order.
pub(super) fn dropped() -> Error {
    Error::new(
        io::ErrorKind::NotConnected,
        "this end dropped the connection",
    )
}

pub(super) fn silence(period: Duration) -> Error {
    let message = format!("the peer has been silent for the keepalive time of {period:?}");
    Error::new(io::ErrorKind::TimedOut, message)
}

async fn follow_events(
    handshake: &mut Handshake,
    monitor: &Monitor<State>,
    role: Role,
) -> Result<()> {
    if role == Role::Acceptor {
        Box::pin(await_confirmation(handshake, monitor)).await?;
    }
    Err(handshake.events.disconnected().await)
}

async fn await_confirmation(handshake: &mut Handshake, monitor: &Monitor<State>) -> Result<()> {
    let overdue = async {
        monitor.when(Awaited::Ready, |_, _| ()).await;
        sleep(CONFIRMATION_GRACE).await;
    };
    tokio::select! {
        biased;
        confirmed = established(&mut handshake.events) => return confirmed,
        () = overdue => {}
    }
    if let Err(error) = handshake.id().notify_established() {
        tracing::debug!(%error, "the handshake stays unconfirmed");
    }
    Ok(())
}

/// Resolves only if the close runs out of time.
pub(super) async fn close_when_dropped(monitor: &Monitor<State>, deadline: Duration) -> Error {
    monitor.when(Awaited::Abandoned, |_, _| ()).await;
    Box::pin(sleep(deadline)).await;
    Error::new(
        io::ErrorKind::TimedOut,
        format!("the peer took no close within {deadline:?}"),
    )
}

/// Looks four times in each period.
async fn keep_alive(monitor: &Monitor<State>, period: Duration) -> Error {
    monitor.when(Awaited::Ready, |_, _| ()).await;
    loop {
        sleep(period / 4).await;
        if monitor.inspect(|state| state.session.suspects_peer()) {
            // After a pause of this process, the answer may be waiting in the queue.
            monitor.drain();
        }
        let look = |state: &mut State| {
            let is_alive = state.session.handle_keepalive();
            state.transmit();
            is_alive
        };
        if !monitor.update(look) {
            return silence(period);
        }
    }
}
