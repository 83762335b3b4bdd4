//! What all topics share: short names, ready-made pairs, and results in a form that compares.

pub use std::time::Duration;

pub use libc::{EBUSY, EINVAL, ENOMEM, EOPNOTSUPP, EPERM};
pub use vrdma_abi::EventKind::{
    CommEst, CqErr, PathMig, PathMigErr, QpAccessErr, QpFatal, QpLastWqeReached, QpReqErr,
    SqDrained, SrqLimitReached,
};
pub use vrdma_abi::{CauseCode as Cause, QpState as State, QpType::*, WcStatus::*, *};
pub use vrdma_frontend::transport::Testbed;
pub use vrdma_frontend::*;

pub type Test = Result<()>;
/// A completion's `wr_id`, status and `vendor_err`.
pub type Outcome = (u64, WcStatus, Cause);

/// The ACK time-out of `Qp::towards`: 4.096 us times 2^14.
pub const ACK_TIMEOUT: Duration = Duration::from_nanos(4096 << 14);
/// The RNR delay of `Qp::towards`.
pub const RNR_DELAY: Duration = Duration::from_micros(640);
pub const TICK: Duration = Duration::from_nanos(1);
/// A key that the device never hands out in these tests.
pub const BAD_KEY: u32 = 0xdead_be00;
pub const GRH: usize = GRH_BYTES as usize;
pub const MIB: usize = 1 << 20;

/// Two endpoints in RTS, in a guest each.
pub fn pair<'a>(options: impl Into<QpOptions<'a>>) -> Result<(Testbed, Endpoint, Endpoint)> {
    pair_with(options, |_| ())
}

pub fn pair_with<'a>(
    options: impl Into<QpOptions<'a>>,
    change: impl Fn(&mut QpAttributes),
) -> Result<(Testbed, Endpoint, Endpoint)> {
    let bed = Testbed::default();
    let (a, b) = Endpoint::pair_with(&bed.guest()?, &bed.guest()?, options, change)?;
    Ok((bed, a, b))
}

/// An endpoint in RTS; if its type connects, then to itself.
pub fn active<'a>(context: &Context, options: impl Into<QpOptions<'a>>) -> Result<Endpoint> {
    let endpoint = Endpoint::new(context, options)?;
    endpoint.qp.activate()?;
    Ok(endpoint)
}

pub fn on_port(qp_type: QpType, port: u8) -> QpOptions<'static> {
    let options = QpOptions::new(qp_type);
    QpOptions { port, ..options }
}

pub const fn ok(wr_id: u64) -> Outcome {
    (wr_id, Success, Cause::None)
}

fn cause(code: u16) -> Cause {
    Cause::from_repr(code).expect("a known cause")
}

/// Empties a CQ.
pub fn outcomes(cq: &Cq) -> Vec<Outcome> {
    let outcome = |wc: Completion| {
        let status = WcStatus::from_repr(wc.status).expect("a known status");
        (wc.wr_id, status, cause(wc.cause))
    };
    cq.drain().into_iter().map(outcome).collect()
}

/// Posts a request that ends at once, and says how.
#[track_caller]
pub fn attempt(endpoint: &Endpoint, request: &SendWr) -> (WcStatus, Cause) {
    endpoint.qp.post_send(request).expect("room in the queue");
    match outcomes(&endpoint.send_cq)[..] {
        [(_, status, cause)] => (status, cause),
        ref others => panic!("one completion was due, and these came: {others:?}"),
    }
}

/// Posts the requests with IDs from 0 on, and rings once.
pub fn post_list(endpoint: &Endpoint, requests: &[SendWr]) -> Test {
    (0..)
        .zip(requests)
        .try_for_each(|(id, request)| endpoint.qp.push_send(&request.id(id)))?;
    endpoint.qp.ring_doorbell()
}

/// Adds a fault rule, and returns its number.
pub fn add(bed: &Testbed, rule: &str) -> u32 {
    let rule = rule.parse().expect("a valid rule");
    bed.engine.add_fault(rule).expect("room for it").id
}

/// Takes a guest's events: kind, handle and cause.
pub fn events(guest: &Guest) -> Vec<(EventKind, u32, Cause)> {
    let decode = |event: Event| {
        let kind = EventKind::from_repr(event.kind).expect("a known event");
        (kind, event.handle, cause(event.cause))
    };
    let events = guest.events().expect("a device in this process");
    events.into_iter().map(decode).collect()
}

/// The error number and cause of a command that must be refused.
#[track_caller]
pub fn refusal<T>(result: Result<T>) -> (i32, Cause) {
    let error = result.err().expect("the command is refused");
    error.refusal().expect("the refusal is the device's")
}

/// Bytes with no short period, none of them zero.
pub fn pattern(len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..4099_u32)
        .map(|n| n.wrapping_mul(0x9e37_79b1).to_be_bytes()[0] | 1)
        .collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

/// Posts receives with IDs from 0 on, each for the next `len` bytes of the region.
pub fn stock(endpoint: &Endpoint, count: usize, len: usize) -> Test {
    (0..count).try_for_each(|n| {
        let sge = endpoint.mr.sge(n * len..(n + 1) * len);
        endpoint.qp.post_recv(n as u64, &[sge])
    })
}

/// The messages that have filled the receives of `stock`.
#[track_caller]
pub fn received(endpoint: &Endpoint, len: usize) -> Vec<Vec<u8>> {
    let message = |wc: Completion| {
        assert_eq!(wc.status, Success as u8, "{wc:?}");
        let start = usize::try_from(wc.wr_id).expect("an ID from `stock`") * len;
        endpoint.mr.read(start..start + wc.byte_len as usize)
    };
    endpoint.recv_cq.drain().into_iter().map(message).collect()
}

/// A SEND of a few inline bytes.
pub fn hello() -> SendWr<'static> {
    SendWr::send(Payload::Inline(b"hello"))
}

/// A WRITE of a few inline bytes to the start of a region.
pub fn poke(to: &Endpoint) -> SendWr<'static> {
    SendWr::write(Payload::Inline(b"poke"), to.mr.remote(0))
}

pub fn word(mr: &Mr, offset: usize) -> u64 {
    u64::from_ne_bytes((mr.read(offset..offset + 8).try_into()).expect("eight bytes"))
}

/// The same cases in every run, unless `PROPTEST_RNG_SEED` or `PROPTEST_CASES` says otherwise.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::contextualize_config(proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })
}
