//! One busy QP among idle QPs and guests, and many busy QPs together.

use std::time::Instant;

use vrdma_frontend::abi::QpType;
use vrdma_frontend::{Cq, Layout, Pd, Qp, QpOptions};

use crate::baseline::RING_ENTRIES;
use crate::report::{Case, Report, Target};
use crate::rig::Rig;
use crate::stream::{Operation, SAMPLE, Stream, spin};
use crate::{Error, Result};

/// Each number of busy QPs, with its name and target.
const BUSY_QPS: [(u32, &str, f64); 2] = [(1000, "1,000", 0.7), (10_000, "10,000", 0.8)];
/// Each busy QP's outstanding requests, which are posted as one list.
const LIST: u32 = 16;

/// Makes `count` small QPs that complete to `cq`.
pub fn make_qps(pd: &Pd, cq: &Cq, count: u32) -> Result<Vec<Qp>> {
    let options = QpOptions {
        max_send_wr: LIST,
        max_recv_wr: 1,
        max_sge: 1,
        max_inline_data: 0,
        ..QpOptions::new(QpType::Rc)
    };
    (0..count)
        .map(|_| Ok(pd.create_qp(options, cq, cq)?))
        .collect()
}

pub fn run(rig: &Rig, report: &mut Report) -> Result<()> {
    // The baseline has a daemon of its own, so that both can be measured in turns.
    let quiet = Rig::start(rig.cores)?;
    let alone = Stream::small(&quiet.guest()?, &quiet.guest()?)?;
    let (first, second) = (rig.guest()?, rig.guest()?);
    let mut compare = |name: &str, stream: &Stream| {
        let case = Case::new(name, "M/s", "its rate alone", Target::AtLeast(0.9));
        report.measure(case, || Ok((stream.message_rate()?, alone.message_rate()?)))
    };
    let small = Stream::small(&first, &second)?;
    {
        let guests: Vec<_> = (0..63).map(|_| rig.guest()).collect::<Result<_>>()?;
        let _idle: Vec<_> = guests
            .iter()
            .map(|guest| Stream::small(guest, guest))
            .collect::<Result<_>>()?;
        compare("one busy QP beside 63 idle guests", &small)?;
    }
    let idle = make_qps(&small.requester.pd, &small.requester.recv_cq, 60_000)?;
    idle.iter().try_for_each(Qp::activate)?;
    compare("one busy QP beside 60,000 idle ones", &small)?;
    (BUSY_QPS.into_iter()).try_for_each(|case| many_busy(&quiet, case, report))
}

fn many_busy(
    rig: &Rig,
    (count, name, target): (u32, &str, f64),
    report: &mut Report,
) -> Result<()> {
    let one = Stream::new(
        (&rig.guest()?, 1),
        (&rig.guest()?, 1),
        4096,
        Layout::Contiguous,
    )?;
    let cq = one.requester.pd.context.create_cq(count)?;
    let qps = make_qps(&one.requester.pd, &cq, count)?;
    let peers = make_qps(&one.responder.pd, &one.responder.recv_cq, count)?;
    qps.iter()
        .zip(&peers)
        .try_for_each(|(qp, peer)| qp.connect(peer))?;
    let mut shares = Vec::new();
    report.measure(
        Case::new(
            format!("{name} busy QPs, 4 KiB WRITEs"),
            "M/s",
            "one QP",
            Target::AtLeast(target),
        ),
        || {
            let (rate, lists) = run_all(&one, &qps, &cq)?;
            let mean = f64::from(lists.iter().sum::<u32>()) / f64::from(count);
            shares.push((f64::from(lists.iter().copied().min().unwrap_or(0)), mean));
            Ok((
                rate / 1e6,
                one.rate(Operation::Write, RING_ENTRIES / LIST, LIST)? / 1e6,
            ))
        },
    )?;
    let case = Case::new(
        format!("the slowest of those {name}"),
        "lists",
        "their mean",
        Target::AtLeast(0.5),
    );
    // The first run only warmed up.
    report.add(case, &shares[1..])
}

/// Keeps every QP busy. Returns the messages a second, and how many lists each QP completed in time.
fn run_all(stream: &Stream, qps: &[Qp], cq: &Cq) -> Result<(f64, Vec<u32>)> {
    let request = stream.request(Operation::Write);
    let unsignaled = stream.request(Operation::Write).unsignaled();
    let post = |index: usize| -> Result<()> {
        (1..LIST).try_for_each(|_| qps[index].push_send(&unsignaled))?;
        Ok(qps[index].post_send(&request.id(index as u64))?)
    };
    let (start, mut lists, mut total) = (Instant::now(), vec![0; qps.len()], 0_u32);
    (0..qps.len()).try_for_each(post)?;
    // Long enough for each to have had many turns.
    while !total.is_multiple_of(16)
        || start.elapsed() < 2 * SAMPLE
        || (total as usize) < 12 * qps.len()
    {
        let index = usize::try_from(spin(cq)?.wr_id).map_err(|_| Error::Wrong("wr_id"))?;
        lists[index] += 1;
        total += 1;
        post(index)?;
    }
    for _ in qps {
        spin(cq)?;
        total += 1;
    }
    Ok((
        f64::from(total * LIST) / start.elapsed().as_secs_f64(),
        lists,
    ))
}
