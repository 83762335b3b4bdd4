//! The transport as packets, between two engines whose frames the test carries.

use vrdma_backend::engine::Profile;
use vrdma_frontend::transport::Hosts;

use crate::roce::{self, *};
use crate::support::*;

/// An RC or UC pair across the uplink, with a path MTU of 1024 and PSNs that start at 0.
fn remote_pair(
    (kind, profile): (QpType, Profile),
    change: impl Fn(&mut QpAttributes),
) -> Result<(Hosts, Endpoint, Endpoint)> {
    let hosts = Hosts::default();
    let [g0, g1] = (hosts.beds.each_ref()).map(|bed| bed.guest_with(1, |it| it.profile = profile));
    let (a, b) = Endpoint::pair_with(&g0?, &g1?, kind, |qp| {
        (qp.path_mtu, qp.sq_psn, qp.rq_psn) = (3, 0, 0);
        (qp.max_rd_atomic, qp.max_dest_rd_atomic) = (4, 4);
        change(qp);
    })?;
    Ok((hosts, a, b))
}

fn reliable() -> Result<(Hosts, Endpoint, Endpoint)> {
    remote_pair((Rc, Profile::Strict), |_| ())
}

/// What a testbed has sent by now.
fn sent(hosts: &Hosts, from: usize) -> Vec<Vec<u8>> {
    hosts.beds[from].settle();
    hosts.cables[from].take()
}

/// Gives a testbed frames, and returns what it sends then.
fn exchange(hosts: &mut Hosts, with: usize, frames: &[Vec<u8>]) -> Vec<Vec<u8>> {
    hosts.cables[with].give(frames);
    sent(hosts, with)
}

fn count(endpoint: &Endpoint, counter: Counter) -> u64 {
    endpoint.qp.port.counter(counter).expect("a counter")
}

fn why(bed: &Testbed) -> String {
    bed.engine.why(false).to_string()
}

#[test]
fn a_message_is_cut_at_the_path_mtu_with_a_right_icrc_and_one_ack_ends_several() -> Test {
    let (mut hosts, a, b) = reliable()?;
    stock(&b, 2, 4096)?;
    a.mr.write(0, &pattern(2501));
    post_list(&a, &[SendWr::send(a.mr.sge(0..2501)), hello()])?;
    let requests = sent(&hosts, 0);
    let expected = [
        (SEND_FIRST, 0),
        (SEND_MIDDLE, 1),
        (SEND_LAST, 2),
        (SEND_ONLY, 3),
    ];
    assert_eq!(summary(&requests), expected);
    for frame in &requests {
        let mut sealed = frame.clone();
        seal(&mut sealed);
        assert_eq!(&sealed, frame);
    }
    let lengths: Vec<_> = requests.iter().map(|it| it.len() - BODY - 4).collect();
    assert_eq!(lengths, [1024, 1024, 456, 8]);
    let acks = exchange(&mut hosts, 1, &requests);
    assert_eq!(summary(&acks), [(ACKNOWLEDGE, 3)]);
    assert_eq!(acks[0][BODY..BODY + 4], [0x1f, 0, 0, 2]);
    assert_eq!(outcomes(&a.send_cq), []);
    assert!(exchange(&mut hosts, 0, &acks).is_empty());
    assert_eq!(outcomes(&a.send_cq), [ok(0), ok(1)]);
    assert_eq!(received(&b, 4096), [pattern(2501), b"hello".into()]);
    Ok(())
}

#[test]
fn at_most_128_packets_are_unacknowledged_and_each_half_asks_for_an_ack() -> Test {
    let (mut hosts, a, b) = reliable()?;
    let (from, to) = (a.pd.region(MIB)?, b.pd.region(MIB)?);
    a.qp.post_send(&SendWr::write(from.all(), to.remote(0)))?;
    let window = sent(&hosts, 0);
    let asking = window.iter().filter(|frame| wants_ack(frame));
    assert_eq!(window.len(), 128);
    assert_eq!(asking.map(|it| psn(it)).collect::<Vec<_>>(), [63, 127]);
    let ack = exchange(&mut hosts, 1, &window[..64]);
    let more = exchange(&mut hosts, 0, &ack);
    assert_eq!((more.len(), psn(&more[0])), (64, 128));
    Ok(())
}

