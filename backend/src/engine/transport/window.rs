//! A reliable requester whose requests travel as packets: which are unacknowledged, and when it goes
//! back to send them again.
//!
//! A request's `Progress` is then how far it has been acknowledged. Each run of packets asks for an
//! ACK with its last, so a full window always has one on its way.

use std::collections::VecDeque;
use std::time::Duration;

use vrdma_abi::{QpAttributes, WcStatus, WrOpcode};

use super::requester::{Requester, is_due};
use super::retry::{Retries, ack_timeout};
use super::segment::Segment;
use super::wqe::{Stage, Wqe};
use crate::engine::types::{Cause, Failure, MessageKind, Mtu, Operands, Psn, SendFlags, SendWr};
use crate::engine::wire::Answer;

/// The most unacknowledged PSNs. No pause frame protects an uplink, so each loss halves the number,
/// and each window without one adds one.
const MAX_SIZE: u32 = 128;
const MIN_SIZE: u32 = 4;
/// Nothing holds a READ's response back, so a longer READ is asked for in parts of so many PSNs. They
/// lie at fixed places, since a responder recognizes only the request that it has seen.
const READ_PART: u32 = MAX_SIZE / 2;
/// When adaptive retransmission starts: before any round trip is known, and at the earliest.
const FIRST_PROBE: Duration = Duration::from_millis(100);
const EARLIEST_PROBE: Duration = Duration::from_millis(8);
/// How long a run waits for room. Floods don't wait, and may never leave any.
const LONGEST_WAIT: Duration = Duration::from_millis(100);

/// What a QP and its device say about its requests.
#[derive(Clone, Copy)]
pub struct Terms {
    /// With the time-out that the profile makes of the QP's.
    pub attributes: QpAttributes,
    pub mtu: Mtu,
    pub adaptive: bool,
    pub now: Duration,
}

/// The place in a request from which packets go next.
#[derive(Clone, Copy)]
pub struct Slot {
    pub psn: Psn,
    pub offset: u32,
    /// How many bytes may go, or be asked for.
    pub most: u32,
    /// No packet with this PSN has been sent before.
    pub is_new: bool,
    /// Earlier packets are under way, so a timer is running.
    pub follows_others: bool,
    /// It has waited so long for room that it goes without, and takes its chance.
    pub is_overdue: bool,
    is_newest_request: bool,
}

/// What a response meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Taken {
    InSequence,
    /// It is for no PSN that is outstanding.
    Duplicate,
    /// An earlier response is missing.
    OutOfSequence,
    NotReady,
}

pub(super) struct Window {
    unacknowledged: Psn,
    /// The PSN that is sent next, which is before `end` after going back.
    next: Psn,
    pub end: Psn,
    size: u32,
    /// The PSNs that were acknowledged since `size` changed.
    growth: u32,
    /// The PSN after each request under way that counts against `max_rd_atomic`.
    fetches: VecDeque<Psn>,
    /// Only one packet goes until there is progress.
    probing: bool,
    /// It has gone back, and the answers to what it sent before say nothing new.
    recovering: bool,
    /// A fault rule has struck the last run, and nothing follows that until it has had its effect.
    stalled: bool,
    rnr_until: Option<Duration>,
    timeout_at: Option<Duration>,
    probe_at: Option<Duration>,
    probe_after: Duration,
    round_trip: Option<Duration>,
    /// The end of a run that is being timed, and when it left.
    timed: Option<(Psn, Duration)>,
    /// When it last had progress, or nothing to wait for.
    since: Duration,
    /// Since when the next run has been ready to go.
    ready_since: Option<Duration>,
    retries: Option<Retries>,
    /// What happened to the present try, if that is known, and what is to be assumed otherwise.
    known: Option<Cause>,
    assumed: Cause,
}

