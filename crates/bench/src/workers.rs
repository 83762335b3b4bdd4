//! Sixteen guests in pairs, with one worker and with two.

use std::thread;
use std::time::{Duration, Instant};

use vrdma_frontend::{Layout, PATIENCE};

use crate::Result;
use crate::report::{Case, Report, Target};
use crate::rig::Rig;
use crate::stream::{Operation, SAMPLE, Stream, poll};

const PAIRS: usize = 8;
const BYTES: u32 = 64 << 10;
const LIST: u32 = 256;
/// Each pair's outstanding lists, which last much longer than a pause.
const WINDOW: u32 = 4;
/// The guests' thread sleeps between its rounds, and so leaves its core to the second worker.
const PAUSE: Duration = Duration::from_micros(300);

fn pairs(rig: &Rig) -> Result<Vec<Stream>> {
    let pair = |_| {
        let (first, second) = (rig.guest()?, rig.guest()?);
        Stream::new(
            (&first, 1),
            (&second, 1),
            BYTES as usize,
            Layout::Contiguous,
        )
    };
    (0..PAIRS).map(pair).collect()
}

pub fn run(rig: &Rig, report: &mut Report) -> Result<()> {
    let larger = Rig::with_workers(rig.cores, 2)?;
    let (with_one, with_two) = (pairs(rig)?, pairs(&larger)?);
    let case = |workers, against| {
        let name = format!("16 guests in pairs, 64 KiB WRITEs, {workers}");
        Case::new(name, "GiB/s", against, Target::None)
    };
    report.measure(case("one worker", "one pair"), || {
        Ok((rate(&with_one)?, rate(&with_one[..1])?))
    })?;
    report.measure(case("two workers", "one worker"), || {
        Ok((rate(&with_two)?, rate(&with_one)?))
    })
}

/// The GiB/s of all the streams together.
fn rate(streams: &[Stream]) -> Result<f64> {
    let post = |stream: &Stream| -> Result<()> {
        let unsignaled = stream.request(Operation::Write).unsignaled();
        (1..LIST).try_for_each(|_| stream.requester.qp.push_send(&unsignaled))?;
        Ok((stream.requester.qp).post_send(&stream.request(Operation::Write))?)
    };
    let (start, mut posted, mut completed) = (Instant::now(), 0, 0);
    for stream in streams {
        (0..WINDOW).try_for_each(|_| post(stream))?;
        posted += WINDOW;
    }
    while completed < posted {
        thread::sleep(PAUSE);
        if start.elapsed() > PATIENCE {
            return Err(vrdma_frontend::Error::Missing("completion").into());
        }
        for stream in streams {
            while poll(&stream.requester.send_cq)?.is_some() {
                completed += 1;
                if start.elapsed() < 4 * SAMPLE {
                    post(stream)?;
                    posted += 1;
                }
            }
        }
    }
    let gibibytes = f64::from(completed * LIST) * f64::from(BYTES) / f64::from(1 << 30);
    Ok(gibibytes / start.elapsed().as_secs_f64())
}
