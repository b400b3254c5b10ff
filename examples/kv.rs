//! A key-value service. Requests and small values are messages; clients READ the large values.
//!
//! ```text
//! cargo run --release --example kv -- --pair     both ends, on any machine
//! kv -d mlx5_0                                   a server, until Ctrl-C
//! kv -d mlx5_0 HOST                              its clients
//! ```

use anyhow::{Context, Result, ensure};
use clap::Parser;
use parking_lot::RwLock;
use prost::Message;
use rdma_examples::{
    number, pair, positive,
    service::{Placement, stop_signal},
};
use rdma_tokio::{Bytes, Connection, Grant, Rights, Token};
use std::{collections::HashMap, pin::pin, process::ExitCode, sync::Arc, time::Duration};
use tokio::{task::JoinSet, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// A value of this length or more is fetched by READ.
const LARGE: usize = 16 << 10;
/// How long a server that is stopping waits for its clients.
const GRACE: Duration = Duration::from_secs(5);

/// Serves a key-value store over RDMA, or checks one with many clients at once.
#[derive(Parser)]
#[command(name = "kv")]
struct Flags {
    #[command(flatten)]
    placement: Placement,
    /// The clients, each with a connection of its own
    #[arg(short, long, default_value = "16", value_parser = positive::<usize>)]
    clients: usize,
    /// The values that each client stores and fetches
    #[arg(short = 'n', long, default_value = "100", value_parser = positive::<usize>)]
    iters: usize,
    /// The bytes in every fourth value; the others are small
    #[arg(short, long, default_value = "128k", value_parser = number::<usize>)]
    size: usize,
}

// ANCHOR: messages
/// Stores `value` if there is one, and otherwise asks for the key's.
#[derive(Message)]
struct Request {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(bytes = "bytes", optional, tag = "2")]
    value: Option<Bytes>,
}

/// The value, or where to READ its `length` bytes until the next request, or neither.
#[derive(Message)]
struct Reply {
    #[prost(bytes = "bytes", optional, tag = "1")]
    value: Option<Bytes>,
    #[prost(bytes = "vec", optional, tag = "2")]
    token: Option<Vec<u8>>,
    #[prost(uint64, tag = "3")]
    length: u64,
}
// ANCHOR_END: messages

type Store = Arc<RwLock<HashMap<String, Bytes>>>;

/// The server's end of one client.
struct Session {
    connection: Connection,
    store: Store,
    /// Memory that this client may READ. Registering is slow, so it serves many requests.
    window: Option<Grant>,
}

impl Session {
    // ANCHOR: session
    async fn run(mut self, stopping: CancellationToken) -> Result<()> {
        // `recv` is cancel-safe, and a request that has been received is always answered.
        while let Some(received) = stopping.run_until_cancelled(self.connection.recv()).await
            && let Some(message) = received?
        {
            let reply = self.answer(Request::decode(message)?).await?;
            self.connection.send(reply.encode_to_vec()).await?;
        }
        self.connection.close().await?;
        // The client may be in the middle of a READ, so the window stays until it has closed too.
        while self.connection.recv().await?.is_some() {}
        Ok(())
    }

    async fn answer(&mut self, Request { key, value }: Request) -> Result<Reply> {
        let mut reply = Reply::default();
        if let Some(value) = value {
            // The copy lets the receive buffer return to the pool.
            self.store.write().insert(key, value.to_vec().into());
            return Ok(reply);
        }
        reply.value = self.store.read().get(&key).cloned();
        if let Some(value) = reply.value.take_if(|value| value.len() >= LARGE) {
            reply.token = Some(self.expose(&value).await?.to_bytes().into());
            reply.length = value.len() as u64;
        }
        Ok(reply)
    }
    // ANCHOR_END: session

    // ANCHOR: expose
    async fn expose(&mut self, value: &[u8]) -> Result<Token> {
        let fits = |window: &Grant| window.token().size() >= value.len() as u64;
        let window = match self.window.take().filter(fits) {
            Some(window) => window,
            None => {
                self.connection
                    .grant(vec![0; value.len()], Rights::READ)
                    .await?
            }
        };
        window.copy_in(0, value)?;
        Ok(self.window.insert(window).token())
    }
    // ANCHOR_END: expose
}

