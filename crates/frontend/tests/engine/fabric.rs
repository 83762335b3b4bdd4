//! Who reaches whom: ports, named fabrics, VLANs, RoCE versions and alternate paths.

use crate::support::*;

/// Whether a datagram gets from one endpoint to the other by this address.
fn arrives(from: &Endpoint, to: &Endpoint, address: Address) -> Result<bool> {
    stock(to, 1, 64)?;
    from.run(&hello().to(address, to.qp.number, QKEY))?;
    Ok(!received(to, 64).is_empty())
}

#[test]
fn every_port_of_a_guest_reaches_every_other_and_counts_for_itself() -> Test {
    let context = Testbed::default().guest_with(4, |_| ())?.open()?;
    for (from, to) in [(1, 2), (2, 3), (3, 4), (4, 1)] {
        let a = Endpoint::new(&context, on_port(Rc, from))?;
        let b = Endpoint::new(&context, on_port(Rc, to))?;
        a.qp.connect(&b.qp)?;
        assert_eq!(a.run(&poke(&b))?.port, from);
        assert_eq!(a.qp.port.counter(Counter::TxBytes)?, 4);
        assert_eq!(b.qp.port.counter(Counter::RxBytes)?, 4);
    }
    Ok(())
}

#[test]
fn sibling_port_is_found_by_gid_when_linux_resolves_it_to_the_senders_mac() -> Test {
    let context = Testbed::default().guest_with(2, |_| ())?.open()?;
    let (a, b) = (active(&context, Ud)?, active(&context, on_port(Ud, 2))?);
    let dmac = a.qp.port.info.mac;
    assert!(arrives(
        &a,
        &b,
        Address {
            dmac,
            ..a.qp.port.address_of(&b.qp.port)
        }
    )?);
    // A datagram QP listens on its own port only.
    assert!(!arrives(&a, &b, a.qp.port.address_of(&a.qp.port))?);
    Ok(())
}

#[test]
fn ports_on_different_fabrics_cannot_reach_each_other() -> Test {
    let bed = Testbed::default();
    let guest = || bed.guest_with(2, |config| config.ports[1].fabric = "storage".into());
    let (first, second) = (guest()?.open()?, guest()?.open()?);
    for (context, from, to) in [
        (&second, 1, 1),
        (&second, 2, 2),
        (&second, 1, 2),
        (&first, 2, 1),
    ] {
        let (a, b) = (
            active(&first, on_port(Ud, from))?,
            active(context, on_port(Ud, to))?,
        );
        let address = a.qp.port.address_of(&b.qp.port);
        assert_eq!(arrives(&a, &b, address)?, from == to);
        let dgid = [0xff; 16];
        b.qp.attach_multicast(dgid)?;
        stock(&b, 1, 64)?;
        a.run(&hello().to(Address { dgid, ..address }, MULTICAST_QP_NUM, QKEY))?;
        assert_eq!(received(&b, 64).len(), usize::from(from == to));
    }
    Ok(())
}

#[test]
fn equal_addresses_on_two_vlans_are_kept_apart() -> Test {
    let bed = Testbed::default();
    let member = |host: u8, vlan: u16| {
        let endpoint = active(&bed.guest()?.open()?, Ud)?;
        let gid = std::net::Ipv4Addr::new(192, 0, 2, host)
            .to_ipv6_mapped()
            .octets();
        let port = &endpoint.qp.port;
        port.set_gid(&SetGid {
            gid,
            vlan,
            index: 9,
            ..port.gid_entry(GidKind::Ipv4V2)
        })?;
        Result::Ok((endpoint, gid, vlan))
    };
    let receivers = [member(2, 10)?, member(2, 20)?, member(2, NO_VLAN)?];
    for (a, _, own_vlan) in [member(1, 10)?, member(1, 20)?] {
        for (b, dgid, vlan) in &receivers {
            let address = Address {
                dgid: *dgid,
                sgid_index: 9,
                sl: 5,
                ..a.qp.port.address_of(&b.qp.port)
            };
            stock(b, 1, 64)?;
            a.run(&hello().to(address, b.qp.number, QKEY))?;
            let tags: Vec<_> = b.recv_cq.drain().iter().map(|wc| wc.vlan).collect();
            assert_eq!(
                tags,
                (*vlan == own_vlan).then_some(5 << 13 | vlan).as_slice()
            );
        }
    }
    let dropped = receivers.map(|(b, ..)| b.qp.port.counter(Counter::RxNoGid).unwrap());
    assert_eq!(dropped, [1, 1, 2]);
    Ok(())
}

#[test]
fn port_restricted_to_one_roce_version_drops_and_counts_the_other() -> Test {
    for (protocols, offered, other) in [
        (PROTOCOL_ROCE_V1, GidKind::Ipv4V1, GidKind::Ipv4V2),
        (PROTOCOL_ROCE_V2, GidKind::LinkLocalV2, GidKind::LinkLocalV1),
    ] {
        let bed = Testbed::default();
        let restricted = bed.guest_with(1, |config| config.ports[0].protocols = protocols)?;
        let (a, b) = Endpoint::pair(&bed.guest()?, &restricted, Ud)?;
        let (from, to) = (&a.qp.port, &b.qp.port);
        assert_eq!(refusal(to.set_gid(&to.gid_entry(other))).0, EOPNOTSUPP);
        assert!(arrives(&a, &b, from.address_via(offered, to))?);
        assert!(!arrives(&a, &b, from.address_via(other, to))?);
        assert_eq!(to.counter(Counter::RxNoGid)?, 1);
    }
    Ok(())
}

