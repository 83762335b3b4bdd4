//! Traffic on InfiniBand ports: LIDs, P_Keys, the GRH, and faults.

use vrdma_backend::engine::{Member, Partition};

use crate::support::*;

fn subnet(change: impl FnOnce(&mut SubnetConfig)) -> SubnetConfig {
    let mut subnet = SubnetConfig::default();
    change(&mut subnet);
    subnet
}

fn guests(subnet: &SubnetConfig) -> Result<(Testbed, Guest, Guest)> {
    let bed = Testbed::default();
    let (first, second) = (
        bed.infiniband_guest(1, subnet)?,
        bed.infiniband_guest(1, subnet)?,
    );
    Ok((bed, first, second))
}

/// How a WRITE ends after all its retries.
fn outcome(bed: &Testbed, from: &Endpoint, to: &Endpoint) -> Result<(WcStatus, Cause)> {
    from.qp.post_send(&poke(to))?;
    bed.run_for(10 * ACK_TIMEOUT, ACK_TIMEOUT);
    let (_, status, cause) = outcomes(&from.send_cq)[0];
    Ok((status, cause))
}

#[test]
fn every_transport_carries_a_message_between_guests_ports_and_within_a_port() -> Test {
    let (bed, subnet) = (Testbed::default(), SubnetConfig::default());
    let near = bed.infiniband_guest(2, &subnet)?.open()?;
    let far = bed.infiniband_guest(1, &subnet)?.open()?;
    for qp_type in [Rc, Uc, Ud] {
        for (context, port) in [(&far, 1), (&near, 1), (&near, 2)] {
            let a = Endpoint::new(&near, qp_type)?;
            let b = Endpoint::new(context, on_port(qp_type, port))?;
            a.qp.connect(&b.qp)?;
            stock(&b, 1, 64)?;
            a.run(&hello().between(&a.qp, &b.qp))?;
            assert!(received(&b, 64)[0].ends_with(b"hello"));
        }
    }
    Ok(())
}

#[test]
fn a_full_switch_is_active_at_once_and_one_more_port_stays_down() -> Test {
    let (bed, subnet) = (Testbed::default(), subnet(|subnet| subnet.lmc = 2));
    let guests: Vec<_> = (0..17)
        .map(|_| bed.infiniband_guest(4, &subnet).unwrap())
        .collect();
    let ports = (guests.iter()).flat_map(|guest| (1..=4).map(|number| guest.port(number)));
    let ports = ports
        .map(|port| port?.infiniband())
        .collect::<Result<Vec<_>>>()?;
    for (index, port) in (2..).zip(&ports[..64]) {
        assert_eq!((port.state, port.lid, port.sm_lid), (4, 4 * index, 1));
    }
    assert!(ports[64..].iter().all(|port| port.state == 1));
    Ok(())
}

#[test]
fn a_port_has_all_the_lids_of_its_lmc_and_no_other() -> Test {
    let (_bed, first, second) = guests(&subnet(|subnet| subnet.lmc = 2))?;
    let (a, b) = (active(&first.open()?, Ud)?, active(&second.open()?, Ud)?);
    let lid = b.qp.port.infiniband()?.lid;
    for offset in 0..5 {
        stock(&b, 1, 64)?;
        let address = a.qp.port.address_at(lid + offset, |_| ());
        a.run(&hello().to(address, b.qp.number, QKEY))?;
        assert_eq!(received(&b, 64).len(), usize::from(offset < 4));
    }
    Ok(())
}

#[test]
fn a_grh_arrives_with_both_gids_and_must_name_the_receiver() -> Test {
    let (_bed, first, second) = guests(&SubnetConfig::default())?;
    let (a, b) = (active(&first.open()?, Ud)?, active(&second.open()?, Ud)?);
    let (near, far) = (a.qp.port.infiniband()?, b.qp.port.infiniband()?);
    let local = (a.qp.port).address_at(far.lid, |path| path.source_path_bits = PATH_GLOBAL);
    stock(&b, 2, 64)?;
    for dgid in [near.gids[0], far.gids[0]] {
        a.run(&hello().to(Address { dgid, ..local }, b.qp.number, QKEY))?;
    }
    let [message] = &received(&b, 64)[..] else {
        panic!("one datagram was due");
    };
    assert_eq!((message[0] >> 4, message[6]), (6, 0x1b));
    assert_eq!(message[8..GRH], [near.gids[0], far.gids[0]].concat());
    Ok(())
}

#[test]
fn a_connection_needs_one_partition_and_a_full_member() -> Test {
    let member = |guest: Option<&str>| Member {
        guest: guest.map(Into::into),
        port: None,
    };
    let partition = |pkey, full| Partition {
        pkey,
        full,
        limited: vec![member(None)],
    };
    let partitions = vec![
        partition(0x10, vec![member(Some("g0"))]),
        partition(0x20, vec![]),
    ];
    let (bed, first, second) = guests(&subnet(|subnet| subnet.partitions = partitions))?;
    let refused = (RetryExcErr, Cause::Pkey);
    for (indices, expected) in [
        ([1, 1], (Success, Cause::None)),
        ([2, 2], refused),
        ([0, 1], refused),
    ] {
        let (a, b) = (
            Endpoint::new(&first.open()?, Rc)?,
            Endpoint::new(&second.open()?, Rc)?,
        );
        for (path, index) in [a.qp.towards(&b.qp), b.qp.towards(&a.qp)]
            .into_iter()
            .zip(indices)
        {
            path.with(|qp| qp.pkey_index = index).walk_to(State::Rts)?;
        }
        assert_eq!(outcome(&bed, &a, &b)?, expected);
        assert_eq!(b.mr.read(0..4) == b"poke", expected.0 == Success);
    }
    assert!(second.port(1)?.counter(Counter::RxBadPkey)? >= 2);
    Ok(())
}

