//! The embedded device: verbs between processes of one host, over shared memory.

use super::ProviderOps;
use std::sync::Arc;

pub(super) fn provider() -> Arc<dyn ProviderOps> {
    unimplemented!()
}

#[cfg(feature = "__testing")]
#[allow(missing_docs)]
pub mod testing {
    pub(crate) fn provider_of(_: &str) -> Option<std::sync::Arc<dyn super::ProviderOps>> {
        None
    }
}