// ANCHOR: serve
async fn serve(placement: &Placement) -> Result<()> {
    let mut stop = pin!(stop_signal()?);
    let listener = placement
        .endpoint()?
        .listen(("::", placement.port()))
        .await?;
    pair::announce(listener.local_addr());
    let (store, sessions, stopping) = (
        Store::default(),
        TaskTracker::new(),
        CancellationToken::new(),
    );
    loop {
        let connection = tokio::select! {
            () = &mut stop => break,
            accepted = listener.accept() => accepted?,
        };
        let (peer, store) = (connection.peer_addr(), store.clone());
        let session = Session {
            connection,
            store,
            window: None,
        }
        .run(stopping.clone());
        sessions.spawn(async move {
            if let Err(error) = session.await {
                eprintln!("lost the client {peer}: {error:#}");
            }
        });
    }
    drop(listener);
    stopping.cancel();
    sessions.close();
    if timeout(GRACE, sessions.wait()).await.is_err() {
        eprintln!("clients that did not close in time: {}", sessions.len());
    }
    println!("stopped with {} keys", store.read().len());
    Ok(())
}
// ANCHOR_END: serve

// ANCHOR: client
async fn ask(connection: &Connection, key: &str, value: Option<Bytes>) -> Result<Reply> {
    let key = key.to_owned();
    connection
        .send(Request { key, value }.encode_to_vec())
        .await?;
    let reply = connection.recv().await?.context("the server is stopping")?;
    Ok(Reply::decode(reply)?)
}

async fn get(connection: &Connection, key: &str, reads: &mut usize) -> Result<Option<Bytes>> {
    let reply = ask(connection, key, None).await?;
    let Some(token) = reply.token else {
        return Ok(reply.value);
    };
    *reads += 1;
    let (token, length) = (Token::from_bytes(&token)?, reply.length.try_into()?);
    Ok(Some(connection.read(&token, 0, length).await?))
}
// ANCHOR_END: client

/// Stores values and compares what comes back. Gives the number that it fetched by READ.
async fn check(connection: &Connection, iters: usize, size: usize) -> Result<usize> {
    let (key, mut reads) = (connection.local_addr().to_string(), 0);
    let missing = get(connection, "never stored", &mut reads).await?;
    ensure!(missing.is_none(), "a key that was never stored has a value");
    for (round, length) in (0..iters).zip([size, 0, 100, 4000].into_iter().cycle()) {
        let phrase = format!("value {round} of {key};");
        let value = Bytes::from(phrase.repeat(length / phrase.len() + 1)).slice(..length);
        ask(connection, &key, Some(value.clone())).await?;
        let fetched = get(connection, &key, &mut reads).await?;
        ensure!(
            fetched == Some(value),
            "value {round} of {key} came back changed"
        );
    }
    Ok(reads)
}

async fn run_clients(flags: &Flags, server: &str) -> Result<()> {
    let (endpoint, mut connections) = (flags.placement.endpoint()?, Vec::new());
    while connections.len() < flags.clients {
        connections.push(endpoint.connect(server).await?);
    }
    let device = connections[0].params().device();
    println!("{} clients connected on {device}", flags.clients);
    let Flags { iters, size, .. } = *flags;
    let start = |connection: Connection| async move {
        let checked = check(&connection, iters, size).await;
        let closed = connection.close().await;
        checked.and_then(|reads| Ok(closed.map(|()| reads)?))
    };
    let (clients, mut reads) = (JoinSet::from_iter(connections.into_iter().map(start)), 0);
    for outcome in clients.join_all().await {
        reads += outcome?;
    }
    let values = flags.clients * iters;
    println!("{values} values stored and checked, {reads} of them fetched by READ");
    Ok(())
}

#[tokio::main]
async fn main() -> ExitCode {
    let flags = Flags::parse();
    rdma_examples::init();
    let clients = async |server: &str| run_clients(&flags, server).await;
    rdma_examples::exit_status(match flags.placement.is_server() {
        true => serve(&flags.placement).await,
        false => flags.placement.run_client(clients).await,
    })
}
