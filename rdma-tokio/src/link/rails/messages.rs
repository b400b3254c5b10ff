//! Messages over rails. Each method does what that of [`Link`](crate::link::Link) does.

use super::{Rails, state::Awaited};
use crate::{
    Result,
    link::{Message, Ticket, too_long},
};
use bytes::Bytes;
use std::task::{Context, Poll};

impl Rails {
    pub fn check_length(&self, length: usize) -> Result<()> {
        let limit = self.max_message_size;
        (length <= limit)
            .then_some(())
            .ok_or_else(|| too_long(length, limit))
    }

    pub fn send(&self, message: Message) -> Result<impl Future<Output = Result<()>>> {
        self.check_length(message.length())?;
        let monitor = &self.monitor;
        Ok(
            monitor.deposit(Awaited::Room, message, |state, served| match served {
                Awaited::Sent(messages) => state.sent(messages),
                _ => Err(state.refusal()),
            }),
        )
    }

    #[inline(never)]
    pub fn poll_feed(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        message: &mut Option<Bytes>,
    ) -> Poll<Result<()>> {
        self.monitor
            .poll_when(cx, ticket, Awaited::Room, |state, _| {
                message.take().map_or(Ok(()), |message| state.feed(message))
            })
    }

    pub fn poll_room(&self, cx: &mut Context<'_>, ticket: &mut Ticket) -> Poll<()> {
        self.monitor.poll_when(cx, ticket, Awaited::Room, |_, _| ())
    }

    pub fn feed_now(&self, message: Bytes) -> Result<()> {
        self.check_length(message.len())?;
        self.monitor.update(|state| state.feed(message))
    }

    pub fn poll_post(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        make: impl FnOnce() -> Bytes,
    ) -> Poll<Result<()>> {
        (self.monitor).poll_when(cx, ticket, Awaited::Room, |state, _| state.post(make()))
    }

    pub fn poll_posted(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        has_read_all: bool,
    ) -> Poll<Result<()>> {
        (self.monitor).poll_when(cx, ticket, Awaited::Posted, |state, _| {
            let bond = &state.bond;
            if bond.failure().is_some() || bond.has_discarded(bond.admitted()) {
                state.sent(bond.admitted())?;
            }
            match has_read_all && bond.unread_messages() == 0 {
                true => state.check_uncut(),
                false => Ok(()),
            }
        })
    }

    pub fn start_flush(&self) -> Result<u64> {
        (self.monitor).update(|state| state.check_uncut().map(|()| state.bond.await_admitted()))
    }

    pub fn poll_sent(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
        messages: u64,
    ) -> Poll<Result<()>> {
        let awaited = Awaited::Sent(messages);
        (self.monitor).poll_when(cx, ticket, awaited, |state, _| state.sent(messages))
    }

    #[inline(never)]
    pub fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
    ) -> Poll<Result<Option<Bytes>>> {
        (self.monitor).poll_when(cx, ticket, Awaited::Message, |state, _| state.receive())
    }

    pub async fn recv_many(&self, messages: &mut Vec<Bytes>, limit: usize) -> Result<usize> {
        if limit == 0 {
            return Ok(0);
        }
        let take = self.monitor.when(Awaited::Message, |state, _| {
            let before = messages.len();
            messages.extend(state.receive()?);
            messages.extend(std::iter::from_fn(|| state.bond.take_message()).take(limit - 1));
            Ok(messages.len() - before)
        });
        take.await
    }

    pub fn take_waiting(&self) -> Option<Bytes> {
        self.monitor.update(|state| state.bond.take_message())
    }

    pub fn start_close(&self) {
        self.monitor.update(|state| state.bond.close());
    }

    pub fn poll_close_confirmed(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Ticket,
    ) -> Poll<Result<()>> {
        (self.monitor).poll_when(cx, ticket, Awaited::Closed, |state, _| state.closed())
    }

    pub fn peer_closed(&self) -> impl Future<Output = Result<()>> {
        self.monitor.when(Awaited::PeerClosed, |state, _| {
            let has_closed = state.bond.peer_ended() || state.bond.peer_stopped();
            has_closed.then_some(()).ok_or_else(|| state.cause())
        })
    }

    pub fn leave(&self, ticket: &mut Ticket) {
        self.monitor.leave(ticket);
    }
}
