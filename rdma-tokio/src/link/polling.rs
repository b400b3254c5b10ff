//! The futures of a stream of messages. They are inlined into the caller's loop, because passing
//! each message through memory to a function and back costs a sixth of the rate.

use super::{Links, Ticket};
use crate::Result;
use bytes::Bytes;
use std::{
    pin::Pin,
    task::{Context, Poll},
};

impl Links {
    #[inline(always)]
    pub fn feed(&self, message: Bytes) -> impl Future<Output = Result<()>> {
        let (length, mut message) = (message.len(), Some(message));
        self.polling(
            #[inline(always)]
            move |links, cx, ticket| {
                links.check_length(length)?;
                links.poll_feed(cx, ticket, &mut message)
            },
        )
    }

    #[inline(always)]
    pub fn recv(&self) -> impl Future<Output = Result<Option<Bytes>>> {
        self.polling(
            #[inline(always)]
            |links, cx, ticket| links.poll_recv(cx, ticket),
        )
    }

    pub fn sent(&self, messages: u64) -> impl Future<Output = Result<()>> {
        self.polling(move |links, cx, ticket| links.poll_sent(cx, ticket, messages))
    }

    pub fn close_confirmed(&self) -> impl Future<Output = Result<()>> {
        self.polling(Self::poll_close_confirmed)
    }

    #[inline(always)]
    fn polling<T, F>(&self, poll: F) -> Polling<'_, F>
    where
        F: FnMut(&Self, &mut Context<'_>, &mut Ticket) -> Poll<T>,
    {
        Polling {
            links: self,
            ticket: Ticket::default(),
            poll,
        }
    }
}

/// A `poll_*` method with a place among the waiters, which it gives up when it is dropped.
struct Polling<'a, F> {
    links: &'a Links,
    ticket: Ticket,
    poll: F,
}

impl<T, F> Future for Polling<'_, F>
where
    F: FnMut(&Links, &mut Context<'_>, &mut Ticket) -> Poll<T> + Unpin,
{
    type Output = T;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let this = self.get_mut();
        (this.poll)(this.links, cx, &mut this.ticket)
    }
}

impl<F> Drop for Polling<'_, F> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.ticket.is_held() {
            self.links.leave(&mut self.ticket);
        }
    }
}
