//! Both ends of a reliable connection send at once over a wire that loses, duplicates, reorders and
//! corrupts, with PSNs that wrap. The model: each request takes effect once, in order and whole.

use proptest::prelude::*;
use proptest::test_runner::TestRng;
use vrdma_backend::engine::Profile;
use vrdma_frontend::transport::Hosts;

use crate::support::*;

/// What a request may reach at the far end. The word for atomics lies behind it.
const ROOM: usize = 80 << 10;
const REQUESTS: usize = 24;
const STEP: Duration = Duration::from_millis(3);

#[derive(Clone, Copy, Debug)]
enum Request {
    Send(usize),
    Write {
        at: usize,
        length: usize,
        with_imm: bool,
    },
    Read {
        at: usize,
        length: usize,
    },
    FetchAdd(u64),
    AtomicWrite(u64),
}

fn request() -> impl Strategy<Value = Request> {
    let length = || prop_oneof![6 => 0..1100_usize, 3 => 0..9000_usize, 1 => 0..ROOM - 512];
    prop_oneof![
        3 => length().prop_map(Request::Send),
        3 => (0..512_usize, length(), any::<bool>())
            .prop_map(|(at, length, with_imm)| Request::Write { at, length, with_imm }),
        3 => (0..512_usize, length()).prop_map(|(at, length)| Request::Read { at, length }),
        3 => (1..1000_u64).prop_map(Request::FetchAdd),
        1 => (0..1000_u64).prop_map(Request::AtomicWrite),
    ]
}

/// The requests of one direction, and what the model says of them.
struct Flow {
    /// A slot for each request, at its sender and at its receiver.
    local: Mr,
    inbox: Mr,
    target: Mr,
    expected_local: Vec<Vec<u8>>,
    expected_target: Vec<u8>,
    /// For each receive, its immediate data and what it holds.
    expected_receives: Vec<(u32, Vec<u8>)>,
    receives_posted: usize,
}

impl Flow {
    fn post(from: &Endpoint, to: &Endpoint, requests: &[Request]) -> Result<Self> {
        let mut flow = Self {
            local: from.pd.region(REQUESTS * ROOM)?,
            inbox: to.pd.region(REQUESTS * ROOM)?,
            target: to.pd.region(ROOM + 8)?,
            expected_local: Vec::new(),
            expected_target: [pattern(ROOM), vec![0; 8]].concat(),
            expected_receives: Vec::new(),
            receives_posted: 0,
        };
        flow.target.write(0, &flow.expected_target);
        for (n, &request) in (0_u32..).zip(requests) {
            flow.post_one(from, n, request)?;
        }
        Ok(flow)
    }

    fn post_one(&mut self, from: &Endpoint, n: u32, request: Request) -> Test {
        let start = n as usize * ROOM;
        let (slot, word_at) = (
            |length| self.local.sge(start..start + length),
            self.target.remote(ROOM),
        );
        let fill = |length: usize| {
            let bytes = pattern(length + n as usize + 1).split_off(n as usize + 1);
            self.local.write(start, &bytes);
            bytes
        };
        let (old, new_word) = (self.expected_target[ROOM..].to_vec(), &mut [0; 8]);
        let (wr, local) = match request {
            Request::Send(length) => {
                self.expected_receives.push((n, fill(length)));
                (SendWr::send_with_imm(slot(length), n), fill(length))
            }
            Request::Write {
                at,
                length,
                with_imm,
            } => {
                self.expected_target[at..at + length].copy_from_slice(&fill(length));
                self.expected_receives
                    .extend(with_imm.then(|| (n, Vec::new())));
                let (from, to) = (slot(length), self.target.remote(at));
                let wr = match with_imm {
                    true => SendWr::write_with_imm(from, to, n),
                    false => SendWr::write(from, to),
                };
                (wr, fill(length))
            }
            Request::Read { at, length } => {
                let bytes = self.expected_target[at..at + length].to_vec();
                (SendWr::read(slot(length), self.target.remote(at)), bytes)
            }
            Request::FetchAdd(more) => {
                let sum = u64::from_ne_bytes(old[..].try_into().expect("a word")) + more;
                self.expected_target[ROOM..].copy_from_slice(&sum.to_ne_bytes());
                (SendWr::fetch_add(slot(8), word_at, more), old)
            }
            Request::AtomicWrite(value) => {
                *new_word = value.to_ne_bytes();
                self.expected_target[ROOM..].copy_from_slice(new_word);
                (SendWr::atomic_write(new_word, word_at), Vec::new())
            }
        };
        self.expected_local.push(local);
        from.qp.post_send(&wr.id(n.into()))
    }

    fn post_receive(&mut self, to: &Endpoint) -> Test {
        let n = self.receives_posted;
        if n < REQUESTS {
            self.receives_posted += 1;
            to.qp
                .post_recv(n as u64, &[self.inbox.sge(n * ROOM..(n + 1) * ROOM)])?;
        }
        Ok(())
    }

