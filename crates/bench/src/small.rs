//! Eight-byte WRITEs: their latency, alone and behind a long message, and their rate.

use std::time::Instant;

use vrdma_frontend::Layout;

use crate::Result;
use crate::baseline::{median_seconds, memcpy_rate, ring_rate, round_trip};
use crate::report::{Case, Report, Target, percentile};
use crate::rig::Rig;
use crate::stream::{Operation, Stream, poll, spin};

/// Posts one WRITE and waits for its completion.
#[inline]
fn write_once(stream: &Stream, request: &vrdma_frontend::SendWr<'_>) -> Result<()> {
    stream.requester.qp.post_send(request)?;
    spin(&stream.requester.send_cq).map(drop)
}

/// The median of the microseconds from a post to its completion.
pub fn latency(stream: &Stream) -> Result<f64> {
    let (request, mut outcome) = (stream.request(Operation::Write), Ok(()));
    let seconds = median_seconds(|| {
        if outcome.is_ok() {
            outcome = write_once(stream, &request);
        }
    });
    outcome.map(|()| seconds * 1e6)
}

pub fn run(rig: &Rig, report: &mut Report) -> Result<()> {
    let (first, second) = (rig.guest()?, rig.guest()?);
    let small = Stream::small(&first, &second)?;
    let request = small.request(Operation::Write);

    let name = "8-byte WRITE, post to completion, median";
    let case = Case::new(name, "us", "a cache line's round trip", Target::AtMost(4.0));
    report.measure(case, || {
        Ok((latency(&small)?, round_trip(rig.cores)? * 1e6))
    })?;

    let case = Case::new(
        "8-byte WRITEs, pipelined",
        "M/s",
        "a bare ring",
        Target::AtLeast(0.5),
    );
    report.measure(case, || {
        Ok((small.message_rate()?, ring_rate(rig.cores)? / 1e6))
    })?;

    let long = Stream::new((&first, 1), (&second, 1), 1 << 30, Layout::Contiguous)?;
    let (from, to) = (long.local.part(0..1 << 20), long.remote.part(0..1 << 20));
    let name = "8-byte WRITE beside 1 GiB ones, 99th percentile";
    let case = Case::new(name, "us", "copying 1 MiB", Target::AtMost(1.0));
    report.measure(case, || {
        let mut times = Vec::with_capacity(1 << 16);
        long.requester
            .qp
            .post_send(&long.request(Operation::Write))?;
        while poll(&long.requester.send_cq)?.is_none() {
            let start = Instant::now();
            write_once(&small, &request)?;
            times.push(start.elapsed().as_secs_f64() * 1e6);
        }
        Ok((
            percentile(&mut times, 99),
            1e6 / memcpy_rate(rig.cores, &from, &to)?,
        ))
    })
}