#[test]
fn a_gap_gets_one_nak_and_the_requester_goes_back_to_it() -> Test {
    let (mut hosts, a, b) = reliable()?;
    stock(&b, 1, 8192)?;
    a.mr.write(0, &pattern(5000));
    a.qp.post_send(&SendWr::send(a.mr.sge(0..5000)))?;
    let mut requests = sent(&hosts, 0);
    requests.remove(1);
    let nak = exchange(&mut hosts, 1, &requests[..2]);
    assert_eq!(
        (summary(&nak), nak[0][BODY]),
        (vec![(ACKNOWLEDGE, 1)], SEQUENCE_NAK)
    );
    assert!(exchange(&mut hosts, 1, &requests[2..]).is_empty());
    let again = exchange(&mut hosts, 0, &[nak[0].clone(), nak[0].clone()]);
    assert_eq!(
        again.iter().map(|it| psn(it)).collect::<Vec<_>>(),
        [1, 2, 3, 4]
    );
    hosts.cables[1].give(&again);
    hosts.carry();
    assert_eq!(
        (outcomes(&a.send_cq), received(&b, 8192)),
        (vec![ok(0)], vec![pattern(5000)])
    );
    assert_eq!(count(&a, Counter::TxRetransmitted), 4);
    assert_eq!(count(&b, Counter::RxOutOfSequence), 3);
    assert_eq!(why(&hosts.beds[1]), "");
    Ok(())
}

#[test]
fn duplicates_are_answered_and_only_a_read_is_executed_again() -> Test {
    let (mut hosts, a, b) = reliable()?;
    stock(&b, 2, 64)?;
    let word_at = b.mr.remote(1024);
    let add = SendWr::fetch_add(a.mr.sge(0..8), word_at, 5);
    post_list(&a, &[hello(), add, SendWr::read(a.mr.sge(8..16), word_at)])?;
    let requests = sent(&hosts, 0);
    assert_eq!(
        summary(&requests),
        [(SEND_ONLY, 0), (FETCH_ADD, 1), (READ_REQUEST, 2)]
    );
    let first = exchange(&mut hosts, 1, &requests);
    assert_eq!(
        summary(&first),
        [(ACKNOWLEDGE, 0), (ATOMIC_ACKNOWLEDGE, 1), (READ_ONLY, 2)]
    );
    b.mr.write(1024, &7_u64.to_ne_bytes());
    let again = [0, 1, 2].map(|n| exchange(&mut hosts, 1, &requests[n..=n]).remove(0));
    assert_eq!(
        summary(&again),
        [(ACKNOWLEDGE, 2), (ATOMIC_ACKNOWLEDGE, 1), (READ_ONLY, 2)]
    );
    assert_eq!(again[1][BODY + 4..BODY + 12], [0; 8]);
    assert_eq!(again[2][BODY + 4..BODY + 12], 7_u64.to_ne_bytes());
    assert_eq!((word(&b.mr, 1024), received(&b, 64).len()), (7, 1));
    assert_eq!(count(&b, Counter::RxDuplicates), 3);
    Ok(())
}

#[test]
fn a_late_duplicate_of_a_read_whose_region_has_gone_fails_nothing() -> Test {
    let (mut hosts, a, b) = reliable()?;
    a.qp.post_send(&SendWr::read(a.mr.sge(0..8), b.mr.remote(0)))?;
    let request = sent(&hosts, 0);
    assert_eq!(exchange(&mut hosts, 1, &request).len(), 1);
    b.mr.destroy()?;
    assert!(exchange(&mut hosts, 1, &request).is_empty());
    assert_eq!(b.qp.state()?, State::Rts);
    Ok(())
}

#[test]
fn a_read_resumes_where_its_response_broke_off_and_takes_a_middle_packet_there() -> Test {
    let (mut hosts, a, b) = reliable()?;
    b.mr.write(0, &pattern(4000));
    a.qp.post_send(&SendWr::read(a.mr.sge(0..4000), b.mr.remote(0)))?;
    let request = sent(&hosts, 0);
    let mut response = exchange(&mut hosts, 1, &request);
    let whole = [
        (READ_FIRST, 0),
        (READ_MIDDLE, 1),
        (READ_MIDDLE, 2),
        (READ_LAST, 3),
    ];
    assert_eq!(summary(&response), whole);
    let lost = response.remove(1);
    let again = exchange(&mut hosts, 0, &response);
    assert_eq!(summary(&again), [(READ_REQUEST, 1)]);
    assert_eq!(
        again[0][BODY..BODY + 8],
        b.mr.remote(1024).address.to_be_bytes()
    );
    assert_eq!(again[0][BODY + 12..BODY + 16], 2976_u32.to_be_bytes());
    let resumed = [(READ_FIRST, 1), (READ_MIDDLE, 2), (READ_LAST, 3)];
    assert_eq!(summary(&exchange(&mut hosts, 1, &again)), resumed);
    response[0] = lost;
    hosts.cables[0].give(&response);
    assert_eq!(
        (outcomes(&a.send_cq), a.mr.read(0..4000)),
        (vec![ok(0)], pattern(4000))
    );
    Ok(())
}