/// The packets in each full piece of a large send, and the bytes that it takes from the request. Its
/// progress is counted in whole pieces.
fn pieces(wr: &SendWr, mtu: Mtu) -> Option<(u32, u32)> {
    let (header, mss) = (u32::try_from(wr.bytes.len()).ok()?, u32::from(wr.mss));
    (wr.opcode == WrOpcode::Tso).then(|| (mtu.packets(header + mss), mss))
}

impl Window {
    fn new(psn: Psn, now: Duration) -> Self {
        Self {
            unacknowledged: psn,
            next: psn,
            end: psn,
            size: MAX_SIZE,
            growth: 0,
            fetches: VecDeque::new(),
            probing: false,
            recovering: false,
            stalled: false,
            rnr_until: None,
            timeout_at: None,
            probe_at: None,
            probe_after: FIRST_PROBE,
            round_trip: None,
            timed: None,
            since: now,
            ready_since: None,
            retries: None,
            known: None,
            assumed: Cause::PacketsLost,
        }
    }

    fn distance(&self, psn: Psn) -> u32 {
        psn.since(self.unacknowledged)
    }

    fn start_timers(&mut self, terms: &Terms) {
        let Terms {
            attributes, now, ..
        } = terms;
        (self.timeout_at).get_or_insert(now.saturating_add(ack_timeout(attributes)));
        if terms.adaptive && attributes.retry_count > 0 && attributes.timeout > 0 {
            self.probe_at.get_or_insert(*now + self.probe_after);
        }
    }

    fn go_back(&mut self) {
        (self.next, self.timed, self.probe_at) = (self.unacknowledged, None, None);
        (self.stalled, self.recovering) = (false, false);
        self.fetches.clear();
    }

    fn shrink(&mut self) {
        (self.size, self.growth) = ((self.size / 2).max(MIN_SIZE), 0);
    }

    /// Forgets its retries and goes back, as on a new path.
    pub fn restart(&mut self) {
        self.go_back();
        (self.retries, self.timeout_at, self.rnr_until, self.known) = (None, None, None, None);
    }

    /// Ends a try that was lost, and goes back for the next if there may be one.
    fn count_retry(&mut self, attributes: &QpAttributes) -> Result<Cause, Failure> {
        let cause = self.known.take().unwrap_or(self.assumed);
        self.go_back();
        self.shrink();
        self.timeout_at = None;
        let retries = self.retries.get_or_insert(Retries::new(self.since, cause));
        retries.start_timeout(cause, attributes);
        retries.end_timeout(attributes).map(|()| cause)
    }

    /// For a NAK that says so, or a response that shows it.
    fn recover(&mut self, attributes: &QpAttributes) -> Result<(), Failure> {
        if !self.recovering && self.next != self.unacknowledged {
            self.count_retry(attributes)?;
            self.recovering = true;
        }
        Ok(())
    }

    fn advance(&mut self, packets: u32, terms: &Terms) {
        let oldest = self.unacknowledged;
        let is_covered = |psn: Psn| psn.since(oldest) <= packets;
        self.unacknowledged = oldest.plus(packets);
        if is_covered(self.next) {
            (self.next, self.stalled) = (self.unacknowledged, false);
        }
        self.fetches.retain(|&end| !is_covered(end));
        if let Some((_, sent)) = self.timed.take_if(|timed| is_covered(timed.0)) {
            let sample = terms.now.saturating_sub(sent);
            let mean = (self.round_trip).map_or(sample, |mean| (mean * 7 + sample) / 8);
            (self.round_trip, self.probe_after) = (Some(mean), EARLIEST_PROBE.max(mean * 4));
        }
        self.growth += packets;
        if self.growth >= self.size {
            (self.size, self.growth) = (MAX_SIZE.min(self.size + 1), 0);
        }
        (self.probing, self.recovering, self.since) = (false, false, terms.now);
        (self.retries, self.known, self.rnr_until) = (None, None, None);
        (self.timeout_at, self.probe_at) = (None, None);
        if self.next != self.unacknowledged {
            self.start_timers(terms);
        }
    }