#[test]
fn a_wrong_lid_at_either_end_breaks_a_connection() -> Test {
    let (bed, first, second) = guests(&SubnetConfig::default())?;
    for (side, cause) in [(0, Cause::NoRoute), (1, Cause::WrongPeer)] {
        let (a, b) = (
            Endpoint::new(&first.open()?, Rc)?,
            Endpoint::new(&second.open()?, Rc)?,
        );
        let mut paths = [a.qp.towards(&b.qp), b.qp.towards(&a.qp)];
        paths[side].attributes.address = a.qp.port.address_at(77, |_| ());
        paths.iter().try_for_each(|path| path.walk_to(State::Rts))?;
        assert_eq!(outcome(&bed, &a, &b)?, (RetryExcErr, cause));
    }
    Ok(())
}

#[test]
fn a_changed_lid_breaks_old_connections_and_serves_new_ones() -> Test {
    let (bed, first, second) = guests(&SubnetConfig::default())?;
    let (a, b) = Endpoint::pair(&first, &second, Rc)?;
    let old = b.qp.port.infiniband()?.lid;
    add(&bed, "guest=g1,action=lid-change");
    bed.settle();
    assert_ne!(b.qp.port.infiniband()?.lid, old);
    assert_eq!(outcome(&bed, &a, &b)?, (RetryExcErr, Cause::NoRoute));
    let (a, b) = Endpoint::pair(&first, &second, Rc)?;
    a.run(&poke(&b)).map(drop)
}

#[test]
fn traffic_outlasts_a_manager_that_restarts() -> Test {
    let (bed, first, second) = guests(&SubnetConfig::default())?;
    let (a, b) = Endpoint::pair(&first, &second, Rc)?;
    let asked = || a.qp.port.infiniband().map(|port| port.reregistrations);
    let before = asked()?;
    add(&bed, "action=sm-restart,for=1s");
    a.run(&poke(&b))?;
    assert_eq!(asked()?, before);
    bed.advance(Duration::from_secs(1));
    assert_eq!(asked()?, before + 1);
    Ok(())
}

#[test]
fn without_a_manager_ports_stay_in_init_and_why_says_so() -> Test {
    let (bed, first, _second) = guests(&subnet(|subnet| subnet.sm = SubnetManager::External))?;
    let port = first.port(1)?.infiniband()?;
    assert_eq!((port.state, port.lid), (2, 0));
    let said = format!("{:?}", bed.engine.why(false));
    assert!(
        said.contains("g0 port 1: is in INIT: no subnet manager runs"),
        "{said}"
    );
    Ok(())
}

#[test]
fn each_link_layer_refuses_the_qps_of_the_other() -> Test {
    let (bed, guest, _) = guests(&SubnetConfig::default())?;
    let raw = Endpoint::new(&guest.open_privileged()?, RawPacket);
    assert_eq!(refusal(raw.and_then(|raw| raw.qp.activate())).0, EOPNOTSUPP);
    assert_eq!(
        refusal(Endpoint::new(&bed.guest()?.open_privileged()?, Smi)).0,
        EOPNOTSUPP
    );
    assert_eq!(refusal(Endpoint::new(&guest.open()?, Smi)).0, EPERM);
    Ok(())
}

#[test]
fn a_driver_from_before_infiniband_is_refused_only_by_such_a_port() -> Test {
    let (bed, guest, _) = guests(&SubnetConfig::default())?;
    let hello = Hello {
        magic: MAGIC,
        min_version: 1,
        max_version: ABI_VERSION_INFINIBAND - 1,
    };
    let greet = |guest: &Guest| guest.command::<DeviceInfo>(Command::Hello, 0, &hello);
    assert!(greet(&guest).is_err());
    greet(&bed.guest()?).map(drop)
}

#[test]
fn a_peer_follows_a_migration_between_two_lids_of_one_port_and_only_once() -> Test {
    let (_bed, first, second) = guests(&subnet(|subnet| subnet.lmc = 1))?;
    let (a, b) = Endpoint::pair(&first, &second, Rc)?;
    let arm = |own: &Endpoint, peer: &Endpoint, bits: u8| {
        let dlid = peer.qp.port.infiniband()?.lid + u16::from(bits);
        let attributes = QpAttributes {
            alt_address: own
                .qp
                .port
                .address_at(dlid, |path| path.source_path_bits = bits),
            migration_state: MigrationState::Rearm as u8,
            ..Default::default()
        };
        (own.qp).modify(ATTR_ALT_PATH | ATTR_MIGRATION_STATE, &attributes)
    };
    let migrations = || {
        events(&second)
            .iter()
            .filter(|event| event.0 == PathMig)
            .count()
    };
    arm(&a, &b, 1)?;
    arm(&b, &a, 1)?;
    (a.qp).modify(ATTR_MIGRATION_STATE, &QpAttributes::default())?;
    a.run(&poke(&b))?;
    assert_eq!(migrations(), 1);
    arm(&b, &a, 0)?;
    a.run(&poke(&b))?;
    assert_eq!(migrations(), 0);
    Ok(())
}
