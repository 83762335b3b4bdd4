//! The sanitizer's part in the daemon. The guests' tests have a program for each kind.

use crate::support::*;

fn sanitized(suppress: &[&str]) -> Result<(Testbed, Endpoint, Endpoint)> {
    let mut bed = Testbed::default();
    bed.sanitize = Some(Sanitize {
        also: vec!["overlapping-writes".parse().expect("a kind")],
        suppress: suppress
            .iter()
            .map(|it| it.parse().expect("valid"))
            .collect(),
    });
    let (a, b) = Endpoint::pair_with(&bed.guest()?, &bed.guest()?, Rc, |_| ())?;
    Ok((bed, a, b))
}

fn post(end: &Endpoint, request: &SendWr) -> Test {
    end.qp.post_send(request)?;
    end.pd.context.notify(NoticeKind::Posted, end.qp.number)
}

fn wait(end: &Endpoint) -> Result<Vec<Outcome>> {
    end.pd.context.notify(NoticeKind::Waits, 0)?;
    end.guest().settle();
    Ok(outcomes(&end.send_cq))
}

/// Kinds and addresses.
fn findings(bed: &Testbed) -> Vec<(String, u64)> {
    let misuses = bed.engine.take_misuses().recent.into_iter();
    let misuses = misuses.filter_map(|finding| finding.misuse);
    misuses
        .map(|it| (it.kind, it.address.unwrap_or(0)))
        .collect()
}

#[test]
fn a_send_is_held_until_its_program_waits_and_a_change_meanwhile_has_its_address() -> Test {
    for wire in [false, true] {
        let (mut bed, ..) = sanitized(&[])?;
        bed.wire = wire;
        let (a, b) = Endpoint::pair_with(&bed.guest()?, &bed.guest()?, Rc, |_| ())?;
        let sges = [a.mr.sge(0..100), a.mr.sge(4000..9000)];
        post(&a, &SendWr::write(&sges[..], b.mr.remote(0)))?;
        bed.advance(Duration::from_millis(200));
        assert_eq!(outcomes(&a.send_cq), []);
        a.mr.write(100, b"beside it");
        a.mr.write(8500, b"within it");
        assert_eq!(wait(&a)?, [ok(0)]);
        a.mr.write(0, b"after it");
        assert_eq!(bed.engine.status(true).misuses, 1);
        bed.engine.why(true);
        bed.engine.reset();
        assert_eq!(
            findings(&bed),
            [("send-buffer-changed".into(), a.mr.iova + 8500)]
        );
        assert_eq!(bed.engine.status(true).misuses, 0);
    }
    Ok(())
}

#[test]
fn a_program_that_never_tells_of_waiting_loses_half_a_second_and_then_a_tenth() -> Test {
    let (bed, a, b) = sanitized(&[])?;
    let (step, mut held) = (Duration::from_micros(50), Duration::ZERO);
    for _ in 0..1000 {
        post(&a, &poke(&b))?;
        while outcomes(&a.send_cq).is_empty() {
            bed.advance(step);
            held += step;
        }
    }
    assert!((500..700).contains(&held.as_millis()), "{held:?}");
    Ok(())
}

#[test]
fn what_the_device_writes_into_a_posted_buffer_is_no_finding() -> Test {
    let (bed, a, b) = sanitized(&[])?;
    for range in [0..8192, 0..8192, 100..5000] {
        b.qp.post_recv(0, &[b.mr.sge(range)])?;
    }
    b.pd.context.notify(NoticeKind::Posted, b.qp.number)?;
    a.mr.write(0, &pattern(8192));
    post(&a, &SendWr::write(a.mr.sge(0..300), b.mr.remote(50)))?;
    post(
        &a,
        &SendWr::fetch_add(a.mr.sge(9000..9008), b.mr.remote(1024), 1),
    )?;
    post(&a, &SendWr::send(a.mr.sge(0..8192)))?;
    post(&a, &SendWr::send(a.mr.sge(1..4000)))?;
    assert_eq!((wait(&a)?.len(), findings(&bed)), (4, vec![]));

    b.mr.write(4999, &[0]);
    post(&a, &hello())?;
    wait(&a)?;
    assert_eq!(
        findings(&bed),
        [("receive-buffer-written".into(), b.mr.iova + 4999)]
    );
    Ok(())
}

#[test]
fn the_buffer_of_a_receive_that_a_write_takes_is_nobodys_concern() -> Test {
    let (bed, a, b) = sanitized(&[])?;
    b.mr.report_stale(0..4096)?;
    b.qp.post_recv(0, &[b.mr.sge(0..64)])?;
    b.pd.context.notify(NoticeKind::Posted, b.qp.number)?;
    b.mr.write(0, b"in use");
    post(
        &a,
        &SendWr::write_with_imm(a.mr.sge(0..64), b.mr.remote(8192), 1),
    )?;
    assert_eq!((wait(&a)?, findings(&bed)), (vec![ok(0)], vec![]));
    Ok(())
}

