//! One task's share of a connection, and what it expects to find at the other end.

use super::plan::Plan;
use crate::support::*;
use bytes::BufMut;
use fastrand::Rng;
use rdma_tokio::{Grant, Token};
use std::{collections::VecDeque, pin::pin};
use tokio::sync::mpsc::UnboundedReceiver;

pub struct Lane {
    pub random: Rng,
    /// The end that this task calls.
    pub near: Arc<Connection>,
    /// The end that grants memory to it.
    pub far: Arc<Connection>,
    /// Those of the near and the far end.
    pub endpoints: [Endpoint; 2],
    pub messages: Messages,
    pub grant: Option<Grant>,
    /// What the granted memory holds once every operation so far has landed.
    pub memory: Vec<u8>,
    pub has_atomics: bool,
}

/// The messages of one lane. Each begins with the lane's number; an empty one is lane 0's.
pub struct Messages {
    lane: u8,
    made: u64,
    /// In order, each with whether it is certain to have been sent.
    expected: VecDeque<(Bytes, bool)>,
    arrivals: UnboundedReceiver<Bytes>,
}

impl Messages {
    /// From 9 bytes on, it is like no other.
    pub fn make(&mut self, length: usize) -> Vec<u8> {
        self.made += 1;
        let mut message = vec![self.lane];
        message.extend(self.made.to_le_bytes());
        message.extend_from_slice(&pattern(length, self.made as usize));
        message.truncate(length.max((self.lane != 0).into()));
        message
    }

    pub fn expect(&mut self, message: &Bytes, certain: bool) {
        self.expected.push_back((message.clone(), certain));
    }

    /// Waits for all that are expected, of which the last must be certain, and gives them.
    pub async fn check(&mut self) -> Vec<Bytes> {
        let mut arrived = Vec::new();
        while !self.expected.is_empty() {
            let message = self.arrivals.recv().await.expect("the stream ended");
            loop {
                let (expected, certain) = self.expected.pop_front().unwrap();
                if expected == message {
                    break;
                }
                let [got, wanted] =
                    [&message, &expected].map(|m| (m.len(), m.slice(..m.len().min(9))));
                assert!(!certain, "{got:?} came in place of {wanted:?}");
            }
            arrived.push(message);
        }
        arrived
    }
}

impl Lane {
    pub fn new(
        lane: u8,
        near: &Arc<Connection>,
        far: &Arc<Connection>,
        endpoints: [&Endpoint; 2],
        arrivals: UnboundedReceiver<Bytes>,
        plan: &mut Plan,
    ) -> Self {
        let device = attributes_of(far.params().device());
        Self {
            random: plan.random.fork(),
            near: near.clone(),
            far: far.clone(),
            endpoints: endpoints.map(Endpoint::clone),
            messages: Messages {
                lane,
                made: 0,
                expected: VecDeque::new(),
                arrivals,
            },
            grant: None,
            memory: Vec::new(),
            has_atomics: device.atomics,
        }
    }

    /// Up to `longest`, with each order of magnitude as likely as any other.
    pub fn length(&mut self, longest: usize) -> usize {
        let bound = 2_usize << self.random.u32(..=longest.max(1).ilog2());
        self.random.usize(..=bound).min(longest)
    }

    /// Now and then moves `data` to registered memory, from which it is sent in place.
    pub async fn payload(&mut self, data: Vec<u8>) -> Bytes {
        if data.is_empty() || self.random.u8(..4) > 0 {
            return data.into();
        }
        if self.random.bool() {
            return self.endpoints[0].register(data).await.unwrap().freeze();
        }
        let mut buffer = self.near.buffer(data.len()).await.unwrap();
        buffer.put_slice(&data);
        buffer.freeze()
    }

    /// A message of at least `shortest` bytes, which is not expected yet.
    pub async fn message(&mut self, shortest: usize) -> Bytes {
        let longest = (20 * self.near.params().buffer_size()).min(times(1 << 21, 100_000));
        let length = self.length(longest).max(shortest);
        let message = self.messages.make(length);
        self.payload(message).await
    }

    /// A message that is expected from now on.
    pub async fn certain_message(&mut self) -> Bytes {
        let message = self.message(0).await;
        self.messages.expect(&message, true);
        message
    }

    /// Waits until the far end has everything so far, and gives the messages not yet checked.
    pub async fn catch_up(&mut self) -> Vec<Bytes> {
        let marker = self.messages.make(9).into();
        self.messages.expect(&marker, true);
        self.near.send(marker).await.unwrap();
        self.messages.check().await
    }

    /// Of this lane's memory at the far end, which is granted first if there is none.
    pub async fn token(&mut self) -> Token {
        if self.grant.is_none() {
            let length = self.length(times(3 << 20, 100_000)).max(8);
            self.memory = pattern(length, self.random.usize(..251)).into();
            let mut rights = Rights::READ | Rights::WRITE;
            rights.set(Rights::ATOMIC, self.has_atomics);
            self.grant = Some(self.far.grant(self.memory.clone(), rights).await.unwrap());
        }
        self.grant.as_ref().unwrap().token()
    }

    /// An offset and a length within the granted memory.
    pub fn range(&mut self, longest: usize) -> (usize, usize) {
        let length = self.length(longest.min(self.memory.len()));
        (self.random.usize(..=self.memory.len() - length), length)
    }

    /// Changes a range of [`memory`](Self::memory), and gives the WRITE that does the same.
    pub async fn change(&mut self) -> (u64, Bytes) {
        let (offset, length) = self.range(usize::MAX);
        let data = pattern(length, self.random.usize(..251));
        self.memory[offset..][..length].copy_from_slice(&data);
        (offset as u64, self.payload(data.into()).await)
    }

    #[track_caller]
    pub fn assert_landed(&self) {
        let mut found = vec![0; self.memory.len()];
        self.grant
            .as_ref()
            .unwrap()
            .copy_out(0, &mut found)
            .unwrap();
        assert!(found == self.memory, "a message came ahead of a WRITE");
    }

    pub fn assert_nothing_else_came(self) {
        assert!(self.messages.arrivals.is_empty(), "a message too many");
    }
}

/// Polls `future` up to three times or for up to 2 ms, and drops it if it has not resolved.
pub async fn cancel<T>(random: &mut Rng, future: impl Future<Output = T>) -> Option<T> {
    if random.u8(..4) == 0 {
        return timeout(Duration::from_millis(random.u64(..3)), future)
            .await
            .ok();
    }
    let mut future = pin!(future);
    for _ in 0..random.u8(1..=3) {
        tokio::task::yield_now().await;
        let polled = std::future::poll_fn(|context| future.as_mut().poll(context).into()).await;
        if let std::task::Poll::Ready(outcome) = polled {
            return Some(outcome);
        }
    }
    None
}
