//! What a connection runs on: one link, or several as rails.

use super::{
    Details, Exposed, Link, Message, RemoteAddress, Ticket, Verb,
    rails::{Rail, Rails, Spread},
};
use crate::{
    BufferError, Region, RegisteredBuf, Result, Rights, Source, Stats,
    memory::{Backing, KeepAlive},
};
use bytes::Bytes;
use futures::future::Either;
use std::{
    ops::Range,
    sync::Arc,
    task::{Context, Poll},
};

/// Each method does what that of [`Link`] does. The futures of rails are boxed where they would make
/// those of one link larger.
pub(crate) enum Links {
    One(Link),
    Rails(Arc<Rails>),
}

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        #[inline(always)]
        pub fn $name(&self, $($argument: $type),*) $(-> $output)? {
            match self {
                Self::One(link) => link.$name($($argument),*),
                Self::Rails(rails) => rails.$name($($argument),*),
            }
        }
    )*};
}

macro_rules! forward_futures {
    ($wrap:path: $(fn $name:ident$(<$generic:ident: $bound:ident>)?($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        #[inline]
        pub fn $name$(<$generic: $bound>)?(&self, $($argument: $type),*) -> impl Future<Output = $output> {
            match self {
                Self::One(link) => Either::Left(link.$name($($argument),*)),
                Self::Rails(rails) => Either::Right($wrap(rails.$name($($argument),*))),
            }
        }
    )*};
}

type Moved<B> = Result<Vec<B>, BufferError<Vec<B>>>;

impl Links {
    forward! {
        fn check_length(length: usize) -> Result<()>;
        fn poll_room(cx: &mut Context<'_>, ticket: &mut Ticket) -> Poll<()>;
        fn poll_feed(cx: &mut Context<'_>, ticket: &mut Ticket, message: &mut Option<Bytes>) -> Poll<Result<()>>;
        fn feed_now(message: Bytes) -> Result<()>;
        fn poll_posted(cx: &mut Context<'_>, ticket: &mut Ticket, has_read_all: bool) -> Poll<Result<()>>;
        fn start_flush() -> Result<u64>;
        fn poll_sent(cx: &mut Context<'_>, ticket: &mut Ticket, messages: u64) -> Poll<Result<()>>;
        fn poll_recv(cx: &mut Context<'_>, ticket: &mut Ticket) -> Poll<Result<Option<Bytes>>>;
        fn take_waiting() -> Option<Bytes>;
        fn start_close();
        fn poll_close_confirmed(cx: &mut Context<'_>, ticket: &mut Ticket) -> Poll<Result<()>>;
        fn leave(ticket: &mut Ticket);
        fn claim();
        fn abandon();
        fn stats() -> Stats;
    }

    /// Rails keep every message to send it again, so they borrow none.
    #[inline]
    pub fn poll_post(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        borrowed: Option<&[u8]>,
        make: impl FnOnce() -> Bytes,
    ) -> Poll<Result<()>> {
        match self {
            Self::One(link) => link.poll_post(cx, ticket, borrowed, make),
            Self::Rails(rails) => rails.poll_post(cx, ticket, make),
        }
    }

    forward_futures! { std::convert::identity:
        fn recv_many(messages: &mut Vec<Bytes>, limit: usize) -> Result<usize>;
        fn peer_closed() -> Result<()>;
    }

    forward_futures! { Box::pin:
        fn abort() -> ();
        fn buffer(capacity: usize) -> Result<RegisteredBuf>;
        fn read(remote: RemoteAddress, length: usize) -> Result<Bytes>;
        fn atomic(verb: Verb, remote: RemoteAddress) -> Result<u64>;
        fn read_list(remotes: Vec<RemoteAddress>, pages: Vec<Region>) -> Moved<Region>;
        fn write_list<B: Source>(remotes: Vec<RemoteAddress>, buffers: Vec<B>) -> Moved<B>;
    }

    /// The link that stands for all in what the connection can do.
    #[inline]
    pub fn first(&self) -> &Link {
        match self {
            Self::One(link) => link,
            Self::Rails(rails) => rails.first(),
        }
    }

    pub fn details(&self) -> &Details {
        &self.first().details
    }

    pub fn report(&self) -> Vec<Rail> {
        match self {
            Self::One(_) => Vec::new(),
            Self::Rails(rails) => rails.report(),
        }
    }

    #[inline]
    pub fn send(&self, message: Message) -> Result<impl Future<Output = Result<()>>> {
        Ok(match self {
            Self::One(link) => Either::Left(link.send(message)?),
            Self::Rails(rails) => Either::Right(rails.send(message)?),
        })
    }

    /// Takes the WRITE's place in the order at once.
    #[inline]
    pub fn start_write(
        &self,
        remote: RemoteAddress,
        data: Bytes,
    ) -> Result<impl Future<Output = Result<()>>> {
        Ok(match self {
            Self::One(link) => {
                let written = link.start_write(remote, data)?.finish();
                Either::Left(futures::FutureExt::map(written, |outcome| {
                    outcome.map(drop).map_err(Into::into)
                }))
            }
            Self::Rails(rails) => {
                Either::Right(Box::pin(rails.start_write(remote, data).written()))
            }
        })
    }

    /// # Safety
    /// As for [`Link::expose`].
    pub async unsafe fn expose(
        &self,
        addresses: Range<usize>,
        rights: Rights,
        backing: Option<Arc<Backing>>,
        memory: KeepAlive,
    ) -> Result<Opened> {
        // SAFETY: the caller's promise.
        unsafe {
            Ok(match self {
                Self::One(link) => {
                    Opened::One(link.expose(addresses, rights, backing, memory).await?)
                }
                Self::Rails(rails) => {
                    Opened::Rails(Box::pin(rails.expose(addresses, rights, backing, memory)).await?)
                }
            })
        }
    }
}

/// The tasks of rails keep them alive, so they are told what a link learns from its own drop.
impl Drop for Links {
    fn drop(&mut self) {
        if let Self::Rails(rails) = self {
            rails.disown();
        }
    }
}

/// This end's memory, while the peer can reach it. Dropping it ends that in the background.
pub(crate) enum Opened {
    One(Exposed),
    Rails(Spread),
}

impl Opened {
    pub fn remote(&self) -> RemoteAddress {
        match self {
            Self::One(exposed) => exposed.remote(),
            Self::Rails(spread) => spread.remote(),
        }
    }

    pub fn is_exclusive(&self) -> bool {
        match self {
            Self::One(exposed) => exposed.is_exclusive(),
            Self::Rails(spread) => spread.is_exclusive(),
        }
    }

    /// For copies in and out.
    pub fn memory(&self) -> &Exposed {
        match self {
            Self::One(exposed) => exposed,
            Self::Rails(spread) => &spread.first,
        }
    }

    /// Ends the peer's access. After an error the memory has been leaked.
    pub async fn close(self) -> Result<()> {
        match self {
            Self::One(exposed) => exposed.close().await,
            Self::Rails(spread) => Box::pin(spread.close()).await,
        }
    }
}
