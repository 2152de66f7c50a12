//! The HTTP endpoints: `/metrics` for Prometheus, and `/health` for a process supervisor.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bpb_net::HEARTBEAT_INTERVAL;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::ServerState;
use crate::Engine;

/// The maximum duration of a connection, which carries one request: its headers and its response.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 8192;
const PLAIN_TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS_TEXT: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Accepts connections from `listener`, and serves one request on each. It never returns.
pub(super) async fn serve_http(listener: TcpListener, state: Arc<ServerState>) {
    let connection_permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = connection_permits.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
            continue;
        };
        let engine = state.get_engine();
        tokio::spawn(async move {
            let service = service_fn(|request| {
                std::future::ready(Ok::<_, Infallible>(handle_request(&request, engine.as_deref())))
            });
            let connection = http1::Builder::new()
                .keep_alive(false)
                .half_close(true)
                .title_case_headers(true)
                .max_buf_size(MAX_REQUEST_BYTES)
                .serve_connection(TokioIo::new(stream), service);
            // A failure or a timeout affects only this client, so it is not logged.
            let _ = tokio::time::timeout(REQUEST_TIMEOUT, connection).await;
            drop(permit);
        });
    }
}

/// Routes `request`. `engine` is `None` while the store is loading.
fn handle_request(request: &Request<Incoming>, engine: Option<&Engine>) -> Response<String> {
    if request.method() != Method::GET {
        return build_response(StatusCode::BAD_REQUEST, PLAIN_TEXT, "send a GET request\n");
    }
    match (request.uri().path(), engine) {
        ("/health" | "/healthz" | "/metrics", None) => {
            build_response(StatusCode::SERVICE_UNAVAILABLE, PLAIN_TEXT, "loading\n")
        }
        ("/health" | "/healthz", Some(_)) => build_response(StatusCode::OK, PLAIN_TEXT, "ok\n"),
        ("/metrics", Some(engine)) => {
            let metrics = engine.metrics().encode_text(engine.memory_pool());
            build_response(StatusCode::OK, OPEN_METRICS_TEXT, metrics)
        }
        _ => build_response(StatusCode::NOT_FOUND, PLAIN_TEXT, "try /metrics or /health\n"),
    }
}

fn build_response(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<String>,
) -> Response<String> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
