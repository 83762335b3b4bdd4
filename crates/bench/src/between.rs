//! Large WRITEs between the guests of two daemons that are running already, and that an uplink joins.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use vrdma_frontend::{Guest, Layout, PATIENCE};

use crate::stream::{Operation, Stream, poll};
use crate::{Error, Result};

const MESSAGE_BYTES: usize = 1 << 20;
const OUTSTANDING: u32 = 16;
const DURATION: Duration = Duration::from_secs(2);
/// The guest sleeps between its looks, since the two daemons need a core each.
const NAP: Duration = Duration::from_millis(1);

/// In MiB/s. The target is checked afterwards.
pub fn rate(from: &Path, to: &Path) -> Result<f64> {
    let (from, to) = (Guest::connect(from)?, Guest::connect(to)?);
    let stream = Stream::new((&from, 1), (&to, 1), MESSAGE_BYTES, Layout::Contiguous)?;
    let (request, endpoint) = (stream.request(Operation::Write), &stream.requester);
    let (start, mut posted, mut completed) = (Instant::now(), 0, 0);
    while start.elapsed() < DURATION || completed < posted {
        while start.elapsed() < DURATION && posted - completed < OUTSTANDING {
            endpoint.qp.post_send(&request)?;
            posted += 1;
        }
        thread::sleep(NAP);
        while poll(&endpoint.send_cq)?.is_some() {
            completed += 1;
        }
        if start.elapsed() > DURATION + PATIENCE {
            return Err(vrdma_frontend::Error::Missing("completion").into());
        }
    }
    let rate = f64::from(completed) / start.elapsed().as_secs_f64();
    let arrived = stream.local.to_vec() == stream.remote.to_vec();
    arrived.then_some(rate).ok_or(Error::Wrong("data"))
}
