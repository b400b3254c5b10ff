//! libibverbs and librdmacm, loaded at run time.

use super::ProviderOps;
use std::{io, sync::Arc};

pub(super) fn provider() -> io::Result<Arc<dyn ProviderOps>> {
    Err(io::ErrorKind::Unsupported.into())
}
