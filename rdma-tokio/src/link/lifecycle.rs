//! Learning of a link's end, and bringing it about.

use super::{
    Link,
    counters::{Listed, Listing},
    state::{Awaited, State},
};
use crate::{Error, Result, Stats, reactor::Monitor};
use futures::future::BoxFuture;
use std::{io, time::Duration};

impl Link {
    /// Resolves once the peer has closed or dropped its end, or with the failure.
    pub fn peer_closed(&self) -> impl Future<Output = Result<()>> {
        self.monitor.when(Awaited::PeerClosed, |state, _| {
            match state.session.peer_ended() || state.session.peer_stopped() {
                true => Ok(()),
                false => Err(state.status.cause()),
            }
        })
    }

    /// Fails the link, and resolves once the device has let go of everything.
    pub async fn abort(&self) {
        let message = "this end aborted it";
        self.monitor
            .fail(Error::new(io::ErrorKind::ConnectionAborted, message));
        self.monitor.when(Awaited::Released, |_, _| ()).await;
    }
}

impl Listed for Monitor<State> {
    fn read(&self, relist: &dyn Fn(&mut Listing)) -> Stats {
        self.inspect(|state| {
            relist(&mut state.listing);
            state.stats()
        })
    }

    fn look(&self) -> bool {
        super::rest::look(self)
    }

    fn shut_down(&self, deadline: Duration) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let (is_supervised, is_open) = self.inspect(|state| {
                (
                    state.is_supervised,
                    state.session.is_ready() && state.listener.is_none(),
                )
            });
            // The peer of a link that nobody has accepted must not see an orderly end.
            if is_supervised && is_open {
                self.update(|state| {
                    state.session.close();
                    state.transmit();
                });
                let _ = tokio::time::timeout(deadline, self.when(Awaited::Closed, |_, _| ())).await;
            }
            self.fail(Error::shut_down());
            // A handshake is torn down by its caller's future, which nobody need be polling.
            if is_supervised {
                self.when(Awaited::Released, |_, _| ()).await;
            }
        })
    }
}
