//! The same requests give the same results whether they are posted one by one or as a list, and
//! whether they take the shortcut or, since a hook watches them, the full path.

use std::collections::BTreeMap;

use proptest::prelude::*;

use crate::support::*;

const ROOM: usize = 300 << 10;
/// Each picks some requests out of a list, and leaves the others to the shortcut.
const SELECTORS: [&str; 6] = [
    "op=write",
    "op=read",
    "op=recv",
    "op=atomic",
    "size=..32",
    "size=5000..",
];

/// The opcode, the two offsets, the length, the flags, and which key is bad.
type Recipe = (usize, [usize; 2], usize, u8, u8);

#[derive(Debug, PartialEq)]
struct Results {
    memory: Vec<u8>,
    completions: [Vec<Completion>; 2],
    counters: Vec<BTreeMap<String, u64>>,
    psns: [u32; 2],
    /// How many requests each rule has selected.
    matched: Vec<u64>,
    events: [Vec<(EventKind, u32, Cause)>; 2],
}

fn request(recipe: Recipe, from: &Mr, (to, rkey): (&Mr, u32)) -> SendWr<'static> {
    let (opcode, [here, there], length, flags, bad_key) = recipe;
    let length = if opcode >= 5 { 8 } else { length };
    let (mut local, mut remote) = (from.sge(here..here + length), to.remote(there * 8));
    local.lkey ^= u32::from(bad_key == 0);
    remote.rkey = rkey ^ u32::from(bad_key == 1);
    let request = match opcode {
        0 => SendWr::write(local, remote),
        1 => SendWr::write_with_imm(local, remote, 7),
        2 => SendWr::send(local),
        3 => SendWr::send_with_imm(local, 7),
        4 => SendWr::read(local, remote),
        5 => SendWr::fetch_add(local, remote, 3),
        _ => SendWr::compare_swap(local, remote, 0, 9),
    };
    request.unsignaled().flags(flags)
}

/// Connects the two, with one thing odd about the responder for each low value of `oddity`.
fn connect(a: &Endpoint, b: &Endpoint, depth: u8, oddity: u8) -> Test {
    let deep = |qp: &mut QpAttributes| (qp.max_rd_atomic, qp.max_dest_rd_atomic) = (depth, depth);
    a.qp.towards(&b.qp).with(deep).walk_to(State::Rts)?;
    let back = b.qp.towards(&a.qp).with(deep).with(|qp| match oddity {
        0 => qp.path_mtu = 3,
        1 => qp.access = ACCESS_REMOTE_WRITE,
        2 => qp.access = ACCESS_REMOTE_READ,
        3 => qp.max_dest_rd_atomic /= 4,
        4 => qp.dest_qp_num += 1,
        5 => qp.rq_psn += 1,
        _ => {}
    });
    back.walk_to(if oddity == 6 { State::Rtr } else { State::Rts })?;
    b.qp.port
        .update(|port| port.rdma_mtu -= u8::from(oddity == 7))
}

fn run(
    (recipes, oddity): (&[Recipe], u8),
    depth: u8,
    as_list: bool,
    (selectors, captured): (&[&str], bool),
) -> Result<Results> {
    let bed = Testbed::default();
    let a = Endpoint::new(&bed.guest()?.open()?, Rc)?;
    let pd = match oddity {
        9 => a.guest().open()?.alloc_pd()?,
        _ => bed.guest()?.open()?.alloc_pd()?,
    };
    let srq = pd.create_srq(64, 1)?;
    let options = QpOptions {
        srq: (oddity == 10).then_some(&srq),
        ..Rc.into()
    };
    let mut b = Endpoint::in_domain(pd, options)?;
    if oddity == 11 {
        b.recv_cq = b.pd.context.create_cq(2)?;
        b.qp = b.pd.create_qp(options, &b.send_cq, &b.recv_cq)?;
    }
    connect(&a, &b, depth, oddity)?;
    let (from, to) = (a.pd.region(ROOM)?, b.pd.region(ROOM)?);
    from.write(0, &pattern(ROOM));
    (0..if oddity == 8 { 3 } else { 64 }).try_for_each(|id| match options.srq {
        Some(srq) => srq.post_recv(id, &[to.all()]),
        None => b.qp.post_recv(id, &[to.all()]),
    })?;
    let (window, mut rkey) = (b.pd.alloc_mw(2)?, to.remote(0).rkey);
    if oddity == 12 {
        rkey = window.key_with(1);
        b.run(&SendWr::bind(&window, rkey, to.sge(0..8000), ACCESS_REMOTE))?;
    }
    b.recv_cq.arm_solicited()?;
    for selector in selectors {
        add(&bed, &format!("{selector},nth=1000000,status=general"));
    }
    if captured {
        bed.engine.start_capture(Vec::new(), 64, false);
    }
    for (id, &recipe) in (0..).zip(recipes) {
        a.qp.push_send(&request(recipe, &from, (&to, rkey)).id(id))?;
        if !as_list {
            a.qp.ring_doorbell()?;
            bed.settle();
        }
    }
    a.qp.ring_doorbell()?;
    bed.settle();
    let guests = bed.engine.status(true).guests;
    Ok(Results {
        memory: [from.to_vec(), to.to_vec()].concat(),
        completions: [a.send_cq.drain(), b.recv_cq.drain()],
        counters: guests
            .iter()
            .map(|guest| guest.ports[0].counters.clone())
            .collect(),
        psns: [a.qp.query()?.sq_psn, b.qp.query()?.rq_psn],
        matched: bed
            .engine
            .faults()
            .iter()
            .map(|rule| rule.matched)
            .collect(),
        // A CQ's event comes when its turn ends, so its place among the others is not fixed.
        events: [&a, &b].map(|end| {
            let mut events = events(end.guest());
            events.sort_by_key(|event| event.0 as u16);
            events
        }),
    })
}

fn recipe() -> impl Strategy<Value = Recipe> {
    let length = prop_oneof![8 => 0..64_usize, 4 => 0..10_000_usize, 1 => 0..ROOM - 1024];
    (0..7_usize, [0..64_usize, 0..64], length, 0..8_u8, 0..60_u8)
}

/// Half of the requests have the opcode and the length of the one before.
fn recipes() -> impl Strategy<Value = Vec<Recipe>> {
    prop::collection::vec((recipe(), any::<bool>()), 1..40).prop_map(|drawn| {
        let mut recipes: Vec<Recipe> = Vec::new();
        for (mut recipe, is_alike) in drawn {
            if let Some(last) = recipes.last().filter(|_| is_alike) {
                (recipe.0, recipe.2) = (last.0, last.2);
            }
            recipes.push(recipe);
        }
        recipes
    })
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn lists_hooks_and_the_shortcut_change_no_byte_completion_counter_or_event(
        recipes in recipes(),
        oddity in 0..18_u8,
        selectors in prop::sample::subsequence(&SELECTORS, 0..3),
    ) {
        let run = |depth, as_list, captured| {
            run((&recipes, oddity), depth, as_list, (&selectors, captured)).expect("a run")
        };
        let alone = run(1, false, false);
        prop_assert!(alone == run(1, true, false));
        prop_assert!(alone == run(1, true, true));
        prop_assert!(run(8, true, false) == run(8, true, true));
    }
}