    /// How many bytes of a request from `offset` on may go now.
    fn room(&self, wqe: &Wqe, offset: u32, terms: &Terms) -> Option<u32> {
        let Some(kind) = wqe.wr.kind() else {
            return Some(0);
        };
        let (mtu, under_way) = (terms.mtu, self.distance(self.next));
        let size = if self.probing { 1 } else { self.size };
        let free = size.checked_sub(under_way).filter(|&free| free > 0)?;
        let rest = u32::try_from(wqe.wr.length).unwrap_or(u32::MAX) - offset;
        if let Some((packets, _)) = pieces(&wqe.wr, mtu) {
            return (under_way == 0 || packets <= free).then_some(0);
        }
        if kind.is_rd_atomic() {
            let part = READ_PART * mtu.bytes();
            let most = part - offset % part;
            // One part at a time, since the responder may have resources for just one READ.
            let fits = under_way == 0
                || (mtu.packets(rest.min(most)) <= free && offset == wqe.progress.offset());
            let depth = usize::from(terms.attributes.max_rd_atomic.max(1));
            return (fits && self.fetches.len() < depth).then_some(most);
        }
        let half = size.div_ceil(2);
        // Short runs cost as many ACKs and system calls as long ones.
        (free >= mtu.packets(rest).min(half.div_ceil(2))).then(|| free.min(half) * mtu.bytes())
    }
}

impl Requester {
    /// Whether its requests travel as packets.
    #[inline]
    pub fn has_window(&self) -> bool {
        self.window.is_some()
    }

    /// Whether they could from now on: the newest request is the only one, and is due to be sent.
    #[inline]
    pub fn may_open_window(&mut self, now: Duration) -> bool {
        let is_ready = |wqe: &mut Wqe| wqe.progress.stage == Stage::Sending && is_due(wqe, now);
        self.sent.is_empty() && self.sending.as_deref_mut().is_some_and(is_ready)
    }

    pub fn open_window(&mut self, now: Duration) {
        if let Some(wqe) = &mut self.sending {
            wqe.progress.restart();
            self.window = Some(Window::new(wqe.progress.psn, now).into());
        }
    }

    /// For a requester that is idle.
    pub fn close_window(&mut self) {
        self.window = None;
    }

    /// The request whose packets go next, if any may go now.
    pub fn next_slot(&mut self, terms: &Terms) -> Option<(&mut Wqe, Slot)> {
        self.file_sent();
        let window = self.window.as_deref_mut()?;
        window.rnr_until.take_if(|until| *until <= terms.now);
        if window.stalled || window.rnr_until.is_some() {
            return None;
        }
        let (psn, is_new) = (window.next, window.next == window.end);
        let has_psn =
            |wqe: &Wqe| psn.since(wqe.progress.psn) < wqe.progress.next_psn.since(wqe.progress.psn);
        let index = (!is_new).then(|| self.sent.iter().position(|wqe| has_psn(wqe)));
        let index = index.flatten();
        let wqe = index.map_or(self.sending.as_deref(), |index| Some(&self.sent[index]))?;
        let (packets, bytes) = pieces(&wqe.wr, terms.mtu).unwrap_or((1, terms.mtu.bytes()));
        let offset = wqe.progress.offset() + psn.since(wqe.progress.psn) / packets * bytes;
        let overtakes = is_new && offset == 0 && !self.sent.is_empty();
        // No earlier request can use the key that a registration makes.
        let is_free = matches!(wqe.wr.operands, Operands::Reg(_))
            && wqe.wr.kind().is_none()
            && !(wqe.progress.deferred || wqe.wr.flags.contains(SendFlags::FENCE));
        if matches!(wqe.progress.stage, Stage::Failed | Stage::Done)
            || (overtakes && !is_free && !self.may_overtake(terms.attributes.max_rd_atomic))
        {
            return None;
        }
        let most = self.window.as_deref()?.room(wqe, offset, terms)?;
        let window = self.window.as_deref_mut()?;
        let slot = Slot {
            psn,
            offset,
            most,
            is_overdue: *window.ready_since.get_or_insert(terms.now) + LONGEST_WAIT <= terms.now,
            is_new,
            follows_others: psn != window.unacknowledged,
            is_newest_request: index.is_none(),
        };
        let wqe = match index {
            Some(index) => &mut *self.sent[index],
            None => self.sending.as_deref_mut()?,
        };
        wqe.progress.behind = overtakes;
        is_due(wqe, terms.now).then_some((wqe, slot))
    }

