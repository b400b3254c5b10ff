use super::Requests;
use crate::{Connection, Error, Result, link::Link};
use futures::Stream;
use rdma_core::CmId;
use std::{fmt, io, net::SocketAddr, sync::Arc};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::Instrument;

/// A connection keeps its place in the backlog until it has been accepted.
type Backlogged = Result<(Link, OwnedSemaphorePermit)>;

/// Accepts connections, from [`Endpoint::listen`](crate::Endpoint::listen).
///
/// As with TCP, handshakes finish in the background, up to the [backlog](crate::Config::backlog),
/// and one that fails never shows up here. Dropping the listener frees its port, and resets the
/// connections that were not accepted.
pub struct Listener(Arc<Listening>);

struct Listening {
    _stop: DropGuard,
    _ids: Vec<CmId>,
    backlog: Mutex<(mpsc::UnboundedReceiver<Backlogged>, Option<Error>)>,
    address: SocketAddr,
}

impl Listener {
    pub(crate) fn start(mut requests: Requests) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        let (stop, resources) = (CancellationToken::new(), requests.resources.clone());
        let listening = Listening {
            _stop: stop.clone().drop_guard(),
            _ids: std::mem::take(&mut requests.ids),
            backlog: Mutex::new((receiver, None)),
            address: requests.local_addr(),
        };
        let task = stop
            .clone()
            .run_until_cancelled_owned(accept_all(requests, sender, stop));
        resources
            .blocking
            .runtime()
            .spawn(task.instrument(resources.span.clone()));
        Self(Arc::new(listening))
    }

    /// The address, with the port that was picked.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.address
    }

    /// The next connection.
    ///
    /// # Errors
    /// Only if the listener is dead: every device that it listened on is gone, or the runtime is.
    ///
    /// # Cancel safety
    /// Dropping the future loses no connection.
    pub async fn accept(&self) -> Result<Connection> {
        let (receiver, failure) = &mut *self.0.backlog.lock().await;
        match receiver.recv().await {
            Some(Ok((link, _place))) => Ok(Connection::new(link)),
            Some(Err(error)) => Err(failure.insert(error).clone()),
            None => Err(failure.clone().unwrap_or_else(Error::runtime_gone)),
        }
    }

    /// The outcomes of [`accept`](Self::accept), ending after an error. The stream keeps the
    /// listener open.
    pub fn incoming(&self) -> impl Stream<Item = Result<Connection>> + Send + Unpin + use<> {
        Box::pin(futures::stream::unfold(
            Some(Self(self.0.clone())),
            async |listener| {
                let accepted = listener.as_ref()?.accept().await;
                let rest = listener.filter(|_| accepted.is_ok());
                Some((accepted, rest))
            },
        ))
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.0.address).finish()
    }
}

async fn accept_all(
    mut requests: Requests,
    backlog: mpsc::UnboundedSender<Backlogged>,
    stop: CancellationToken,
) {
    let places = Arc::new(Semaphore::new(requests.resources.config.backlog as usize));
    loop {
        let request = match requests.next().await {
            Ok(request) => request,
            Err(error) => return drop(backlog.send(Err(error))),
        };
        let Ok(place) = places.clone().try_acquire_owned() else {
            // The peer tries again, unless it is gone.
            let _ = request.reject_as_busy().await;
            continue;
        };
        let (backlog, stop) = (backlog.clone(), stop.clone());
        let handshake = async move {
            tokio::select! {
                () = backlog.closed() => {}
                accepted = request.accept_link(&[], Some(stop)) => match accepted {
                    Ok(link) => drop(backlog.send(Ok((link, place)))),
                    Err(error) => log_failed_handshake(&error),
                },
            }
        };
        tokio::spawn(handshake.in_current_span());
    }
}

/// What a peer causes is no warning, or any peer could fill the log.
fn log_failed_handshake(error: &Error) {
    use io::ErrorKind::{ConnectionReset, InvalidData, TimedOut};
    match error.kind() {
        ConnectionReset | InvalidData | TimedOut => tracing::debug!(%error, "a handshake failed"),
        _ => tracing::warn!(%error, "a handshake failed"),
    }
}