    fn check(&self, sends: &[Outcome], to: &Endpoint) {
        let all: Vec<_> = (0..self.expected_local.len() as u64).map(ok).collect();
        assert_eq!(sends, all);
        for (n, expected) in self.expected_local.iter().enumerate() {
            let found = self.local.read(n * ROOM..n * ROOM + expected.len());
            assert!(&found == expected, "the buffer of request {n} differs");
        }
        assert!(
            self.target.to_vec() == self.expected_target,
            "the target differs"
        );
        let receives = to.recv_cq.drain().into_iter().enumerate().map(|(n, wc)| {
            assert_eq!((wc.wr_id, wc.status), (n as u64, Success as u8));
            let is_send = wc.opcode == WcOpcode::Recv as u8;
            let length = if is_send { wc.byte_len as usize } else { 0 };
            (wc.immediate, self.inbox.read(n * ROOM..n * ROOM + length))
        });
        assert!(
            receives.collect::<Vec<_>>() == self.expected_receives,
            "the receives differ"
        );
    }
}

/// Each fault's chance in a hundred.
#[derive(Clone, Copy, Debug)]
struct Faults {
    loss: u32,
    duplication: u32,
    reordering: u32,
    corruption: u32,
}

struct Wire {
    faults: Faults,
    random: TestRng,
    /// For each direction, frames that later ones overtake.
    late: [Vec<Vec<u8>>; 2],
}

impl Wire {
    fn strikes(&mut self, chance: u32) -> bool {
        self.random.random_range(0..100) < chance
    }

    fn carry(&mut self, from: usize, frames: &mut Vec<Vec<u8>>) {
        for mut frame in std::mem::take(frames) {
            if self.strikes(self.faults.duplication) {
                self.late[from].push(frame.clone());
            }
            if self.strikes(self.faults.corruption) {
                let place = self.random.random_range(14..frame.len());
                frame[place] ^= 0x10;
            }
            if self.strikes(self.faults.reordering) {
                self.late[from].push(frame);
            } else if !self.strikes(self.faults.loss) {
                frames.push(frame);
            }
            if !self.late[from].is_empty() && self.strikes(20) {
                let which = self.random.random_range(0..self.late[from].len());
                frames.push(self.late[from].swap_remove(which));
            }
        }
    }
}

/// The path MTU's code, the depth for READs and atomics, and how far the first PSN is from wrapping.
type Terms = (u8, u8, u32);

fn simulate(
    requests: &[Vec<Request>; 2],
    profile: Profile,
    terms: Terms,
    mut wire: Wire,
) -> Result<[u64; 3]> {
    let (mut hosts, (mtu, depth, before_wrap)) = (Hosts::default(), terms);
    let [g0, g1] = (hosts.beds.each_ref()).map(|bed| bed.guest_with(1, |it| it.profile = profile));
    let (a, b) = Endpoint::pair_with(&g0?, &g1?, Rc, |qp| {
        (qp.path_mtu, qp.max_rd_atomic, qp.max_dest_rd_atomic) = (mtu, depth, depth);
        (qp.sq_psn, qp.rq_psn) = (0xff_ffff - before_wrap, 0xff_ffff - before_wrap);
        qp.timeout = 10;
    })?;
    let ends = [(&a, &b), (&b, &a)];
    let mut flows = [
        Flow::post(&a, &b, &requests[0])?,
        Flow::post(&b, &a, &requests[1])?,
    ];
    let mut sends = [Vec::new(), Vec::new()];
    for _ in 0..20_000 {
        for (side, (from, to)) in ends.into_iter().enumerate() {
            if wire.strikes(70) {
                flows[side].post_receive(to)?;
            }
            sends[side].extend(outcomes(&from.send_cq));
        }
        if (0..2).all(|side| sends[side].len() == requests[side].len()) {
            break;
        }
        hosts.carry_with(|from, frames| wire.carry(from, frames));
        hosts.advance(STEP);
    }
    // What is still on the wire must change nothing.
    hosts.carry_with(|from, frames| frames.append(&mut wire.late[from]));
    for (side, (from, to)) in ends.into_iter().enumerate() {
        flows[side].check(&sends[side], to);
        assert_eq!(
            (outcomes(&from.send_cq), from.qp.state()?),
            (vec![], State::Rts)
        );
    }
    let counters = [
        Counter::TxRetransmitted,
        Counter::RxDuplicates,
        Counter::RxOutOfSequence,
    ];
    Ok(counters.map(|counter| a.qp.port.counter(counter).unwrap_or(0)))
}

fn wire() -> impl Strategy<Value = (Faults, TestRng)> {
    let chances = (0..8_u32, 0..8_u32, 0..8_u32, 0..3_u32);
    chances.prop_perturb(|(loss, duplication, reordering, corruption), random| {
        (
            Faults {
                loss,
                duplication,
                reordering,
                corruption,
            },
            random,
        )
    })
}

fn requests() -> impl Strategy<Value = [Vec<Request>; 2]> {
    prop::array::uniform2(prop::collection::vec(request(), 1..=REQUESTS))
}

#[test]
fn each_request_takes_effect_once_in_order_and_whole() {
    let terms = (1..=5_u8, 1..=8_u8, 0..300_u32);
    let profile = prop::sample::select(&[Profile::ConnectX, Profile::Strict][..]);
    let totals = std::cell::Cell::new([0; 3]);
    let outcome = proptest::test_runner::TestRunner::new(seeded(200)).run(
        &(requests(), profile, terms, wire()),
        |(requests, profile, terms, (faults, random))| {
            let wire = Wire {
                faults,
                random,
                late: Default::default(),
            };
            let counts = simulate(&requests, profile, terms, wire).expect("a run");
            totals.set([0, 1, 2].map(|n| totals.get()[n] + counts[n]));
            Ok(())
        },
    );
    outcome.unwrap();
    assert!(
        totals.get().iter().all(|&total| total > 100),
        "the wire was too kind: {totals:?}"
    );
}
