//! The agents and the built-in administrator. Offsets are those of the specification's chapters 14 and 15.

use crate::support::*;

const SWITCH: u16 = 1;
const PERMISSIVE: u16 = 0xffff;
const GET: u8 = 0x01;
const SET: u8 = 0x02;
const GET_TABLE: u8 = 0x12;
const DELETE: u8 = 0x15;
const NODE: u16 = 0x11;
const PORT_INFO: u16 = 0x15;
const PATH_RECORD: u16 = 0x35;
const MEMBER_RECORD: u16 = 0x38;
const SA: usize = Mad::SA_DATA;

struct Node {
    context: Context,
    smi: MadAgent,
    gsi: MadAgent,
}

impl Node {
    fn port(&self) -> InfinibandPort {
        self.smi.0.qp.port.infiniband().expect("an InfiniBand port")
    }

    #[track_caller]
    fn query(&self, mad: Mad) -> Mad {
        let answers = self.gsi.ask(SWITCH, &mad.0).expect("a send");
        assert_eq!(answers.len(), 1);
        answers[0]
    }
}

fn nodes<const N: usize>(sm: SubnetManager) -> (Testbed, [Node; N]) {
    let (bed, subnet) = (
        Testbed::default(),
        SubnetConfig {
            sm,
            ..Default::default()
        },
    );
    let nodes = std::array::from_fn(|_| {
        let context = bed
            .infiniband_guest(1, &subnet)
            .expect("room in the test bed")
            .open_privileged()
            .expect("room in the test bed");
        let [smi, gsi] =
            [Smi, Gsi].map(|kind| MadAgent::new(&context, kind, 1).expect("room in the test bed"));
        Node { context, smi, gsi }
    });
    (bed, nodes)
}

fn path(from: &Node, dgid: [u8; 16]) -> Mad {
    Mad::query(
        GET,
        PATH_RECORD,
        0x0c,
        &[&[0; 8], &dgid[..], &from.port().gids[0]].concat(),
    )
}

#[test]
fn a_directed_route_reaches_the_switch_and_the_port_behind_it() -> Test {
    let (_bed, [a, b]) = nodes(SubnetManager::External);
    let info = |path| {
        a.smi.ask(
            PERMISSIVE,
            &Mad::new(Mad::SUBNET, GET, NODE, 0).directed(path).0,
        )
    };
    assert_eq!(info(&[1])?[0].0[Mad::SMP_DATA + 2..][..2], [2, 64]);
    assert_eq!(
        info(&[1, 2])?[0].0[Mad::SMP_DATA + 20..][..8],
        b.port().gids[0][8..]
    );
    assert_eq!(info(&[1, 3])?, []);
    Ok(())
}

#[test]
fn only_under_an_external_manager_can_a_guest_set_anothers_lid() -> Test {
    for (sm, lid) in [(SubnetManager::Builtin, 3), (SubnetManager::External, 77)] {
        let (_bed, [a, b]) = nodes(sm);
        let set = (Mad::new(Mad::SUBNET, SET, PORT_INFO, 1).directed(&[1, 2]))
            .with(Mad::SMP_DATA + 16, &[0, 77, 0, 1]);
        let answers = a.smi.ask(PERMISSIVE, &set.0)?;
        assert_eq!(answers.iter().any(|answer| answer.status() == 0), lid == 77);
        assert_eq!(b.port().lid, lid);
    }
    Ok(())
}

#[test]
fn a_path_record_has_both_lids_and_an_unknown_gid_has_none() {
    let (bed, [a, b]) = nodes(SubnetManager::Builtin);
    let found = a.query(path(&a, b.port().gids[0]));
    let fields = [4, SA + 40, SA + 42, SA + 50].map(|offset| found.half_word(offset));
    assert_eq!(fields, [0, b.port().lid, a.port().lid, 0xffff]);
    assert_ne!(a.query(path(&a, [0xfe; 16])).status(), 0);
    assert_eq!(bed.engine.why(false).recent.len(), 1);
}

