//! Speaks the protocol of `ibv_{rc,uc,ud,srq}_pingpong`, in either role, on raw queue pairs.
//!
//! ```text
//! cargo run --example verbs_pingpong -- --pair --events     both ends, on any machine
//! ibv_ud_pingpong -d mlx5_0 -g 3                            a stock server
//! verbs_pingpong --transport ud -d mlx5_0 HOST              its client
//! ```

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rdma_examples::{
    address_exchange::Exchange,
    pair,
    verbs_pingpong::{Flags, QUEUE_KEY, Transport, print_addresses},
};
use rdma_tokio::{
    Endpoint, RegisteredBuf,
    raw::{
        Address, Buffers, Destination, GRH_LENGTH, Kind, Operation, Port, QueuePair, Received,
        SharedReceiveQueue,
    },
};
use std::{process::ExitCode, time::Instant};

/// One end of the exchange.
struct End {
    port: Port,
    queue_pairs: Vec<QueuePair>,
    shared: Option<SharedReceiveQueue>,
    destination: Option<Destination>,
}

impl End {
    // ANCHOR: create
    async fn create(port: Port, flags: &Flags) -> Result<Self> {
        let kind = match flags.transport {
            Transport::Rc | Transport::Srq => Kind::ReliableConnected,
            Transport::Uc => Kind::UnreliableConnected,
            Transport::Ud => Kind::UnreliableDatagram {
                queue_key: QUEUE_KEY,
            },
        };
        let (mut queue_pairs, mut shared) = (Vec::new(), None);
        if flags.transport == Transport::Srq {
            let shared = shared.insert(port.shared_receive_queue(flags.rx_depth).await?);
            for _ in 0..flags.num_qp {
                queue_pairs.push(shared.queue_pair(kind).await?);
            }
        } else {
            queue_pairs.push(port.queue_pair(kind).await?);
        }
        let end = Self {
            port,
            queue_pairs,
            shared,
            destination: None,
        };
        for _ in 0..flags.rx_depth {
            end.post_receive(end.receive_buffers(flags).await?)?;
        }
        Ok(end)
    }

    /// The payload is the last buffer. A datagram's route header goes to one of its own.
    async fn receive_buffers(&self, flags: &Flags) -> Result<Buffers> {
        let mut buffers = Buffers::new();
        if flags.transport == Transport::Ud {
            buffers.push(self.port.buffer(GRH_LENGTH).await?);
        }
        buffers.push(self.port.buffer(flags.size()).await?);
        Ok(buffers)
    }
    // ANCHOR_END: create

    // ANCHOR: connect
    async fn connect(&mut self, peers: &[Address], flags: &Flags) -> Result<()> {
        for (queue_pair, &peer) in self.queue_pairs.iter().zip(peers) {
            if flags.transport == Transport::Ud {
                self.destination = Some(self.port.destination(peer, QUEUE_KEY).await?);
            } else {
                queue_pair.connect(peer).await?;
            }
        }
        Ok(())
    }
    // ANCHOR_END: connect

    fn post_receive(&self, buffers: Buffers) -> Result<()> {
        match &self.shared {
            Some(shared) => shared.post_receive(buffers)?,
            None => self.queue_pairs[0].post_receive(buffers)?,
        }
        Ok(())
    }

    async fn recv(&self) -> Result<Received> {
        Ok(match &self.shared {
            Some(shared) => shared.recv().await?,
            None => self.queue_pairs[0].recv().await?,
        })
    }

    /// Sends `payload` from the queue pair with this number, and has it back.
    async fn send(&self, number: u32, payload: RegisteredBuf) -> Result<Buffers> {
        let has_number = |one: &&QueuePair| one.address().queue_pair == number;
        let queue_pair = self.queue_pairs.iter().find(has_number);
        let queue_pair = queue_pair.context("a message came to an unknown queue pair")?;
        let operation = match &self.destination {
            Some(destination) => Operation::SendTo {
                destination,
                immediate: None,
            },
            None => Operation::Send { immediate: None },
        };
        Ok(queue_pair.post(operation, payload).await?.await?)
    }

    // ANCHOR: bounce
    /// The client starts a message on each queue pair. Then both ends send back what comes.
    async fn bounce(&self, flags: &Flags) -> Result<()> {
        let (mut spare, mut sent) = (self.receive_buffers(flags).await?, 0);
        if !flags.is_server() {
            for queue_pair in self.queue_pairs.iter().take(flags.iters) {
                let payload = flags.fill(self.port.buffer(flags.size()).await?);
                self.send(queue_pair.address().queue_pair, payload).await?;
                sent += 1;
            }
        }
        for _ in 0..flags.iters {
            let received = self.recv().await?;
            // The answer to what is sent next must find a receive.
            self.post_receive(std::mem::replace(&mut spare, received.buffers))?;
            flags.check(&spare)?;
            if sent < flags.iters {
                let payload = spare.pop().context("a receive came without its buffers")?;
                spare.extend(self.send(received.queue_pair, payload).await?);
                sent += 1;
            }
        }
        Ok(())
    }
    // ANCHOR_END: bounce
}

/// Trades addresses with the peer, bounces, and reports.
async fn measure(mut end: End, mut exchange: Exchange, flags: &Flags) -> Result<()> {
    let own: Vec<_> = end.queue_pairs.iter().map(QueuePair::address).collect();
    print_addresses("local address: ", &own);
    // ANCHOR: exchange
    // The server connects before it answers, so it is ready for the client's first message.
    if !flags.is_server() {
        exchange.write(&own).await?;
    }
    let peers = exchange.read().await?;
    ensure!(peers.len() == own.len(), "give both ends the same --num-qp");
    end.connect(&peers, flags).await?;
    if flags.is_server() {
        exchange.write(&own).await?;
    }
    exchange.finish(flags).await?;
    // ANCHOR_END: exchange
    print_addresses("remote address:", &peers);

    let started = Instant::now();
    end.bounce(flags).await?;
    flags.print_report(started.elapsed());
    Ok(())
}

async fn run(flags: &Flags) -> Result<()> {
    let port = Port::open(&Endpoint::new(flags.config()?)?).await?;
    flags.check_port(&port)?;
    let end = End::create(port, flags).await?;
    if flags.is_server() {
        measure(end, Exchange::accept(flags).await?, flags).await
    } else if let Some(host) = &flags.host {
        let exchange = Exchange::connect(host, flags.port(), flags).await?;
        measure(end, exchange, flags).await
    } else {
        let server = pair::Server::start().await?;
        let exchange = Exchange::connect("127.0.0.1", server.address.port(), flags).await?;
        server.finish(measure(end, exchange, flags).await).await
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let flags = Flags::parse();
    rdma_examples::init();
    rdma_examples::exit_status(run(&flags).await)
}
