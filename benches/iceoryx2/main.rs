//! `pingpong --pair --poll -s 64` over iceoryx2's publish-subscribe, as a peer to compare with.

use anyhow::{Result, bail, ensure};
use clap::Parser;
use iceoryx2::prelude::*;
use std::{
    process::{self, Command},
    time::{Duration, Instant},
};

type Message = [u8; 64];

const WARM_UP: u32 = 1000;
/// Neither end spins for ever once the other has gone.
const PATIENCE: Duration = Duration::from_secs(10);
const POLLS_PER_CLOCK_READ: u32 = 1 << 16;

/// Starts a server, and times round trips of 64 bytes. Both ends poll.
#[derive(Parser)]
struct Flags {
    /// The round trips
    #[arg(short = 'n', long, default_value = "1000")]
    iters: u32,
    /// Serve the client with this process id
    #[arg(long, hide = true)]
    serve: Option<u32>,
}

fn spin<T>(mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let mut since = None;
    loop {
        for _ in 0..POLLS_PER_CLOCK_READ {
            if let Some(value) = poll()? {
                return Ok(value);
            }
        }
        if since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            bail!("the peer does not answer");
        }
    }
}

fn main() -> Result<()> {
    let flags = Flags::parse();
    set_log_level(LogLevel::Error);
    let node = NodeBuilder::new().create::<ipc::Service>()?;
    let client = flags.serve.unwrap_or_else(process::id);
    // With no more ports and no more queueing than a dialogue needs, which is its fastest setting.
    let open = |direction| {
        let name = ServiceName::new(&format!("pingpong/{client}/{direction}"))?;
        let service = node.service_builder(&name).publish_subscribe::<Message>();
        let service = service.max_publishers(1).max_subscribers(1);
        let service = service.history_size(0).subscriber_max_buffer_size(1);
        anyhow::Ok(service.open_or_create()?)
    };
    let (ping, pong) = (open("ping")?, open("pong")?);
    let (outgoing, incoming) = match flags.serve {
        Some(_) => (pong, ping),
        None => (ping, pong),
    };
    let subscriber = incoming.subscriber_builder().create()?;
    let publisher = outgoing.publisher_builder().create()?;
    let receive = || spin(|| Ok(subscriber.receive()?.map(|sample| *sample)));

    if flags.serve.is_some() {
        // This says that the server is ready.
        publisher.send_copy([0; _])?;
        for _ in 0..u64::from(WARM_UP) + u64::from(flags.iters) {
            publisher.send_copy(receive()?)?;
        }
        // What a publisher has sent goes with it, so it stays until the client has that.
        return receive().map(drop);
    }
    let mut server = Command::new(std::env::current_exe()?)
        .args([format!("-n{}", flags.iters), format!("--serve={client}")])
        .spawn()?;
    let repeat = |times| {
        for iteration in 0..times {
            let message = [iteration as u8; _];
            publisher.send_copy(message)?;
            ensure!(receive()? == message, "message {iteration} is wrong");
        }
        Ok(())
    };
    receive()?;
    repeat(WARM_UP)?;
    let started = Instant::now();
    repeat(flags.iters)?;
    let (iters, seconds) = (flags.iters, started.elapsed().as_secs_f64());
    publisher.send_copy([0; _])?;
    ensure!(server.wait()?.success(), "the server failed");
    let micros = seconds * 1e6 / f64::from(iters);
    println!("{iters} iters in {seconds:.2} seconds = {micros:.3} usec/iter");
    Ok(())
}
