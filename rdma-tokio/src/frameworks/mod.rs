//! Adapters for other libraries, each behind the feature of its name.

#[cfg(feature = "axum")]
mod axum;
#[cfg(feature = "hyper")]
mod hyper;
#[cfg(feature = "metrics")]
mod metrics;
#[cfg(feature = "tonic")]
mod tonic;
#[cfg(any(feature = "hyper", feature = "tonic"))]
mod uri;

#[cfg(feature = "hyper")]
pub use hyper::HyperConnector;