    /// Notes that a segment has left from `slot`. If it gets no answer, `assumed` is why.
    pub fn count_run(
        &mut self,
        (slot, segment, kind): (Slot, Segment, MessageKind),
        assumed: Cause,
        terms: &Terms,
    ) {
        let Some(window) = &mut self.window else {
            return;
        };
        window.ready_since = None;
        if window.end == window.unacknowledged {
            window.since = terms.now;
        }
        (window.next, window.assumed) = (slot.psn.after(segment.length, terms.mtu), assumed);
        if window.distance(window.next) > window.distance(window.end) {
            window.end = window.next;
            window.timed.get_or_insert((window.end, terms.now));
        }
        if kind.is_rd_atomic() {
            window.fetches.push_back(window.next);
        }
        window.start_timers(terms);
        if let (true, Some(wqe)) = (slot.is_newest_request, &mut self.sending)
            && u64::from(segment.range().end) >= wqe.wr.length
        {
            (wqe.progress.stage, wqe.progress.next_psn) = (Stage::AwaitingResponse, window.next);
        }
    }

    /// Goes back without using a retry, for a response that can't be stored yet.
    pub fn ask_again(&mut self) {
        if let Some(window) = &mut self.window {
            window.go_back();
            (window.timeout_at, window.recovering) = (None, true);
        }
    }

    /// Has nothing follow the last run until that has been answered or has timed out.
    pub fn stall(&mut self) {
        if let Some(window) = &mut self.window {
            window.stalled = true;
        }
    }

    /// Says why packets of the present try were lost. The first cause is the root of the others.
    pub fn explain(&mut self, cause: Cause) {
        if let Some(window) = (self.window.as_mut()).filter(|it| it.end != it.unacknowledged) {
            window.known.get_or_insert(cause);
        }
    }

    /// Goes back if a timer says so. Returns why the try was lost, if it was the ACK time-out.
    pub fn expire(&mut self, terms: &Terms) -> Option<Result<Cause, Failure>> {
        let window = self.window.as_deref_mut()?;
        let has_come = |time: Option<Duration>| time.is_some_and(|time| time <= terms.now);
        if has_come(window.timeout_at) {
            window.probing = true;
            return Some(window.count_retry(&terms.attributes));
        }
        if has_come(window.probe_at) && !window.stalled {
            window.go_back();
            window.shrink();
            // Only a new measurement shortens it again.
            window.probe_after = (2 * window.probe_after).min(ack_timeout(&terms.attributes));
            window.probing = true;
        }
        None
    }

    /// When it next has something to do, unless a response or a request comes first.
    pub fn deadline(&self, now: Duration) -> Option<Duration> {
        let window = self.window.as_deref()?;
        let probe_at = window.probe_at.filter(|_| !window.stalled);
        let waits = self.outstanding().filter_map(|wqe| wqe.progress.wait);
        let timers = [window.timeout_at, probe_at, window.rnr_until];
        let times = waits
            .map(|wait| wait.until)
            .chain(timers.into_iter().flatten());
        times
            .filter(|&time| time > now && time != Duration::MAX)
            .min()
    }

    /// The oldest request that has not been acknowledged whole.
    pub fn unacknowledged(&mut self) -> Option<&mut Wqe> {
        self.outstanding_mut().find(|wqe| !wqe.progress.is_done())
    }

    /// Ends that request, and sends nothing more.
    pub fn give_up(&mut self, failure: Failure) {
        self.restart();
        if let Some(wqe) = self.unacknowledged() {
            wqe.progress.fail(failure);
        }
    }

