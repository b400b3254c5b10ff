//! Adapters for the server frameworks, each behind the feature of its name.

#[cfg(feature = "axum")]
mod axum;
#[cfg(feature = "tonic")]
mod tonic;
