//! The endpoint that `--prometheus` opens.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use crossbeam_channel::bounded;
use tiny_http::{Header, Response, Server};

use super::link::{Inbound, SupervisorLink};
use crate::error::Failure;
use crate::export::prometheus;

const ANSWER_WAIT: Duration = Duration::from_secs(10);

/// Serves on a thread, and returns the address, whose port is chosen here if it was 0.
pub fn serve(address: SocketAddr, link: SupervisorLink) -> Result<SocketAddr, Failure> {
    let server = Server::http(address).map_err(|error| {
        Failure::usage(format!("--prometheus cannot listen on {address}: {error}; choose another"))
    })?;
    let address = server.server_addr().to_ip().unwrap_or(address);
    thread::spawn(move || {
        for request in server.incoming_requests() {
            let (reply, snapshot) = bounded(1);
            let is_known = request.url().split('?').next() == Some("/metrics");
            let (status, text) = match is_known && link.send(Inbound::Snapshot(reply)) {
                false => (404, "the metrics are at /metrics\n".into()),
                true => match snapshot.recv_timeout(ANSWER_WAIT) {
                    Ok(snapshot) => (200, prometheus::text(&snapshot)),
                    Err(_) => (503, "the run does not answer\n".into()),
                },
            };
            let kind =
                Header::from_bytes("Content-Type", ::prometheus::TEXT_FORMAT).expect("it is ASCII");
            let _ = request
                .respond(Response::from_data(text).with_status_code(status).with_header(kind));
        }
    });
    Ok(address)
}