#[test]
fn an_ack_beyond_a_read_does_not_complete_it() -> Test {
    let (mut hosts, a, b) = reliable()?;
    a.qp.post_send(&SendWr::read(a.mr.sge(0..8), b.mr.remote(0)))?;
    let request = sent(&hosts, 0).remove(0);
    let ack = answer(&request, a.qp.number, (ACKNOWLEDGE, 0), &[0x1f, 0, 0, 1]);
    assert_eq!(
        summary(&exchange(&mut hosts, 0, &[ack])),
        [(READ_REQUEST, 0)]
    );
    assert_eq!(outcomes(&a.send_cq), []);
    Ok(())
}

#[test]
fn a_response_of_the_wrong_kind_or_length_is_a_bad_response_and_stores_nothing() -> Test {
    for (opcode, length) in [(ATOMIC_ACKNOWLEDGE, 12), (READ_ONLY, 8), (READ_ONLY, 16)] {
        let (mut hosts, a, b) = reliable()?;
        a.qp.post_send(&SendWr::read(a.mr.sge(0..8), b.mr.remote(0)))?;
        let request = sent(&hosts, 0).remove(0);
        hosts.cables[0].give(&[answer(
            &request,
            a.qp.number,
            (opcode, 0),
            &vec![0x1f; length],
        )]);
        assert_eq!(outcomes(&a.send_cq)[0].1, BadRespErr);
        assert_eq!(a.mr.read(0..16), [0; 16]);
    }
    Ok(())
}

#[test]
fn an_rnr_nak_has_the_responders_timer_and_the_requester_waits_that_long() -> Test {
    let (mut hosts, a, b) = reliable()?;
    post_list(&a, &[hello(), hello()])?;
    let requests = sent(&hosts, 0);
    let nak = exchange(&mut hosts, 1, &requests);
    assert_eq!(
        (summary(&nak), nak[0][BODY]),
        (vec![(ACKNOWLEDGE, 0)], 0x20 | 12)
    );
    hosts.cables[0].give(&nak);
    hosts.advance(RNR_DELAY - TICK);
    assert!(sent(&hosts, 0).is_empty());
    stock(&b, 2, 64)?;
    hosts.advance(TICK);
    hosts.carry();
    assert_eq!(outcomes(&a.send_cq), [ok(0), ok(1)]);
    Ok(())
}

#[test]
fn a_refusal_fails_both_sides_after_the_reads_before_it_and_each_side_says_what_it_knows() -> Test {
    let (mut hosts, a, b) = reliable()?;
    let good = SendWr::read(a.mr.sge(0..5000), b.mr.remote(0));
    post_list(&a, &[good, good.edit(|entry| entry.rkey = BAD_KEY), good])?;
    hosts.carry();
    let statuses: Vec<_> = outcomes(&a.send_cq).iter().map(|it| it.1).collect();
    assert_eq!(statuses, [Success, RemAccessErr, WrFlushErr]);
    assert_eq!(
        events(b.guest()),
        [(QpAccessErr, b.qp.handle, Cause::UnknownKey)]
    );
    assert!(why(&hosts.beds[0]).contains("REM_ACCESS_ERR: that is what the peer answered"));
    assert!(why(&hosts.beds[1]).contains("names no valid region"));
    Ok(())
}

