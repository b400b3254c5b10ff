//! Unmodified libraries from tokio's ecosystem, running over connections.

#[path = "../common/mod.rs"]
mod common;

mod byte_stream;
mod crash;
mod grpc;
mod http;
mod metrics;
mod split;
mod tls;
