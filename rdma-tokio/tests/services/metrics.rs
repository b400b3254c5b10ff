//! The `metrics` crate, through its Prometheus exporter.

use crate::common::{bounded, config, connect, device, endpoint};
use metrics_exporter_prometheus::PrometheusBuilder;

#[tokio::test]
async fn prometheus_gets_each_figure_with_its_kind_help_and_labels() {
    let (endpoint, recorder) = (
        endpoint(config()),
        PrometheusBuilder::new().build_recorder(),
    );
    let expect = |lines: &[String]| {
        metrics::with_local_recorder(&recorder, || endpoint.publish_metrics("store"));
        let page = recorder.handle().render();
        for expected in lines {
            assert!(
                page.lines().any(|line| line == expected),
                "no {expected} in {page}"
            );
        }
        assert_eq!(
            page.matches("# HELP").count(),
            endpoint.stats().iter().count()
        );
    };
    let series = |name, device: &str, value| {
        format!("rdma_tokio_{name}{{endpoint=\"store\",device=\"{device}\"}} {value}")
    };
    let (client, _server) = connect(&endpoint, &endpoint).await;
    bounded(client.send("abc")).await.unwrap();
    expect(&[
        "# TYPE rdma_tokio_connections gauge".into(),
        "# TYPE rdma_tokio_bytes_sent_total counter".into(),
        "# HELP rdma_tokio_messages_sent_total Messages admitted for sending.".into(),
        series("connections", &device(), 2),
        series("bytes_sent_total", &device(), 3),
        series("connect_failures_total", "", 0),
    ]);
    bounded(endpoint.shutdown()).await;
    endpoint.connect(client.peer_addr()).await.unwrap_err();
    expect(&[
        series("connections", &device(), 0),
        series("bytes_sent_total", &device(), 3),
        series("connect_failures_total", "", 1),
    ]);
}
