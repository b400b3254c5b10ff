//! tokio-rustls over the byte stream.

use crate::{
    byte_stream::{check_echo, echo, streams},
    common::bounded,
};
use std::sync::Arc;
use tokio_rustls::{
    TlsAcceptor, TlsConnector,
    rustls::{ClientConfig, RootCertStore, ServerConfig, crypto::ring, pki_types::PrivateKeyDer},
};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn tls_shakes_hands_carries_data_and_closes() {
    let identity = rcgen::generate_simple_self_signed(["service".into()]).unwrap();
    let certificate = identity.cert.der().clone();
    let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone()).unwrap();
    #[allow(deprecated, reason = "ring builds far faster than aws-lc")]
    let provider = Arc::new(ring::default_provider());
    let client = ClientConfig::builder_with_provider(provider.clone());
    let client = client.with_safe_default_protocol_versions().unwrap();
    let client = client.with_root_certificates(roots);
    let connector = TlsConnector::from(Arc::new(client.with_no_client_auth()));
    let server = ServerConfig::builder_with_provider(provider);
    let server = server.with_safe_default_protocol_versions().unwrap();
    let server = server.with_no_client_auth();
    let server = server.with_single_cert(vec![certificate], key).unwrap();
    let acceptor = TlsAcceptor::from(Arc::new(server));

    let (near, far) = streams().await;
    let server = tokio::spawn(async move { echo(acceptor.accept(far).await.unwrap()).await });
    let secured = connector.connect("service".try_into().unwrap(), near);
    check_echo(bounded(secured).await.unwrap(), 500_000).await;
    bounded(server).await.unwrap();
}