    /// Since when the window has waited, for what, and why.
    pub(super) fn window_delay(&self) -> Option<(Duration, &'static str, Cause)> {
        let window = (self.window.as_deref()).filter(|it| it.end != it.unacknowledged)?;
        Some(match window.retries {
            Some(retries) if retries.is_not_ready() => {
                (window.since, retries.awaited(), retries.cause)
            }
            _ => (
                window.since,
                "for an answer",
                window.known.unwrap_or(window.assumed),
            ),
        })
    }

    /// Takes a response. `deliver` gets each part of a request that this acknowledges or brings the
    /// data of, and must advance the request past it. An error is for `give_up`.
    pub fn take_response(
        &mut self,
        (psn, answer, cause): (Psn, Answer, Cause),
        terms: &Terms,
        mut deliver: impl FnMut(&mut Wqe, Segment) -> Result<(), Failure>,
    ) -> Result<Taken, Failure> {
        let window = self.window.as_deref();
        let Some(window) = window.filter(|it| it.distance(psn) < it.distance(it.end)) else {
            return Ok(Taken::Duplicate);
        };
        let mut covered = window.distance(psn) + u32::from(answer == Answer::Ack);
        let mut has_data = matches!(answer, Answer::ReadResponse | Answer::AtomicAck(_));
        loop {
            let oldest = self.unacknowledged();
            let Some(wqe) = oldest.filter(|wqe| wqe.progress.stage != Stage::Failed) else {
                return Ok(Taken::InSequence);
            };
            let packets = match (covered, wqe.wr.kind(), answer) {
                (0, ..) if !std::mem::take(&mut has_data) => break,
                (0, Some(MessageKind::Atomic), Answer::AtomicAck(_))
                | (0, Some(MessageKind::Read | MessageKind::Placement), Answer::ReadResponse) => 1,
                (0, ..) => {
                    let cause = Cause::Malformed("response: its request needs another kind");
                    return Err(Failure::with(WcStatus::BadRespErr)(cause));
                }
                (_, Some(MessageKind::Send | MessageKind::Write), _) => covered,
                _ => break,
            };
            let (offset, most) = (wqe.progress.offset(), packets * terms.mtu.bytes());
            let segment = match wqe.wr.opcode {
                WrOpcode::Tso => Segment::piece(&wqe.wr, offset, u32::MAX)?,
                _ => Segment::cut(&wqe.wr, offset, (u32::MAX, most))?,
            };
            let (most, packets) = (packets, terms.mtu.packets(segment.length));
            if packets > most {
                // Within a piece of a large send.
                covered *= u32::from(!matches!(answer, Answer::Nak(_)));
                break;
            }
            deliver(wqe, segment)?;
            covered = covered.saturating_sub(packets);
            (self.window.iter_mut()).for_each(|window| window.advance(packets, terms));
        }
        let Some(window) = self.window.as_deref_mut() else {
            return Ok(Taken::Duplicate);
        };
        match answer {
            _ if covered > 0 => (window.recover(&terms.attributes)).map(|()| Taken::OutOfSequence),
            Answer::SequenceError => {
                (window.recover(&terms.attributes)).map(|()| Taken::InSequence)
            }
            Answer::Nak(code) => Err(Failure::with(code.status())(cause)),
            Answer::RnrNak(_) if window.next == window.unacknowledged => Ok(Taken::Duplicate),
            Answer::RnrNak(timer) => {
                let retries = window
                    .retries
                    .get_or_insert(Retries::new(window.since, cause));
                let delay = retries.count_rnr_nak((timer, cause), &terms.attributes)?;
                window.go_back();
                (window.rnr_until, window.timeout_at) = (Some(terms.now + delay), None);
                (window.probing, window.recovering, window.known) = (true, true, None);
                Ok(Taken::NotReady)
            }
            Answer::Ack | Answer::AtomicAck(_) | Answer::ReadResponse => Ok(Taken::InSequence),
        }
    }
}
