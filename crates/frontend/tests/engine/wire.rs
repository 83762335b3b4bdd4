//! Packets between the guests of one daemon: with `--wire`, for a sniffer, and through a router.

use crate::roce::*;
use crate::support::*;

fn wired(change: impl Fn(&mut QpAttributes)) -> Result<(Testbed, Endpoint, Endpoint)> {
    let mut bed = Testbed::default();
    bed.wire = true;
    let (a, b) = Endpoint::pair_with(&bed.guest()?, &bed.guest()?, Rc, |qp| {
        (qp.path_mtu, qp.sq_psn, qp.rq_psn) = (3, 0, 0);
        change(qp);
    })?;
    Ok((bed, a, b))
}

/// The frames in what a capture has gathered.
fn captured(tap: &vrdma_backend::engine::Tap) -> Vec<Vec<u8>> {
    let mut blocks = Vec::new();
    tap.take(&mut blocks);
    let mut reader = pcap_file::pcapng::PcapNgReader::new(&blocks[..]).expect("pcapng");
    let packets =
        std::iter::from_fn(|| Some(reader.next_block()?.expect("a block").0.into_owned()));
    (packets.filter_map(|block| Some(block.into_enhanced_packet()?.data.into_owned()))).collect()
}

/// The PSNs of the requests that are captured for a SEND of four packets under a rule.
fn struck(rule: &str) -> Result<(Vec<u32>, Endpoint)> {
    let (bed, a, b) = wired(|_| ())?;
    let tap = bed.engine.start_capture(Vec::new(), 0, true);
    add(&bed, rule);
    stock(&b, 2, 4096)?;
    a.mr.write(0, &pattern(4000));
    a.qp.post_send(&SendWr::send(a.mr.sge(0..4000)))?;
    bed.run_for(2 * ACK_TIMEOUT, ACK_TIMEOUT / 64);
    assert_eq!(
        (outcomes(&a.send_cq), received(&b, 4096)),
        (vec![ok(0)], vec![pattern(4000)]),
        "{rule}"
    );
    let frames = captured(&tap);
    let requests = frames.iter().filter(|it| opcode(it) != ACKNOWLEDGE);
    Ok((requests.map(|it| psn(it)).collect(), b))
}

#[test]
fn rules_strike_single_packets_and_the_capture_shows_what_was_sent() -> Test {
    for (rule, psns, counter) in [
        (
            "request,nth=2,action=drop",
            &[0, 1, 2, 3, 1, 2, 3][..],
            Counter::RxOutOfSequence,
        ),
        (
            "request,nth=2,action=corrupt,byte=20",
            &[0, 1, 2, 3, 1, 2, 3],
            Counter::RxBadIcrc,
        ),
        (
            "request,nth=2,action=duplicate",
            &[0, 1, 1, 2, 3],
            Counter::RxDuplicates,
        ),
        (
            "request,nth=2,action=reorder",
            &[0, 2, 1, 3, 2, 3],
            Counter::RxOutOfSequence,
        ),
        (
            "request,nth=4,action=reorder",
            &[0, 1, 2, 3],
            Counter::RxSends,
        ),
        (
            "response,nth=1,action=drop",
            &[0, 1, 2, 3, 0],
            Counter::RxDuplicates,
        ),
    ] {
        let (found, b) = struck(&format!("packet={rule}"))?;
        assert_eq!(found, psns, "{rule}");
        assert!(b.qp.port.counter(counter)? > 0, "{rule}");
    }
    Ok(())
}

#[test]
fn packets_that_a_rule_always_loses_fail_the_request_with_that_rule() -> Test {
    let (bed, a, b) = wired(|qp| qp.retry_count = 1)?;
    add(&bed, "packet=request,op=write,action=drop");
    a.qp.post_send(&poke(&b))?;
    bed.run_for(2 * ACK_TIMEOUT, ACK_TIMEOUT);
    assert_eq!(outcomes(&a.send_cq), [(0, RetryExcErr, Cause::Injected)]);
    Ok(())
}

#[test]
fn packets_lose_no_cause_and_no_rule_for_whole_requests() -> Test {
    let (bed, a, b) = wired(|qp| qp.rq_psn = 0xff_fff0)?;
    a.qp.post_send(&poke(&b))?;
    bed.run_for(8 * ACK_TIMEOUT, ACK_TIMEOUT);
    assert_eq!(outcomes(&a.send_cq), [(0, RetryExcErr, Cause::Psn)]);

    let (_bed, a, b) = wired(|_| ())?;
    let beyond = SendWr::write(a.mr.all(), b.mr.remote(1));
    assert_eq!(attempt(&a, &beyond), (RemAccessErr, Cause::OutOfBounds));

    let (bed, a, b) = wired(|_| ())?;
    add(&bed, "op=write,nth=2,status=remote-access");
    post_list(&a, &[poke(&b), poke(&b)])?;
    assert_eq!(
        outcomes(&a.send_cq),
        [ok(0), (1, RemAccessErr, Cause::Injected)]
    );
    assert_eq!(
        events(b.guest()),
        [(QpAccessErr, b.qp.handle, Cause::Injected)]
    );
    Ok(())
}

