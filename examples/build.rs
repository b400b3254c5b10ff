//! Generates the client and the server of the `grpc` example. Describing the service here, and not
//! in a `.proto` file, spares the build a `protoc`.

use tonic_build::manual::{Builder, Method, MethodBuilder, Service};

// ANCHOR: service
fn method(name: &str, route: &str) -> MethodBuilder {
    Method::builder()
        .name(name)
        .route_name(route)
        .input_type("crate::Number")
        .output_type("crate::Number")
        .codec_path("tonic_prost::ProstCodec")
}

fn main() {
    let calculator = Service::builder()
        .package("example")
        .name("Calculator")
        .method(method("double", "Double").build())
        .method(method("count", "Count").server_streaming().build())
        .method(method("sum", "Sum").client_streaming().build());
    Builder::new().compile(&[calculator.build()]);
    println!("cargo::rerun-if-changed=build.rs");
}
// ANCHOR_END: service
