//! A queue pair with everything that it needs.

use super::*;
use std::net::SocketAddr;

pub const MEMORY: usize = 256 * 1024;
pub const SEND: Operation = Operation::Send { immediate: None };
pub const RC: QueuePairType = QueuePairType::ReliableConnected;

/// What the queue pairs of one program share.
#[derive(Clone)]
pub struct Host {
    pub device: Device,
    pub domain: ProtectionDomain,
    pub channel: CompletionChannel,
    pub queue: CompletionQueue,
    pub shared: Option<SharedReceiveQueue>,
}

impl Host {
    pub fn new() -> Self {
        Self::on(device())
    }

    pub fn on(device: Device) -> Self {
        let channel = CompletionChannel::new(&device).unwrap();
        Self {
            domain: ProtectionDomain::new(&device).unwrap(),
            queue: CompletionQueue::new(&channel, 1024, 0).unwrap(),
            shared: None,
            channel,
            device,
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.device.addresses(1).unwrap()[0]
    }

    pub fn region(&self, length: usize, access: Access) -> MemoryRegion {
        MemoryRegion::allocate(&self.domain, length, access).unwrap()
    }

    pub fn queue_pair(&self, kind: QueuePairType, capacity: Capacity) -> Result<QueuePair> {
        QueuePair::new(
            &self.domain,
            kind,
            &self.queue,
            self.shared.as_ref(),
            capacity,
        )
    }

    pub fn end(&self, kind: QueuePairType, capacity: Capacity) -> End {
        let mut access = Access::LOCAL_WRITE | Access::REMOTE_READ | Access::REMOTE_WRITE;
        access.set(Access::REMOTE_ATOMIC, self.device.attributes().atomics);
        End {
            queue_pair: self.queue_pair(kind, capacity).unwrap(),
            managed: None,
            memory: self.region(MEMORY, access),
            host: self.clone(),
        }
    }

    pub fn try_completion(&self) -> Option<Completion> {
        let mut completion = [Completion::default()];
        (self.queue.poll(&mut completion).unwrap() == 1).then_some(completion[0])
    }

    #[track_caller]
    pub fn completion(&self) -> Completion {
        eventually("a completion", || self.try_completion())
    }
}

/// The queue pair comes first, so it is destroyed before the memory that its requests use.
pub struct End {
    pub queue_pair: QueuePair,
    pub managed: Option<Managed>,
    pub memory: MemoryRegion,
    pub host: Host,
}

impl End {
    pub fn cm(&self) -> &Managed {
        self.managed.as_ref().unwrap()
    }

    pub fn segment(&self, offset: usize, length: usize) -> Segment {
        self.memory.segment(offset, length as u32).unwrap()
    }

    pub fn remote(&self, offset: usize) -> RemoteAddress {
        remote(&self.memory, offset)
    }

    pub fn fill(&self, offset: usize, bytes: &[u8]) -> Segment {
        self.memory.copy_in(offset, bytes).unwrap();
        self.segment(offset, bytes.len())
    }

    pub fn bytes(&self, offset: usize, length: usize) -> Vec<u8> {
        contents(&self.memory, offset, length)
    }

    pub fn post_all(&self, requests: &[SendRequest]) -> Result<(), PostError> {
        // SAFETY: tests use `memory`, or await the completion before dropping anything else.
        unsafe { self.queue_pair.post_send(requests) }
    }

    pub fn try_post(&self, operation: Operation, segments: &[Segment]) -> Result<(), PostError> {
        self.post_all(&[SendRequest::new(0, operation, segments)])
    }

    #[track_caller]
    pub fn post(&self, id: u64, operation: Operation, segments: &[Segment]) {
        self.post_all(&[SendRequest::new(id, operation, segments)])
            .unwrap();
    }

    /// Posts a request and waits for its success.
    #[track_caller]
    pub fn run(&self, operation: Operation, segments: &[Segment]) {
        self.post(u64::MAX, operation, segments);
        self.succeeds(u64::MAX);
    }

    pub fn receive_all(&self, requests: &[ReceiveRequest]) -> Result<(), PostError> {
        // SAFETY: as in `post_all`.
        unsafe { self.queue_pair.post_receive(requests) }
    }

    #[track_caller]
    pub fn receive(&self, id: u64, segments: &[Segment]) {
        self.receive_all(&[ReceiveRequest { id, segments }])
            .unwrap();
    }

    /// The next completion must be the success of `id`.
    #[track_caller]
    pub fn succeeds(&self, id: u64) -> Completion {
        let completion = self.host.completion();
        let found = (completion.id, completion.status, completion.queue_pair);
        assert_eq!(found, (id, Status::Success, self.queue_pair.number()));
        completion
    }

    /// The next completion must be the failure of `id`. iWARP ends the connection on any fault and
    /// seldom says which, so only elsewhere must it have `status`.
    #[track_caller]
    pub fn fails(&self, id: u64, status: Status) {
        let completion = self.host.completion();
        assert_eq!(
            (completion.id, completion.queue_pair),
            (id, self.queue_pair.number())
        );
        match is_iwarp(&self.host.device) {
            true => assert_ne!(completion.status, Status::Success),
            false => assert_eq!(completion.status, status),
        }
    }

    /// Sends a message and checks that it arrives.
    #[track_caller]
    pub fn exchange(&self, receiver: &End, length: usize) {
        let message = pattern(length as u64, length);
        receiver.receive(77, &[receiver.segment(0, length)]);
        self.run(SEND, &[self.fill(0, &message)]);
        assert_eq!(receiver.succeeds(77).length as usize, length);
        assert!(
            receiver.bytes(0, length) == message,
            "{length} bytes were changed"
        );
    }
}

pub fn remote(region: &MemoryRegion, offset: usize) -> RemoteAddress {
    RemoteAddress {
        address: (region.as_ptr().addr() + offset) as u64,
        key: region.remote_key(),
    }
}

pub fn contents(region: &MemoryRegion, offset: usize, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    region.copy_out(offset, &mut bytes).unwrap();
    bytes
}

pub fn write(target: RemoteAddress) -> Operation<'static> {
    Operation::Write {
        target,
        immediate: None,
    }
}

pub fn read(source: RemoteAddress) -> Operation<'static> {
    Operation::Read { source }
}
