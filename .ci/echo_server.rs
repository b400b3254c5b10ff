//! An echo server that `released` builds on the released crates, as a peer for tests and benchmarks.

use rdma_tokio::{Config, Endpoint, Result};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let device = std::env::args().skip_while(|flag| flag != "-d").nth(1);
    let config = Config::from_env()?.device(device.expect("-d names the device"));
    let listener = Endpoint::new(config)?.listen("0.0.0.0:0").await?;
    rdma_examples::pair::announce(listener.local_addr());
    loop {
        let connection = listener.accept().await?;
        tokio::spawn(async move {
            while let Some(message) = connection.recv().await? {
                connection.feed(message).await?;
            }
            connection.close().await
        });
    }
}