#[test]
fn a_dead_host_fails_its_peers_on_time_and_by_name_and_serves_again_when_it_returns() -> Test {
    let (mut hosts, a, b) = reliable()?;
    let (c, d) = Endpoint::pair(a.guest(), &hosts.beds[0].guest()?, Rc)?;
    a.qp.post_send(&poke(&b))?;
    hosts.carry();
    a.qp.post_send(&poke(&b).id(1))?;
    hosts.beds[0].run_for(7 * ACK_TIMEOUT, ACK_TIMEOUT);
    hosts.advance(ACK_TIMEOUT - TICK);
    assert!(why(&hosts.beds[0]).contains("for an answer: no answer came through uplink cable"));
    assert_eq!(
        (outcomes(&a.send_cq), sent(&hosts, 0).len()),
        (vec![ok(0)], 8)
    );
    hosts.advance(TICK);
    assert_eq!(
        outcomes(&a.send_cq),
        [(1, RetryExcErr, Cause::UplinkSilent)]
    );
    assert!(why(&hosts.beds[0]).contains("RETRY_EXC_ERR: no answer came through uplink cable"));
    assert_eq!(attempt(&c, &poke(&d)), (Success, Cause::None));
    assert!(
        sent(&hosts, 0).is_empty(),
        "local traffic has left the host"
    );

    let (a, b) = Endpoint::pair(a.guest(), b.guest(), Rc)?;
    a.qp.post_send(&poke(&b))?;
    hosts.carry();
    assert_eq!(outcomes(&a.send_cq), [ok(0)]);
    Ok(())
}

#[test]
fn connectx_sends_a_lost_packet_again_early_and_still_takes_all_its_time_to_fail() -> Test {
    let (mut hosts, a, b) = remote_pair((Rc, Profile::ConnectX), |qp| qp.retry_count = 1)?;
    a.qp.post_send(&poke(&b))?;
    hosts.carry();
    a.qp.post_send(&poke(&b).id(1))?;
    assert_eq!(sent(&hosts, 0).len(), 1);
    hosts.advance(Duration::from_millis(8));
    hosts.carry();
    assert_eq!(outcomes(&a.send_cq), [ok(0), ok(1)]);
    assert_eq!(count(&a, Counter::AckTimeouts), 0);

    a.qp.post_send(&poke(&b).id(2))?;
    let step = ACK_TIMEOUT / 64;
    hosts.beds[0].run_for(8 * ACK_TIMEOUT - step, step);
    assert_eq!(outcomes(&a.send_cq), []);
    hosts.advance(step);
    assert_eq!(outcomes(&a.send_cq)[0].1, RetryExcErr);
    Ok(())
}

#[test]
fn a_uc_message_that_loses_a_packet_is_lost_alone() -> Test {
    let (mut hosts, a, b) = remote_pair((Uc, Profile::Strict), |_| ())?;
    stock(&b, 2, 4096)?;
    post_list(&a, &[SendWr::send(a.mr.sge(0..3000)), hello()])?;
    let mut frames = sent(&hosts, 0);
    assert_eq!(outcomes(&a.send_cq), [ok(0), ok(1)]);
    frames.remove(1);
    assert!(exchange(&mut hosts, 1, &frames).is_empty());
    assert_eq!(received(&b, 4096), [b"hello"]);
    Ok(())
}

#[test]
fn datagrams_cross_in_each_version_of_roce_and_a_group_has_members_on_both_hosts() -> Test {
    let mut hosts = Hosts::default();
    let [a, near, far] = [0, 0, 1].map(|bed| active(&hosts.beds[bed].guest()?.open()?, Ud));
    let (a, near, far) = (a?, near?, far?);
    stock(&far, 8, 128)?;
    for kind in GidKind::ALL {
        let address = a.qp.port.address_via(kind, &far.qp.port);
        a.run(&hello().to(address, far.qp.number, QKEY))?;
    }
    hosts.carry();
    let messages = received(&far, 128);
    assert!(messages.len() == 4 && messages.iter().all(|it| &it[GRH..] == b"hello"));
    assert_eq!(messages[1][8..24], a.qp.port.gid(GidKind::LinkLocalV2));

    let group = std::net::Ipv4Addr::new(239, 129, 2, 3)
        .to_ipv6_mapped()
        .octets();
    stock(&near, 1, 128)?;
    [&near, &far]
        .iter()
        .try_for_each(|it| it.qp.attach_multicast(group))?;
    let address = Address {
        dgid: group,
        ..a.qp.port.address_of(&far.qp.port)
    };
    a.run(&hello().to(address, MULTICAST_QP_NUM, QKEY))?;
    let frames = sent(&hosts, 0);
    assert_eq!(frames[0][..6], [0x01, 0x00, 0x5e, 1, 2, 3]);
    assert!(exchange(&mut hosts, 1, &frames).is_empty());
    assert_eq!([&near, &far].map(|it| received(it, 128).len()), [1, 1]);
    Ok(())
}

