macro_rules! stats {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// A snapshot of the counters of a connection or of an endpoint.
        ///
        /// An endpoint's counters include its past connections. For a connection, the figures of
        /// completion queues are those of the one that it shares.
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Stats {
            pub(crate) fn add(&mut self, other: &Self) {
                $(self.$name += other.$name;)*
            }

            pub(crate) fn subtract(&mut self, other: &Self) {
                $(self.$name -= other.$name;)*
            }
        }
    };
}

stats! {
    /// Connections that hold a queue pair now.
    connections,
    /// Messages admitted for sending.
    messages_sent,
    /// Their bytes.
    bytes_sent,
    /// Messages that the application has received.
    messages_received,
    /// Their bytes.
    bytes_received,
    /// The bytes of this end's READs, WRITEs and atomics.
    one_sided_bytes,
    /// The bytes of messages and of one-sided calls that the runtime copied, in either direction.
    /// What a device copies is not among them.
    copied_bytes,
    /// Work requests posted to send queues.
    work_requests,
    /// Those that asked for a completion.
    signaled_requests,
    /// Those whose data was inline.
    inline_requests,
    /// Those that sent the application's bytes from where they lay.
    zero_copy_requests,
    /// Those that carried only credits or a step of opening or closing.
    control_requests,
    /// Those that were READs, WRITEs, atomics, window binds or keepalive probes, or only asked for a
    /// completion.
    one_sided_requests,
    /// Times that sending paused because the peer had no receive free.
    credit_stalls,
    /// Times that sending paused because the send queue was full.
    send_queue_stalls,
    /// Times that sending paused for a send buffer.
    pool_stalls,
    /// Completions that matched no request.
    unexpected_completions,
    /// Completions polled.
    completions,
    /// Completion events that woke a sleeping driver.
    wakeups,
    /// Completion queues open now.
    completion_queues,
    /// The entries that they were asked for, all of which may be reserved.
    cq_entries_requested,
    /// The entries that the device granted.
    cq_entries_granted,
    /// The entries that are reserved now.
    cq_entries_reserved,
    /// All that an endpoint has registered, or the receive buffers that a connection holds.
    /// Adapters pin this memory; `shm` does not.
    pinned_bytes,
    /// The part of an endpoint's that is regions, shares and grants, counted once for each
    /// registration.
    registered_bytes,
}
