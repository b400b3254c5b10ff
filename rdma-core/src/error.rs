use std::{fmt, io, sync::Arc};

/// The result of a verb.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed verb: what was attempted, on which device, and why it failed.
#[derive(Clone, Debug)]
pub struct Error(Arc<Details>);

#[derive(Debug)]
struct Details {
    attempt: String,
    cause: io::Error,
}

impl Error {
    /// `attempt` completes the sentence "cannot ...".
    pub(crate) fn new(attempt: impl fmt::Display, cause: io::Error) -> Self {
        let (attempt, cause) = (
            attempt.to_string(),
            crate::limits::explain_descriptors(cause),
        );
        Self(Arc::new(Details { attempt, cause }))
    }

    /// The kind of the cause. What a device lacks is [`io::ErrorKind::Unsupported`].
    pub fn kind(&self) -> io::ErrorKind {
        self.0.cause.kind()
    }

    /// The `errno` value, if the cause has one.
    pub fn raw_os_error(&self) -> Option<i32> {
        os_code(&self.0.cause)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot {}: {}", self.0.attempt, self.0.cause)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.0.cause)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error)
    }
}

pub(crate) fn invalid(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, reason.into())
}

/// Adds what is known about `cause`, which stays the source and keeps its `errno`.
pub(crate) fn advised(
    kind: io::ErrorKind,
    cause: io::Error,
    advice: impl Into<String>,
) -> io::Error {
    let advice = advice.into();
    io::Error::new(kind, Advised { cause, advice })
}

fn os_code(error: &io::Error) -> Option<i32> {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Advised { cause, .. }) => os_code(cause),
        None => error.raw_os_error(),
    }
}

#[derive(Debug)]
struct Advised {
    cause: io::Error,
    advice: String,
}

impl fmt::Display for Advised {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.advice)
    }
}

impl std::error::Error for Advised {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.cause)
    }
}