#[test]
fn each_bad_frame_is_dropped_and_counted_by_its_cause() -> Test {
    let (mut hosts, a, b) = reliable()?;
    a.qp.post_send(&poke(&b))?;
    let good = sent(&hosts, 0).remove(0);
    let edited = |place: usize, byte: u8| {
        let mut frame = good.clone();
        frame[place] = byte;
        seal(&mut frame);
        frame
    };
    let mut flipped = good.clone();
    flipped[BODY + 16] ^= 1;
    let read_with_payload = edited(BTH, READ_REQUEST);
    for (frame, counter) in [
        (flipped, Counter::RxBadIcrc),
        (good[..good.len() - 1].to_vec(), Counter::RxMalformed),
        (
            roce::packet(&good, (WRITE_ONLY, 0), &[0; 12]),
            Counter::RxMalformed,
        ),
        (edited(BTH, 0x81), Counter::RxMalformed),
        (edited(BTH, 0x20 | READ_REQUEST), Counter::RxMalformed),
        (edited(BTH + 1, 0x41), Counter::RxMalformed),
        (read_with_payload, Counter::RxMalformed),
        (edited(BTH + 3, 0x01), Counter::RxBadPkey),
        (edited(BTH + 7, 99), Counter::RxDropped),
        (edited(IP + 15, 99), Counter::RxDropped),
        (edited(IP + 19, 99), Counter::RxNoGid),
    ] {
        let before = count(&b, counter);
        assert!(exchange(&mut hosts, 1, &[frame]).is_empty());
        assert_eq!(count(&b, counter), before + 1, "{counter}");
    }
    assert!(
        why(&hosts.beds[1])
            .contains("a packet from ::ffff:10.0.0.1 was dropped: its ICRC is wrong")
    );
    assert_eq!((b.mr.read(0..4), b.qp.state()?), (vec![0; 4], State::Rts));

    let mut from_itself = good.clone();
    from_itself.copy_within(0..6, 6);
    hosts.cables[1].give(&[&good[..13], &[0xff; 60], &[2; 20_000], &from_itself]);
    let dropped = &hosts.beds[1].engine.status(true).uplinks[0].dropped;
    assert_eq!((dropped["malformed"], dropped["own_address"]), (3, 1));
    assert!(why(&hosts.beds[1]).contains("two daemons have a guest of one name"));
    assert_eq!(
        summary(&exchange(&mut hosts, 1, &[good])),
        [(ACKNOWLEDGE, 0)]
    );
    Ok(())
}

#[test]
fn a_wrong_first_psn_is_explained_where_it_arrives() -> Test {
    let (mut hosts, a, b) = remote_pair((Rc, Profile::Strict), |qp| qp.sq_psn = 9)?;
    a.qp.post_send(&poke(&b))?;
    hosts.carry();
    assert!(why(&hosts.beds[1]).contains("QP 16 expects PSN 0, but got PSN 9"));
    Ok(())
}

#[test]
fn rules_strike_what_goes_to_another_host_and_what_comes_from_it() -> Test {
    let (mut hosts, a, b) = reliable()?;
    add(&hosts.beds[0], "packet=response,nth=1,action=drop");
    a.qp.post_send(&poke(&b))?;
    hosts.carry();
    assert_eq!(outcomes(&a.send_cq), []);
    hosts.advance(ACK_TIMEOUT);
    hosts.carry();
    assert_eq!(outcomes(&a.send_cq), [ok(0)]);

    let partition = add(&hosts.beds[1], "guest=g100,action=partition");
    a.qp.post_send(&SendWr::write(Payload::Inline(b"more"), b.mr.remote(0)))?;
    hosts.carry();
    assert_eq!(
        (outcomes(&a.send_cq), b.mr.read(0..4)),
        (vec![], b"poke".into())
    );
    hosts.beds[1]
        .engine
        .clear_faults(Some(partition))
        .expect("the rule");
    hosts.advance(ACK_TIMEOUT);
    hosts.carry();
    assert_eq!(outcomes(&a.send_cq), [ok(0)]);

    add(&hosts.beds[0], "op=write,status=remote-access");
    assert_eq!(attempt(&a, &poke(&b)), (RemAccessErr, Cause::Injected));
    assert!(sent(&hosts, 0).is_empty());
    Ok(())
}
