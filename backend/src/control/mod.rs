//! Serves the control socket. Each client has a thread, so none can hold up another or the fabric.

mod capture;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use log::{info, warn};
use parking_lot::RwLock;
use serde::Serialize;
use serde_json::{Value, json};
use vrdma_control::{Guests, Reply, Request, Rule, Selector};

use crate::engine::{Engine, Tap};
use capture::Stream;

const MAX_CLIENTS: usize = 64;
const MAX_REQUEST_BYTES: u64 = 64 << 10;
/// How long a daemon that stops waits for clients to take the rest of their captures.
const LAST_PACKETS: Duration = Duration::from_secs(5);
/// How long to wait before accepting again, after descriptors ran out.
const BACK_OFF: Duration = Duration::from_millis(100);

type Refusal = Box<dyn std::error::Error>;

/// What the control socket acts on.
pub struct Control {
    engine: Engine,
    guests: Guests,
    stopping: AtomicBool,
    /// Each capture holds it for reading until all is sent.
    capturing: RwLock<()>,
}

impl Control {
    /// Rules and filters are checked against `guests`.
    pub fn new(engine: &Engine, guests: Guests) -> Arc<Self> {
        Arc::new(Self {
            engine: engine.clone(),
            guests,
            stopping: AtomicBool::new(false),
            capturing: RwLock::new(()),
        })
    }

    /// Completes the captures that are running, before the process ends.
    pub fn finish(&self) {
        self.stopping.store(true, Relaxed);
        if self.capturing.try_write_for(LAST_PACKETS).is_none() {
            warn!("a capture's client is not reading, and misses the last packets");
        }
    }

    /// Serves clients in the background, for as long as the process runs.
    pub fn serve(self: &Arc<Self>, listener: UnixListener) -> io::Result<()> {
        let control = Arc::clone(self);
        let accept = move || {
            for client in listener.incoming() {
                if let Err(error) = client.and_then(|client| control.admit(client)) {
                    warn!("cannot accept a control client: {error}; raise `ulimit -n` or `-u`");
                    thread::sleep(BACK_OFF);
                }
            }
        };
        spawn(accept)
    }

    fn admit(self: &Arc<Self>, client: UnixStream) -> io::Result<()> {
        // The owner and the accepting thread have a reference too.
        if Arc::strong_count(self) - 2 >= MAX_CLIENTS {
            let reason =
                format!("the daemon has {MAX_CLIENTS} control clients already; close some");
            // Whether it hears that is its own affair.
            let _ = reply(&client, Err::<(), _>(reason.into()));
            return Ok(());
        }
        let control = Arc::clone(self);
        // An error means that the client has left.
        spawn(move || drop(control.converse(&client)))
    }

    fn converse(&self, client: &UnixStream) -> io::Result<()> {
        let (mut input, mut line) = (BufReader::new(client), Vec::new());
        loop {
            line.clear();
            let mut limited = input.by_ref().take(MAX_REQUEST_BYTES);
            if limited.read_until(b'\n', &mut line)? == 0 {
                return Ok(());
            }
            if limited.limit() == 0 && !line.ends_with(b"\n") {
                let reason = format!("a request has at most {MAX_REQUEST_BYTES} bytes");
                return reply(client, Err::<(), _>(reason.into()));
            }
            let request = Request::decode(&line).map_err(Refusal::from);
            match request.and_then(|request| self.run(request)) {
                Ok(Done::Value(value)) => reply(client, Ok(value))?,
                Ok(Done::Capturing(tap)) => {
                    let stream = Stream::new(&self.engine, tap);
                    let _capturing = self.capturing.read();
                    reply(client, Ok(()))?;
                    return stream.send_to(client, &self.stopping);
                }
                Err(refusal) => reply(client, Err::<(), _>(refusal))?,
            }
        }
    }

    fn run(&self, request: Request) -> Result<Done, Refusal> {
        let engine = &self.engine;
        Ok(Done::Value(match request {
            Request::Status { brief } => json!(engine.status(brief)),
            Request::Why { clear } => json!(engine.why(clear)),
            Request::TakeMisuses {} => json!(engine.take_misuses()),
            Request::Link { guest, port, up } => json!(engine.set_link(&guest, port, up)?),
            Request::FaultAdd { rule } => {
                let rule: Rule = rule.parse()?;
                self.guests.check_rule(&rule)?;
                let fault = engine.add_fault(rule)?;
                info!("fault rule {} is {}", fault.id, fault.rule);
                json!(fault)
            }
            Request::FaultList {} => json!(engine.faults()),
            Request::FaultClear { id } => json!(engine.clear_faults(id)?),
            Request::Chaos { seed } => json!(engine.set_chaos(seed)),
            Request::Reset {} => json!(engine.reset()),
            Request::MarkStart {} => json!(engine.mark_start()),
            Request::Capture {
                filters,
                snap_length,
                lossless,
            } => {
                let filters = filters.iter().map(|text| {
                    let filter: Selector = text.parse()?;
                    self.guests.check_filter(&filter).map(|()| filter)
                });
                let filters = filters.collect::<Result<_, _>>()?;
                let tap = engine.start_capture(filters, snap_length, lossless);
                return Ok(Done::Capturing(tap));
            }
        }))
    }
}

enum Done {
    Value(Value),
    Capturing(Arc<Tap>),
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name("control".into()).spawn(work)?;
    Ok(())
}

fn reply(mut client: &UnixStream, result: Result<impl Serialize, Refusal>) -> io::Result<()> {
    let reply = result.map_or_else(|refusal| Reply::Error(refusal.to_string()), Reply::Ok);
    client.write_all((serde_json::to_string(&reply)? + "\n").as_bytes())
}