#[test]
fn a_rate_holds_for_packets() -> Test {
    let (bed, a, b) = wired(|_| ())?;
    let (from, to) = (a.pd.region(MIB)?, b.pd.region(MIB)?);
    add(&bed, "rate=10M");
    a.qp.post_send(&SendWr::write(from.all(), to.remote(0)))?;
    let millisecond = Duration::from_millis(1);
    bed.run_for(95 * millisecond, millisecond);
    assert_eq!(outcomes(&a.send_cq), []);
    bed.run_for(10 * millisecond, millisecond);
    assert_eq!(outcomes(&a.send_cq), [ok(0)]);
    Ok(())
}

#[test]
fn a_large_send_that_loses_packets_arrives_as_the_same_pieces() -> Test {
    let header = crate::packets::Headers::default().frame(&[]);
    let pieces = |rule: Option<&str>| -> Result<Vec<Vec<u8>>> {
        let mut bed = Testbed::default();
        bed.wire = rule.is_some();
        let options = QpOptions {
            max_tso_header: 64,
            ..Rc.into()
        };
        let (a, b) =
            Endpoint::pair_with(&bed.guest()?, &bed.guest()?, options, |qp| qp.path_mtu = 2)?;
        rule.map(|rule| add(&bed, rule));
        stock(&b, 16, 2048)?;
        a.mr.write(0, &pattern(20_000));
        a.qp.post_send(&SendWr::tso(&header, a.mr.sge(0..20_000), 1400))?;
        bed.run_for(40 * ACK_TIMEOUT, ACK_TIMEOUT);
        assert_eq!(outcomes(&a.send_cq), [ok(0)]);
        Ok(received(&b, 2048))
    };
    let whole = pieces(None)?;
    assert!(whole.len() == 15 && whole == pieces(Some("packet=any,every=11,action=drop"))?);
    Ok(())
}

/// A raw packet QP with a rule of this kind, and receives for 32 frames.
fn listener(context: &Context, kind: FlowKind) -> Result<(Endpoint, u32)> {
    let endpoint = active(context, RawPacket)?;
    stock(&endpoint, 32, 2048)?;
    let flow = endpoint.qp.create_flow(kind, |_| ())?;
    Ok((endpoint, flow))
}

#[test]
fn a_sniffer_on_either_port_sees_both_directions_for_as_long_as_it_is_there() -> Test {
    for side in 0..2 {
        let (_bed, a, b) = pair(Rc)?;
        a.run(&poke(&b))?;
        let (sniffer, flow) = listener(&[&a, &b][side].guest().open()?, FlowKind::Sniffer)?;
        a.run(&poke(&b))?;
        let psn = a.qp.number + 1;
        assert_eq!(
            summary(&received(&sniffer, 2048)),
            [(WRITE_ONLY, psn), (ACKNOWLEDGE, psn)]
        );
        sniffer.qp.destroy_flow(flow)?;
        a.run(&poke(&b))?;
        let (sniffer, _) = listener(&[&a, &b][side].guest().open()?, FlowKind::Sniffer)?;
        b.run(&poke(&a))?;
        a.run(&poke(&b))?;
        assert_eq!(received(&sniffer, 2048).len(), 4);
    }
    Ok(())
}

#[test]
fn only_a_sniffer_sees_the_packets_that_the_adapter_takes() -> Test {
    let (_bed, a, b) = wired(|_| ())?;
    let (others, _) = listener(&b.guest().open()?, FlowKind::AllDefault)?;
    a.run(&poke(&b))?;
    assert!(received(&others, 2048).is_empty());
    Ok(())
}

