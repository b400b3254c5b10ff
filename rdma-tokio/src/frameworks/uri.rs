//! Where a client's URI leads.

use crate::{Error, Result};
use http::Uri;

pub(super) fn host_and_port(uri: &Uri) -> Result<(&str, u16)> {
    let port = uri.port_u16().or(match uri.scheme_str() {
        Some("http") => Some(80),
        Some("https") => Some(443),
        _ => None,
    });
    let host = uri.host().map(|host| host.trim_matches(['[', ']']));
    host.zip(port).ok_or_else(|| {
        Error::invalid(format!(
            "cannot connect to {uri}: a URI needs a host and a port, as in http://192.0.2.1:50051"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uri_gives_its_host_and_its_port_or_the_usual_one() {
        for (uri, expected) in [
            ("http://node7:50051/path", Some(("node7", 50051))),
            ("http://[::1]:7", Some(("::1", 7))),
            ("http://node7", Some(("node7", 80))),
            ("https://node7", Some(("node7", 443))),
            ("node7", None),
            ("/path", None),
        ] {
            assert_eq!(host_and_port(&Uri::from_static(uri)).ok(), expected);
        }
    }
}
