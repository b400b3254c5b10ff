//! The connector's side of the handshake.

use super::{MAX_CONNECT_DATA, Resources, check_user_data, find_path};
use crate::{
    Connection, Error, Result,
    link::Handshake,
    protocol::{Role, Terms, handshake::Refusal},
    queue_pair::unexpected,
};
use bytes::Bytes;
use rdma_core::{CmEventKind, Rejection};
use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};
use tokio::time::{sleep, timeout};

const FIRST_RETRY: Duration = Duration::from_millis(5);
const SLOWEST_RETRY: Duration = Duration::from_millis(500);

/// Tries again while the listener's backlog is full, as TCP does.
pub(crate) async fn connect(
    resources: &Arc<Resources>,
    source: Option<IpAddr>,
    destination: SocketAddr,
    data: &[u8],
) -> Result<Connection> {
    let (deadline, mut was_busy) = (resources.config.connect_timeout, false);
    let attempts = async {
        check_user_data(data, MAX_CONNECT_DATA)?;
        let mut pause = FIRST_RETRY;
        loop {
            match attempt(resources, source, destination, data).await? {
                Some(connection) => return Ok(connection),
                None => was_busy = true,
            }
            sleep(pause).await;
            pause = (pause * 2).min(SLOWEST_RETRY);
        }
    };
    let outcome = timeout(deadline, attempts).await.unwrap_or_else(|_| {
        let cause = if was_busy {
            Refusal::Busy.to_string()
        } else {
            "no answer".to_owned()
        };
        Err(Error::new(
            io::ErrorKind::TimedOut,
            format!("{cause} after {deadline:?} (connect_timeout)"),
        ))
    });
    outcome.map_err(|error| error.context(format_args!("cannot connect to {destination}")))
}

/// `None` if the listener is busy.
async fn attempt(
    resources: &Arc<Resources>,
    source: Option<IpAddr>,
    destination: SocketAddr,
    data: &[u8],
) -> Result<Option<Connection>> {
    let path = find_path(resources, source, destination).await?;
    let device = path.adapter.device().name().to_owned();
    let (owner, data) = (resources.clone(), data.to_vec());
    let request = move || {
        let handshake = Handshake::new(path.into_inner(), None, owner.counters.clone());
        let handshake = handshake.map_err(|failed| failed.0)?;
        handshake.request(&data)?;
        Ok(owner.blocking.guard(handshake))
    };
    let mut handshake = match resources.blocking.run(request).await {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
            return refused(Rejection::NoListener, &device);
        }
        handshake => handshake?,
    };
    let offer = match handshake.events.next().await? {
        CmEventKind::Accepted(offer) => offer,
        CmEventKind::Rejected(rejection) => return refused(rejection, &device),
        other => return Err(unexpected(other)),
    };
    let (peer, peer_data) = Terms::decode(&offer.private_data)
        .map_err(|bad| Error::new(io::ErrorKind::InvalidData, bad.to_string()))?;
    let peer_data = Bytes::copy_from_slice(peer_data);
    let establish = move || handshake.establish(&peer, peer_data).map(|()| handshake);
    let handshake = resources.blocking.run(establish).await?;
    let link = Handshake::open(handshake, Role::Connector).await?;
    Ok(Some(Connection::new(link)))
}

fn refused(rejection: Rejection, device: &str) -> Result<Option<Connection>> {
    let message = match rejection {
        Rejection::NoListener => format!("nobody listens there on {device}"),
        Rejection::Refused(data) => match Refusal::decode(&data) {
            Some((Refusal::Busy, _)) => return Ok(None),
            Some((reason @ Refusal::Application, data)) => {
                let text = match data {
                    [] => reason.to_string(),
                    _ => format!("{reason}: \"{}\"", data.escape_ascii()),
                };
                return Err(Error::rejected(text, Bytes::copy_from_slice(data)));
            }
            Some((reason, _)) => reason.to_string(),
            None => format!(
                "refused on {device} with no reason: nobody listens at that address, or the \
                 listener speaks another protocol"
            ),
        },
        other => format!("the request was refused on {device}: {other:?}"),
    };
    Err(Error::new(io::ErrorKind::ConnectionRefused, message))
}