#[test]
fn packets_for_another_address_go_to_the_interface_which_can_route_them() -> Test {
    let bed = Testbed::default();
    let [a, b] = [0, 1].map(|_| Endpoint::new(&bed.guest()?.open()?, Rc));
    let (a, b) = (a?, b?);
    let (router, _) = listener(&bed.guest()?.open_privileged()?, FlowKind::Interface)?;
    let gateway = router.qp.port.info.mac;
    for (from, to) in [(&a, &b), (&b, &a)] {
        let connection = from.qp.towards(&to.qp).with(|qp| qp.address.dmac = gateway);
        connection.walk_to(State::Rts)?;
    }
    a.qp.post_send(&poke(&b))?;
    for next_hop in [&b, &a] {
        let mut frame = received(&router, 2048).remove(0);
        frame[..12].copy_from_slice([next_hop.qp.port.info.mac, gateway].as_flattened());
        frame[TTL] -= 1;
        let place = Endpoint::REGION_BYTES - 2048;
        router.mr.write(place, &frame);
        router.run(&SendWr::send(router.mr.sge(place..place + frame.len())).flags(SEND_IP_CSUM))?;
    }
    assert_eq!(
        (outcomes(&a.send_cq), b.mr.read(0..4)),
        (vec![ok(0)], b"poke".into())
    );

    a.qp.post_send(&poke(&b))?;
    bed.run_for(8 * ACK_TIMEOUT, ACK_TIMEOUT);
    assert_eq!(
        outcomes(&a.send_cq),
        [(0, RetryExcErr, Cause::NoDestinationGid)]
    );
    let why = bed.engine.why(false).to_string();
    assert!(why.contains("as a router brought no answer"), "{why}");
    Ok(())
}

#[test]
fn a_thousand_busy_qps_lose_no_packet_within_the_daemon() -> Test {
    let (bed, a, b) = wired(|_| ())?;
    let cq = a.pd.context.create_cq(1000)?;
    let options = QpOptions {
        max_send_wr: 1,
        max_recv_wr: 1,
        ..Rc.into()
    };
    for _ in 0..1000 {
        let qp = a.pd.create_qp(options, &cq, &cq)?;
        qp.connect(&b.pd.create_qp(options, &b.send_cq, &b.recv_cq)?)?;
        qp.push_send(&SendWr::write(a.mr.sge(0..16_384), b.mr.remote(0)))?;
        qp.ring_doorbell()?;
    }
    bed.run_for(Duration::from_millis(50), Duration::from_millis(1));
    assert!(outcomes(&cq) == [ok(0); 1000]);
    assert_eq!(a.qp.port.counter(Counter::TxRetransmitted)?, 0);
    Ok(())
}

#[test]
fn one_long_read_needs_the_resources_for_one() -> Test {
    let (_bed, a, b) = wired(|qp| (qp.max_rd_atomic, qp.max_dest_rd_atomic) = (16, 1))?;
    let (here, there) = (a.pd.region(300_000)?, b.pd.region(300_000)?);
    there.write(0, &pattern(300_000));
    let read = SendWr::read(here.all(), there.remote(0));
    assert_eq!(attempt(&a, &read), (Success, Cause::None));
    assert_eq!(here.read(0..300_000), pattern(300_000));
    Ok(())
}

#[test]
fn a_large_send_whose_piece_is_too_long_for_the_receive_is_refused_as_without_packets() -> Test {
    let header = crate::packets::Headers::default().frame(&[]);
    let mut bed = Testbed::default();
    bed.wire = true;
    let options = QpOptions {
        max_tso_header: 64,
        ..Rc.into()
    };
    let (a, b) = Endpoint::pair_with(&bed.guest()?, &bed.guest()?, options, |qp| qp.path_mtu = 2)?;
    stock(&b, 1, 1000)?;
    let request = SendWr::tso(&header, a.mr.sge(0..2000), 1400);
    assert_eq!(
        attempt(&a, &request),
        (RemInvReqErr, Cause::ReceiveTooSmall)
    );
    Ok(())
}

#[test]
fn a_device_that_fails_with_a_full_inbox_fails_its_peers_on_time() -> Test {
    let (bed, a, b) = wired(|_| ())?;
    add(
        &bed,
        &format!("guest={},op=write,action=fatal", b.guest().name()),
    );
    let (cq, mut qps) = (a.pd.context.create_cq(64)?, Vec::new());
    for _ in 0..64 {
        let qp = a.pd.create_qp(Rc, &cq, &cq)?;
        qp.connect(&b.pd.create_qp(Rc, &b.send_cq, &b.recv_cq)?)?;
        qp.push_send(&SendWr::write(a.mr.all(), b.mr.remote(0)))?;
        qps.push(qp);
    }
    b.qp.push_send(&poke(&a))?;
    qps.iter().try_for_each(Qp::ring_doorbell)?;
    b.qp.ring_doorbell()?;
    bed.run_for(12 * ACK_TIMEOUT, ACK_TIMEOUT / 8);
    assert_eq!(outcomes(&cq).len(), 64);
    Ok(())
}
