//! What on-demand paging and the sanitizer cost those who ask for them.

use vrdma_frontend::abi::NoticeKind;
use vrdma_frontend::{ACCESS_ALL, Layout, Mr};

use crate::Result;
use crate::report::{Case, Report, Target};
use crate::rig::Rig;
use crate::stream::{Operation, Stream};

const BYTES: usize = 64 << 10;
const WINDOW: u32 = 64;

fn gibibytes(stream: &Stream) -> Result<f64> {
    let rate = stream.rate(Operation::Write, WINDOW, 1)?;
    Ok(rate * stream.local.len() as f64 / f64::from(1 << 30))
}

pub fn run(rig: &Rig, report: &mut Report) -> Result<()> {
    let (first, second) = (rig.guest()?, rig.guest()?);
    for (bytes, size) in [(1 << 20, "1 MiB"), (BYTES, "64 KiB")] {
        for (layout, pages) in [
            (Layout::Contiguous, "contiguous"),
            (Layout::Scattered, "scattered"),
        ] {
            let mut stream = Stream::new((&first, 1), (&second, 1), bytes, layout)?;
            let mut others = [
                (&stream.requester, &stream.local),
                (&stream.responder, &stream.remote),
            ]
            .map(|(end, region)| end.pd.register_on_demand(region, ACCESS_ALL))
            .into_iter()
            .collect::<vrdma_frontend::Result<Vec<Mr>>>()?;
            others
                .iter()
                .try_for_each(|it| it.map(0..bytes, true).map(drop))?;
            let name = format!("WRITE {size}, {pages}, paged on demand and resident");
            report.measure(
                Case::new(name, "GiB/s", "pinned", Target::AtLeast(0.9)),
                || {
                    let mut with_others = || {
                        std::mem::swap(&mut stream.local, &mut others[0]);
                        std::mem::swap(&mut stream.remote, &mut others[1]);
                        gibibytes(&stream)
                    };
                    Ok((with_others()?, with_others()?))
                },
            )?;
        }
    }

    let sanitized = Rig::with_option(rig.cores, "--sanitize")?;
    let stream = |rig: &Rig| {
        Stream::new(
            (&rig.guest()?, 1),
            (&rig.guest()?, 1),
            BYTES,
            Layout::Scattered,
        )
    };
    let (mut watched, plain) = (stream(&sanitized)?, stream(rig)?);
    watched.after_post = |end| {
        end.pd.context.notify(NoticeKind::Posted, end.qp.number)?;
        end.pd.context.notify(NoticeKind::Waits, 0)
    };
    let case = Case::new(
        "WRITE 64 KiB, under the sanitizer",
        "GiB/s",
        "without it",
        Target::AtLeast(0.1),
    );
    report.measure(case, || Ok((gibibytes(&watched)?, gibibytes(&plain)?)))
}