#[test]
fn a_table_comes_in_segments_as_far_as_the_window_allows() -> Test {
    let (_bed, [a, _others @ ..]) = nodes::<6>(SubnetManager::Builtin);
    let request = Mad::query(GET_TABLE, NODE, 0, &[]);
    let first = a.query(request);
    // Seven records of 112 bytes need four segments, each with a header of 20.
    assert_eq!(
        (first.0[26] & 7, first.half_word(34)),
        (3, 7 * 112 + 4 * 20)
    );
    let more = |received, last| -> Result<Vec<_>> {
        let segments = a
            .gsi
            .ask(SWITCH, &request.acknowledging(received, last).0)?;
        Ok(segments
            .iter()
            .map(|mad| (mad.0[31], mad.0[26] & 7))
            .collect())
    };
    assert_eq!(more(1, 2)?, [(2, 1)]);
    assert_eq!(more(2, 99)?, [(3, 1), (4, 5)]);
    assert_eq!(more(4, 99)?, []);
    // A client that asks again goes on from what it has.
    assert_eq!(a.query(request), first);
    assert_eq!(more(3, 99)?, [(4, 5)]);
    Ok(())
}

#[test]
fn multicast_reaches_a_port_only_while_it_is_a_member() -> Test {
    let (_bed, [a, b]) = nodes(SubnetManager::Builtin);
    let dgid = 0xff12_401b_ffff_0000_0000_0000_ffff_ffff_u128.to_be_bytes();
    let membership = |node: &Node, method| {
        let record = [dgid, node.port().gids[0]].concat();
        let answer =
            node.query(Mad::query(method, MEMBER_RECORD, 0x1_0003, &record).with(SA + 48, &[1]));
        assert_eq!(answer.status(), 0);
        answer.half_word(SA + 36)
    };
    let mlid = membership(&a, SET);
    let (from, to) = (active(&a.context, Ud)?, active(&b.context, Ud)?);
    to.qp.attach_multicast(dgid)?;
    let local = (from.qp.port).address_at(mlid, |path| path.source_path_bits = PATH_GLOBAL);
    let arrives = || {
        stock(&to, 1, 64)?;
        from.run(&hello().to(Address { dgid, ..local }, MULTICAST_QP_NUM, QKEY))?;
        Result::Ok(received(&to, 64).len())
    };
    assert_eq!(arrives()?, 0);
    assert_eq!((membership(&b, SET), arrives()?), (mlid, 1));
    assert_eq!((membership(&b, DELETE), arrives()?), (mlid, 0));
    Ok(())
}

#[test]
fn rules_make_the_administrator_slow_or_silent() -> Test {
    let (bed, [a, b]) = nodes(SubnetManager::Builtin);
    add(&bed, "guest=g0,op=sa,delay=1s");
    add(&bed, "guest=g1,op=sa,action=drop");
    for node in [&a, &b] {
        assert_eq!(node.gsi.ask(SWITCH, &path(node, a.port().gids[0]).0)?, []);
    }
    bed.advance(Duration::from_secs(1));
    assert_eq!([a.gsi.take()?.len(), b.gsi.take()?.len()], [1, 0]);
    Ok(())
}

#[test]
fn a_switch_port_that_a_guest_has_disabled_serves_the_next_guest() -> Test {
    let subnet = SubnetConfig {
        switch_ports: 2,
        ..Default::default()
    };
    let bed = Testbed::default();
    let _stays = bed.infiniband_guest(1, &subnet)?;
    {
        let guest = bed.infiniband_guest(1, &subnet)?;
        let smi = MadAgent::new(&guest.open_privileged()?, Smi, 1)?;
        let port_info = |method| Mad::new(Mad::SUBNET, method, PORT_INFO, 2).directed(&[1]);
        let old = smi.ask(PERMISSIVE, &port_info(GET).0)?[0];
        let disable = (port_info(SET).with(Mad::SMP_DATA, &old.0[Mad::SMP_DATA..][..64]))
            .with(Mad::SMP_DATA + 32, &[0, 0x30]);
        smi.ask(PERMISSIVE, &disable.0)?;
        assert_eq!(guest.port(1)?.infiniband()?.state, 1);
    }
    assert_eq!(
        bed.infiniband_guest(1, &subnet)?
            .port(1)?
            .infiniband()?
            .state,
        4
    );
    Ok(())
}

#[test]
fn a_service_belongs_to_the_port_that_it_names() {
    let (_bed, [a, b]) = nodes(SubnetManager::Builtin);
    let service = Mad::query(SET, 0x31, 0x03, &[&[7; 8], &a.port().gids[0][..]].concat());
    let accepted = [&b, &a, &b].map(|node| node.query(service).status() == 0);
    assert_eq!(accepted, [true, true, false]);
}
