//! How long an adapter would go on retrying. `None` is for ever.

use crate::LinkSettings;
use std::time::Duration;

const UNLIMITED: u8 = 7;

/// For a peer that does not answer.
pub(super) fn retry_limit(settings: &LinkSettings) -> Option<Duration> {
    let limited = settings.ack_timeout != 0 && settings.retry_count != UNLIMITED;
    let tries = u32::from(settings.retry_count) + 1;
    limited.then(|| Duration::from_nanos(4096 << settings.ack_timeout) * tries)
}

/// For a peer that has no receive, and asks for pauses with the code `timer`.
pub(super) fn rnr_limit(retries: u8, timer: u8) -> Option<Duration> {
    // The pause doubles with every second code, and 0 stands for 32.
    let micros = match timer % 32 {
        0 => 10 << 16,
        1 => 10,
        code if code % 2 == 0 => 10 << (code / 2),
        code => 15 << (code / 2),
    };
    (retries != UNLIMITED).then(|| Duration::from_micros(micros) * retries.into())
}
