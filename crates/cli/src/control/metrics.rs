//! `vrdma metrics`: the counters in Prometheus' text format. The daemon itself opens no TCP port.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use oxhttp::Server;
use oxhttp::model::header::{CONNECTION, CONTENT_TYPE};
use oxhttp::model::{self as http, Body, HeaderValue, Method, StatusCode};
use prometheus::{IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder};
use vrdma_control::{Client, Request, Status};

use super::{Access, Daemon, Result, print};

/// A scraper that neither sends nor takes anything for this long is dropped.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
/// Each takes a connection to the daemon, which has room for 64.
const MAX_SCRAPERS: usize = 16;
const TEXT_FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(clap::Args)]
pub struct Options {
    /// Serve them over HTTP at /metrics, as in 127.0.0.1:9633
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    daemon: Daemon,
}

pub fn run(options: &Options) -> Result {
    // Found once, so that no scrape gets the counters of a lab that came later.
    let socket = options.daemon.socket(Access::Read)?;
    let text = collect(&socket)?;
    match options.listen {
        Some(address) => serve(address, socket),
        None => print(text),
    }
}

fn serve(address: SocketAddr, socket: PathBuf) -> Result {
    let failed = |error| format!("cannot listen on {address}: {error}; choose another --listen");
    // The server can't tell which port it got for port 0, so that is settled first.
    let address = TcpListener::bind(address).and_then(|listener| listener.local_addr());
    let address = address.map_err(failed)?;
    let server = Server::new(move |request| respond(request, &socket))
        .bind(address)
        .with_global_timeout(IDLE_TIMEOUT)
        .with_max_concurrent_connections(MAX_SCRAPERS)
        .spawn()
        .map_err(failed)?;
    eprintln!("serving http://{address}/metrics");
    Ok(server.join()?)
}

fn respond(request: &http::Request<Body>, socket: &Path) -> http::Response<Body> {
    let (status, text) = match (request.method(), request.uri().path()) {
        (&Method::GET, "/metrics") => match collect(socket) {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")),
        },
        _ => (
            StatusCode::NOT_FOUND,
            "the counters are at /metrics\n".into(),
        ),
    };
    let mut response = http::Response::new(text.into());
    *response.status_mut() = status;
    for (name, value) in [(CONTENT_TYPE, TEXT_FORMAT), (CONNECTION, "close")] {
        (response.headers_mut()).insert(name, HeaderValue::from_static(value));
    }
    response
}

fn collect(socket: &Path) -> Result<String> {
    let status = Client::connect(socket)?.ask(&Request::Status { brief: true })?;
    Ok(TextEncoder::new().encode_to_string(&metrics(&status)?.gather())?)
}

fn metrics(status: &Status) -> Result<Registry> {
    const PORT: &[&str] = &["guest", "port"];
    const RULE: &[&str] = &["id", "rule"];
    let registry = Registry::new_custom(Some("vrdma".into()), None)?;
    let gauge = |name: &str, help: &str, labels| {
        let gauge = IntGaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let counter = |name: &str, help: &str, labels| {
        let counter = IntCounterVec::new(Opts::new(format!("{name}_total"), help), labels)?;
        (registry.register(Box::new(counter.clone()))).map(|()| counter)
    };
    let guests = IntGauge::new("guests", "Guests that are connected.")?;
    guests.set(status.guests.len().try_into()?);
    registry.register(Box::new(guests))?;
    let running = gauge("guest_running", "Whether the device works.", &["guest"][..])?;
    let objects = gauge("guest_objects", "Objects of a kind.", &["guest", "kind"])?;
    let active = gauge("port_active", "Whether link and interface are up.", PORT)?;
    let mut of_ports = HashMap::new();
    for guest in &status.guests {
        let name = guest.name.as_str();
        (running.with_label_values(&[name])).set(guest.is_running().into());
        for (kind, &count) in &guest.objects {
            (objects.with_label_values(&[name, kind])).set(count.try_into()?);
        }
        for port in &guest.ports {
            let labels = [name, &port.port.to_string()];
            active.with_label_values(&labels).set(port.active.into());
            for (key, &value) in &port.counters {
                let family = match of_ports.entry(key) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => {
                        let help = "As `rdma statistic` shows it in the guest.";
                        entry.insert(counter(&format!("port_{key}"), help, PORT)?)
                    }
                };
                family.with_label_values(&labels).inc_by(value);
            }
        }
    }
    let frames = counter(
        "uplink_frames",
        "Frames that crossed.",
        &["uplink", "direction"],
    )?;
    let bytes = counter("uplink_bytes", "Their bytes.", &["uplink", "direction"])?;
    let dropped = counter(
        "uplink_dropped",
        "Frames that were dropped.",
        &["uplink", "cause"],
    )?;
    for uplink in &status.uplinks {
        let name = uplink.name.as_str();
        for (family, values) in [
            (&frames, [uplink.rx_frames, uplink.tx_frames]),
            (&bytes, [uplink.rx_bytes, uplink.tx_bytes]),
        ] {
            for (direction, value) in ["rx", "tx"].into_iter().zip(values) {
                family.with_label_values(&[name, direction]).inc_by(value);
            }
        }
        for (cause, &count) in &uplink.dropped {
            dropped.with_label_values(&[name, cause]).inc_by(count);
        }
    }
    let matched = counter("fault_matched", "What a rule has selected.", RULE)?;
    let fired = counter("fault_fired", "What a rule has acted on.", RULE)?;
    for fault in &status.faults {
        let labels = [&fault.id.to_string(), &fault.rule];
        matched.with_label_values(&labels).inc_by(fault.matched);
        fired.with_label_values(&labels).inc_by(fault.fired);
    }
    Ok(registry)
}