#[test]
fn connection_works_over_every_kind_of_gid() -> Test {
    let (_bed, a, b) = pair(Rc)?;
    for kind in GidKind::ALL {
        for (qp, peer) in [(&a.qp, &b.qp), (&b.qp, &a.qp)] {
            qp.set_state(State::Reset)?;
            let address = qp.port.address_via(kind, &peer.port);
            qp.towards(peer)
                .with(|qp| qp.address = address)
                .walk_to(State::Rts)?;
        }
        assert_eq!(attempt(&a, &poke(&b)), (Success, Cause::None));
    }
    Ok(())
}

#[test]
fn connection_outlives_an_address_that_goes_and_returns() -> Test {
    let (bed, a, b) = pair(Rc)?;
    let entry = b.qp.port.gid_entry(GidKind::Ipv4V2);
    b.qp.port.set_gid(&SetGid {
        protocol: 0,
        ..entry
    })?;
    a.qp.post_send(&poke(&b))?;
    bed.advance(ACK_TIMEOUT);
    assert_eq!(outcomes(&a.send_cq), []);
    b.qp.port.set_gid(&entry)?;
    bed.advance(ACK_TIMEOUT);
    assert_eq!(outcomes(&a.send_cq), [ok(0)]);
    Ok(())
}

#[test]
fn port_is_reached_by_the_mac_address_that_its_guest_gives_it() -> Test {
    let (_bed, a, b) = pair(Ud)?;
    let dmac = [2, 9, 9, 9, 9, 9];
    b.qp.port.update(|port| port.mac = dmac)?;
    assert!(arrives(
        &a,
        &b,
        Address {
            dmac,
            ..a.qp.port.address_of(&b.qp.port)
        }
    )?);
    Ok(())
}

/// Gives `own` an alternate path from one of its ports to one of the peer's.
fn arm(own: &Endpoint, peer: &Endpoint, (from, to): (u8, u8)) -> Test {
    let attributes = QpAttributes {
        alt_address: own.guest().port(from)?.address_of(&peer.guest().port(to)?),
        alt_timeout: 14,
        migration_state: MigrationState::Rearm as u8,
        ..Default::default()
    };
    own.qp
        .modify(ATTR_ALT_PATH | ATTR_MIGRATION_STATE, &attributes)
}

/// A connection between two guests' first ports, with an alternate path between their second.
fn armed() -> Result<(Testbed, Endpoint, Endpoint)> {
    let bed = Testbed::default();
    let (a, b) = Endpoint::pair(&bed.guest_with(2, |_| ())?, &bed.guest_with(2, |_| ())?, Rc)?;
    arm(&a, &b, (2, 2))?;
    arm(&b, &a, (2, 2))?;
    assert_eq!(a.qp.query()?.migration_state, MigrationState::Armed as u8);
    Ok((bed, a, b))
}

#[track_caller]
fn check_migrated(endpoint: &Endpoint, port: u8) -> Test {
    assert_eq!(
        events(endpoint.guest()),
        [(PathMig, endpoint.qp.handle, Cause::None)]
    );
    let now = endpoint.qp.query()?;
    assert_eq!(
        (now.port, now.migration_state),
        (port, MigrationState::Migrated as u8)
    );
    Ok(())
}

#[test]
fn qp_leaves_a_port_that_goes_down_and_its_peer_follows() -> Test {
    let (_bed, a, b) = armed()?;
    a.qp.port.update(|port| port.flags = 0)?;
    check_migrated(&a, 2)?;
    a.run(&poke(&b))?;
    check_migrated(&b, 2)?;
    b.run(&poke(&a)).map(drop)
}

#[test]
fn requester_migrates_when_its_retries_are_used_up() -> Test {
    let (bed, a, b) = armed()?;
    b.qp.port.update(|port| port.flags = 0)?;
    a.qp.post_send(&poke(&b))?;
    bed.run_for(7 * ACK_TIMEOUT, ACK_TIMEOUT);
    assert_eq!(events(a.guest()), []);
    bed.advance(ACK_TIMEOUT);
    assert_eq!(outcomes(&a.send_cq), [ok(0)]);
    check_migrated(&a, 2)
}

#[test]
fn program_migrates_by_command_and_can_arm_again_to_go_back() -> Test {
    let (_bed, a, b) = armed()?;
    for (port, next) in [(2, 1), (1, 2)] {
        a.qp.modify(ATTR_MIGRATION_STATE, &QpAttributes::default())?;
        a.run(&poke(&b))?;
        check_migrated(&a, port)?;
        check_migrated(&b, port)?;
        arm(&a, &b, (next, next))?;
        arm(&b, &a, (next, next))?;
    }
    Ok(())
}