#[test]
fn buffers_are_free_once_their_requests_are_gone_in_any_way() -> Test {
    let endings: [fn(&Endpoint) -> Test; 3] = [
        |end| end.qp.set_state(State::Err),
        |end| end.qp.set_state(State::Reset),
        |end| end.qp.destroy(),
    ];
    for end_it in endings {
        let (bed, a, b) = sanitized(&[])?;
        stock(&b, 4, 64)?;
        b.pd.context.notify(NoticeKind::Posted, b.qp.number)?;
        b.mr.fill(1);
        end_it(&b)?;
        b.mr.fill(2);
        let (near, far) = (
            Endpoint::in_domain(a.pd.clone(), Rc)?,
            Endpoint::in_domain(b.pd.clone(), Rc)?,
        );
        near.qp.connect(&far.qp)?;
        post(&near, &poke(&b))?;
        assert_eq!((wait(&near)?, findings(&bed)), (vec![ok(0)], vec![]));
    }
    Ok(())
}

#[test]
fn only_the_stale_bytes_of_a_region_count_and_only_those_that_a_message_reaches() -> Test {
    let (bed, a, b) = sanitized(&[])?;
    b.mr.report_stale(4096..8192)?;
    for (length, expected) in [
        (4096, vec![]),
        (4097, vec![("stale-region".into(), b.mr.iova + 4096)]),
    ] {
        b.qp.post_recv(0, &[b.mr.all()])?;
        b.pd.context.notify(NoticeKind::Posted, b.qp.number)?;
        post(&a, &SendWr::send(a.mr.sge(0..length)))?;
        wait(&a)?;
        assert_eq!(findings(&bed), expected);
    }
    Ok(())
}

#[test]
fn reads_of_two_qps_overlap_only_while_both_are_outstanding() -> Test {
    let (bed, a, b) = sanitized(&[])?;
    let (c, d) = (
        Endpoint::in_domain(a.pd.clone(), Rc)?,
        Endpoint::in_domain(b.pd.clone(), Rc)?,
    );
    c.qp.connect(&d.qp)?;
    let read = |offset| SendWr::read(a.mr.sge(offset..offset + 64), b.mr.remote(0));
    for (offset, waits, found) in [(64, false, 0), (63, true, 0), (63, false, 1)] {
        bed.advance(TICK);
        post(&a, &read(0))?;
        post(&a, &read(0))?;
        if waits {
            wait(&a)?;
            bed.advance(TICK);
        }
        post(&c, &read(offset))?;
        wait(&c)?;
        assert_eq!(findings(&bed).len(), found, "{offset} {waits}");
    }
    Ok(())
}

#[test]
fn a_finding_is_suppressed_by_its_kind_its_program_or_both() -> Test {
    for (suppress, count) in [
        ("send-buffer-changed", 0),
        ("Send_Buffer_Changed", 0),
        ("program=./a-name-longer-than-linux-keeps", 0),
        ("kind=send-buffer-changed, program=a-name-longer-t", 0),
        ("kind=stale-region,program=a-name-longer-t", 1),
        ("program=a-name", 1),
    ] {
        let (bed, a, b) = sanitized(&[suppress])?;
        let program = Program {
            name: *b"a-name-longer-t\0",
            ..Program::default()
        };
        a.pd.context
            .command::<()>(Command::ReportProgram, &program)?;
        post(&a, &SendWr::write(a.mr.all(), b.mr.remote(0)))?;
        a.mr.fill(1);
        wait(&a)?;
        assert_eq!(
            (bed.engine.status(true).misuses, findings(&bed).len() as u64),
            (count, count),
            "{suppress}"
        );
    }
    Ok(())
}

#[test]
fn a_place_can_forge_no_line_and_a_program_reports_nothing_about_dma() -> Test {
    let (bed, a, _) = sanitized(&[])?;
    let mut place = Place { text: [0; _] };
    place.text[..8].copy_from_slice(b"a.c:1\n\x1b[");
    let created: Created = a.pd.context.command(Command::ReportPlace, &place)?;
    let report = |kind: MisuseKind| {
        let misuse = ReportedMisuse {
            kind: kind as u8,
            place: created.number,
            ..ReportedMisuse::default()
        };
        a.pd.context.command::<()>(Command::ReportMisuse, &misuse)
    };
    report(MisuseKind::NothingSignaled)?;
    assert_eq!(
        refusal(report(MisuseKind::DmaNotMapped)),
        (EPERM, Cause::Privilege)
    );
    let why = bed.engine.take_misuses().to_string();
    assert!(
        why.contains(r"at a.c:1\n\u{1b}[") && why.lines().count() == 1,
        "{why}"
    );
    Ok(())
}

#[test]
fn a_driver_that_cannot_help_the_sanitizer_is_refused() -> Test {
    let (_bed, a, _) = sanitized(&[])?;
    let hello = Hello {
        magic: MAGIC,
        min_version: 1,
        max_version: ABI_VERSION_SANITIZER - 1,
    };
    let refused = a.guest().command::<DeviceInfo>(Command::Hello, 0, &hello);
    assert_eq!(refusal(refused).1, Cause::Version);
    Ok(())
}
