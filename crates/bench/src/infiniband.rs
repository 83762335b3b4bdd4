//! InfiniBand ports against Ethernet ones, and the time that a full switch takes to come up.

use vrdma_frontend::Layout;
use vrdma_frontend::abi::PORT_STATE_ACTIVE;

use crate::report::{Case, Report, Target};
use crate::rig::{Cores, Rig};
use crate::small::latency;
use crate::stream::{Operation, Stream};
use crate::{Error, Result};

const SWITCH_PORTS: usize = 64;

type Measure = fn(&Stream) -> Result<f64>;

pub fn run(cores: Cores, report: &mut Report) -> Result<()> {
    let rig = Rig::with_option(cores, "--link-layer=infiniband,ethernet")?;
    let (at_least, at_most) = (Target::AtLeast(0.95), Target::AtMost(1.05));
    let cases: [(_, _, _, usize, Measure); 3] = [
        ("64 KiB WRITEs", "GiB/s", at_least, 64 << 10, |stream| {
            Ok(stream.rate(Operation::Write, 16, 4)? / f64::from(1 << 14))
        }),
        (
            "8-byte WRITEs, pipelined",
            "M/s",
            at_least,
            8,
            Stream::message_rate,
        ),
        ("8-byte WRITE, median", "us", at_most, 8, latency),
    ];
    for (name, unit, target, bytes, measure) in cases {
        let case = Case::new(format!("InfiniBand, {name}"), unit, "Ethernet", target);
        report.measure(case, || {
            // Where a stream's memory lies matters too, so each sample has new streams.
            let (first, second) = (rig.guest()?, rig.guest()?);
            let on = |port| {
                measure(&Stream::new(
                    (&first, port),
                    (&second, port),
                    bytes,
                    Layout::Contiguous,
                )?)
            };
            Ok((on(1)?, on(2)?))
        })?;
    }

    let name = format!("{SWITCH_PORTS} InfiniBand ports become active, the daemon's time");
    let case = Case::new(name, "s", "a second", Target::AtMost(1.0));
    report.measure(case, || {
        let rig = Rig::with_option(cores, "--link-layer=infiniband")?;
        let before = rig.cpu_time()?;
        let guests = (0..SWITCH_PORTS / 2).map(|_| rig.guest());
        for guest in &guests.collect::<Result<Vec<_>>>()? {
            for port in 1..=2 {
                if guest.port(port)?.infiniband()?.state != PORT_STATE_ACTIVE {
                    return Err(Error::Wrong("subnet"));
                }
            }
        }
        Ok((rig.cpu_time()? - before, 1.0))
    })
}