#[test]
fn migration_to_a_path_that_the_peer_lacks_is_reported_there_and_times_out() -> Test {
    let (bed, a, b) = armed()?;
    arm(&b, &a, (1, 2))?;
    a.qp.modify(ATTR_MIGRATION_STATE, &QpAttributes::default())?;
    a.qp.post_send(&poke(&b))?;
    assert_eq!(
        events(b.guest()),
        [(PathMigErr, b.qp.handle, Cause::WrongPeer)]
    );
    bed.run_for(8 * ACK_TIMEOUT, ACK_TIMEOUT);
    assert_eq!(outcomes(&a.send_cq), [(0, RetryExcErr, Cause::WrongPeer)]);
    Ok(())
}

#[test]
fn traffic_to_a_sibling_port_names_that_port_everywhere() -> Test {
    let bed = Testbed::default();
    let context = bed.guest_with(2, |_| ())?.open()?;
    let (a, b) = (
        Endpoint::new(&context, Rc)?,
        Endpoint::new(&context, on_port(Rc, 2))?,
    );
    for (from, to) in [(&a, &b), (&b, &a)] {
        // As Linux resolves it.
        let own_mac = |qp: &mut QpAttributes| qp.address.dmac = from.qp.port.info.mac;
        from.qp.towards(&to.qp).with(own_mac).walk_to(State::Rts)?;
    }
    let qps = &bed.engine.status(false).guests[0].qps;
    let ports = Vec::from_iter(
        qps.iter()
            .map(|qp| qp.peer.as_ref().and_then(|peer| peer.port)),
    );
    assert_eq!(ports, [Some(2), Some(1)]);

    let filter = "guest=g0,port=2".parse().expect("a valid filter");
    let tap = bed.engine.start_capture(vec![filter], 0, false);
    add(&bed, "guest=g0,port=1,op=recv,status=general");
    add(&bed, "guest=g0,port=2,op=recv,status=local-length");
    stock(&b, 1, 8)?;
    assert_eq!(attempt(&a, &hello()).0, RemInvReqErr);
    let why = bed.engine.why(false).recent;
    assert_eq!(
        why.iter().find_map(|finding| finding.peer.as_ref()?.port),
        Some(2)
    );

    let mut capture = Vec::new();
    tap.take(&mut capture);
    let [first, second] = [&a, &b].map(|end| end.qp.port.info.mac);
    for macs in [[second, first], [first, second]] {
        assert!(
            capture
                .windows(12)
                .any(|bytes| bytes == macs.as_flattened())
        );
    }
    Ok(())
}

#[test]
fn a_bonds_address_moves_to_the_port_that_is_up_or_that_sent_last() -> Test {
    let bed = Testbed::default();
    let (bonded, a) = (
        bed.guest_with(2, |_| ())?.open()?,
        active(&bed.guest()?.open()?, Ud)?,
    );
    let (first, second) = (active(&bonded, Ud)?, active(&bonded, on_port(Ud, 2))?);
    let (bond, backup) = (&first.qp.port, &second.qp.port);
    backup.update(|port| port.mac = bond.info.mac)?;
    backup.set_gid(&SetGid {
        port: 2,
        ..bond.gid_entry(GidKind::Ipv4V2)
    })?;
    let reached = || -> Result<_> {
        let address = a.qp.port.address_of(bond);
        Ok([
            arrives(&a, &first, address)?,
            arrives(&a, &second, address)?,
        ])
    };
    assert_eq!(reached()?, [true, false]);
    bed.engine
        .set_link("g0", 1, false)
        .expect("the port exists");
    assert_eq!(reached()?, [false, true]);
    bed.engine.set_link("g0", 1, true).expect("the port exists");
    for (speaker, expected) in [(&second, [false, true]), (&first, [true, false])] {
        speaker.run(&hello().between(&speaker.qp, &a.qp))?;
        assert_eq!(reached()?, expected);
    }
    bond.update(|port| port.flags = 0)?;
    assert_eq!(reached()?, [false, true]);
    Ok(())
}

#[test]
fn a_virtual_address_moves_between_guests_and_a_permanent_one_does_not() -> Test {
    let bed = Testbed::default();
    let station = || active(&bed.guest()?.open()?, Ud);
    let (a, b, c) = (station()?, station()?, station()?);
    let shared = b.qp.port.gid_entry(GidKind::Ipv4V2);
    for (mac, moves) in [([0, 0, 0x5e, 0, 1, 7], true), (b.qp.port.info.mac, false)] {
        for holder in [&b, &c] {
            holder.qp.port.set_gid(&SetGid { mac, ..shared })?;
        }
        let address = Address {
            dmac: mac,
            ..a.qp.port.address_of(&b.qp.port)
        };
        for (speaker, at_c) in [(&c, moves), (&b, false), (&c, moves)] {
            speaker.run(&hello().between(&speaker.qp, &a.qp))?;
            assert!(arrives(&a, if at_c { &c } else { &b }, address)?, "{mac:?}");
        }
    }
    Ok(())
}
