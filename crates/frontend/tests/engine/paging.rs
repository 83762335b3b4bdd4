//! On-demand paging, with and without packets. The test is the driver that answers the faults.

use crate::support::*;

const BYTES: usize = 300_000;
const PAGE: usize = PAGE_BYTES as usize;

struct Rig {
    bed: Testbed,
    ends: [Endpoint; 2],
    regions: [Mr; 2],
}

fn rig(wire: bool, change: impl Fn(&mut QpAttributes)) -> Result<Rig> {
    let mut bed = Testbed::default();
    bed.wire = wire;
    let (a, b) = Endpoint::pair_with(&bed.guest()?, &bed.guest()?, Rc, change)?;
    let paged = |end: &Endpoint| {
        let buffer = end.guest().memory().allocate(BYTES, Layout::Scattered);
        end.pd.register_on_demand(&buffer, ACCESS_ALL)
    };
    let regions = [paged(&a)?, paged(&b)?];
    Ok(Rig {
        bed,
        ends: [a, b],
        regions,
    })
}

impl Rig {
    /// Answers faults until the request completes, a few pages at a time. One side lacks a byte.
    fn run(&self, request: &SendWr, hole: Option<(usize, usize)>) -> Result<(WcStatus, Cause)> {
        self.ends[0].qp.post_send(request)?;
        for _ in 0..2000 {
            for (side, (end, region)) in self.ends.iter().zip(&self.regions).enumerate() {
                let Some(fault) = end.qp.fault()? else {
                    continue;
                };
                let raised = (EventKind::PageFault, end.qp.handle, Cause::None);
                assert!(events(end.guest()).contains(&raised) && fault.key == region.key);
                let start = usize::try_from(fault.offset).expect("within the region");
                let mut end_of_range = (start + 9 * PAGE).min(BYTES);
                if let Some((_, hole)) = hole.filter(|hole| hole.0 == side && hole.1 >= start) {
                    end_of_range = end_of_range.min(hole);
                }
                if start < end_of_range {
                    region.map(start..end_of_range, fault.flags == PAGES_WRITABLE)?;
                }
                end.qp.end_fault(fault, start == end_of_range)?;
            }
            self.bed.advance(2 * RNR_DELAY);
            if let [(_, status, cause)] = outcomes(&self.ends[0].send_cq)[..] {
                return Ok((status, cause));
            }
        }
        panic!("the request never ended: {}", self.bed.engine.why(false));
    }

    fn request(&self, opcode: WrOpcode) -> Result<SendWr<'static>> {
        let [here, there] = &self.regions;
        Ok(match opcode {
            WrOpcode::RdmaRead => SendWr::read(here.all(), there.remote(0)),
            WrOpcode::RdmaWrite => SendWr::write(here.all(), there.remote(0)),
            _ => {
                self.ends[1].qp.post_recv(0, &[there.all()])?;
                SendWr::send(here.all())
            }
        })
    }
}

#[test]
fn every_operation_waits_for_its_pages_and_uses_one_retry_at_most() -> Test {
    for wire in [false, true] {
        let rig = rig(wire, |qp| (qp.rnr_retry, qp.retry_count) = (1, 0))?;
        let [here, there] = &rig.regions;
        for opcode in [WrOpcode::RdmaWrite, WrOpcode::RdmaRead, WrOpcode::Send] {
            let (from, to) = match opcode {
                WrOpcode::RdmaRead => (there, here),
                _ => (here, there),
            };
            from.write(0, &pattern(BYTES));
            to.fill(0);
            let outcome = rig.run(&rig.request(opcode)?, None)?;
            assert_eq!(outcome, (Success, Cause::None), "{opcode} {wire}");
            assert!(to.to_vec() == pattern(BYTES), "{opcode} {wire}");
            assert_eq!(
                (here.unmap(0..BYTES)?, there.unmap(0..BYTES)?),
                (300_000, 300_000)
            );
        }
        there.write(0, &40_u64.to_ne_bytes());
        rig.run(&SendWr::fetch_add(here.sge(0..8), there.remote(0), 2), None)?;
        assert_eq!((word(here, 0), word(there, 0)), (40, 42));
    }
    Ok(())
}

#[test]
fn memory_that_the_program_lacks_fails_the_request_where_it_is_missing() -> Test {
    for wire in [false, true] {
        for (opcode, side, status) in [
            (WrOpcode::RdmaWrite, 0, LocProtErr),
            (WrOpcode::RdmaWrite, 1, RemAccessErr),
            (WrOpcode::RdmaRead, 0, LocProtErr),
            (WrOpcode::RdmaRead, 1, RemAccessErr),
            (WrOpcode::Send, 1, RemOpErr),
        ] {
            let rig = rig(wire, |_| ())?;
            // A requester that drops responses for want of a page would miss the NAK too.
            rig.regions[1 - side].map(0..BYTES, true)?;
            let outcome = rig.run(&rig.request(opcode)?, Some((side, 50 * PAGE)))?;
            assert_eq!(
                outcome,
                (status, Cause::BadAddress),
                "{opcode} {side} {wire}"
            );
            let address = rig.regions[side].remote(50 * PAGE).address;
            let why = rig.bed.engine.why(false).to_string();
            assert!(why.contains(&format!("memory at {address:#x}")), "{why}");
        }
    }
    Ok(())
}

#[test]
fn a_page_that_is_mapped_for_reading_is_not_written() -> Test {
    let Rig {
        ends: [a, b],
        regions: [_, there],
        ..
    } = &rig(false, |_| ())?;
    there.map(0..BYTES, false)?;
    a.run(&SendWr::read(a.mr.sge(0..64), there.remote(0)))?;
    a.qp.post_send(&SendWr::write(Payload::Inline(b"poke"), there.remote(8)))?;
    assert_eq!(outcomes(&a.send_cq), []);
    let fault = b.qp.fault()?.expect("a fault");
    assert_eq!(
        (fault.flags, fault.offset, fault.length),
        (PAGES_WRITABLE, 8, 4)
    );
    assert_eq!(there.read(8..12), [0; 4]);
    Ok(())
}

#[test]
fn a_fault_is_a_receiver_that_is_not_ready_and_why_says_what_is_awaited() -> Test {
    let Rig {
        ends: [a, _],
        regions: [_, there],
        ..
    } = &rig(false, |qp| qp.rnr_retry = 0)?;
    let write = SendWr::write(a.mr.sge(0..8), there.remote(0));
    assert_eq!(attempt(a, &write), (RnrRetryExcErr, Cause::PageFault));

    let Rig {
        bed,
        ends: [a, b],
        regions: [here, _],
    } = &rig(false, |_| ())?;
    a.qp.post_send(&SendWr::write(here.sge(0..8), b.mr.remote(0)))?;
    b.run(&poke(a))?;
    bed.advance(Duration::from_secs(1));
    let why = bed.engine.why(false).to_string();
    assert!(why.contains("has waited 1.0 s for memory"), "{why}");
    Ok(())
}

#[test]
fn a_failure_counts_for_no_other_fault_than_its_own() -> Test {
    let Rig {
        ends: [a, b],
        regions: [here, _],
        ..
    } = &rig(false, |_| ())?;
    let write = |offset| {
        a.qp.post_send(&SendWr::write(here.sge(offset..offset + 8), b.mr.remote(0)))
    };
    write(0)?;
    let old = a.qp.fault()?.expect("a fault");
    a.qp.set_state(State::Reset)?;
    b.qp.set_state(State::Reset)?;
    a.qp.connect(&b.qp)?;
    write(PAGE)?;
    a.qp.end_fault(old, true)?;
    assert_eq!(a.qp.fault()?.map(|it| it.offset), Some(PAGE_BYTES.into()));
    Ok(())
}

#[test]
fn a_slow_fault_uses_up_no_time_outs() -> Test {
    for wire in [false, true] {
        let rig = rig(wire, |qp| qp.retry_count = 0)?;
        let [here, there] = &rig.regions;
        here.map(0..BYTES, true)?;
        there.map(0..9 * PAGE, true)?;
        there.write(0, &pattern(BYTES));
        rig.ends[0]
            .qp
            .post_send(&rig.request(WrOpcode::RdmaRead)?)?;
        for _ in 0..200 {
            rig.bed.advance(ACK_TIMEOUT / 10);
            assert_eq!(outcomes(&rig.ends[0].send_cq), [], "{wire}");
        }
        there.map(0..BYTES, true)?;
        rig.bed.advance(2 * RNR_DELAY);
        assert_eq!(outcomes(&rig.ends[0].send_cq), [ok(0)], "{wire}");
        assert!(here.to_vec() == pattern(BYTES));
    }
    Ok(())
}

#[test]
fn the_largest_page_table_gives_way_and_pinned_regions_keep_their_room() -> Test {
    let bed = Testbed::default();
    let guest = bed.guest_with(1, |config| config.limits.max_pages = 200)?;
    let pd = guest.open()?.alloc_pd()?;
    let small = pd.register_on_demand(&guest.buffer(BYTES), ACCESS_ALL)?;
    let large = pd.register_on_demand(&guest.buffer(BYTES), ACCESS_ALL)?;
    small.map(0..8, true)?;
    for n in 0..20_000 {
        large.map(2 * n..2 * n + 1, true)?;
    }
    pd.register(&guest.buffer(64), ACCESS_ALL)?;
    assert!((1..20_000).contains(&large.unmap(0..BYTES)?));
    assert_eq!(small.unmap(0..BYTES)?, 8);

    // Nor does cutting runs in two fail.
    large.map(0..BYTES, true)?;
    let taken: Vec<_> = (0..20_000)
        .map(|n| large.unmap(2 * n + 1..2 * n + 2))
        .collect::<Result<_>>()?;
    assert_eq!((taken[0], taken[19_999]), (1, 0));
    Ok(())
}

#[test]
fn a_fault_keeps_its_pages_when_many_small_tables_have_taken_all_room() -> Test {
    let bed = Testbed::default();
    let guest = bed.guest_with(1, |config| config.limits.max_pages = 200)?;
    let (pd, buffer) = (guest.open()?.alloc_pd()?, guest.buffer(BYTES));
    let scatter = |runs: usize| -> Result<Mr> {
        let mr = pd.register_on_demand(&buffer, ACCESS_ALL)?;
        (0..runs).try_for_each(|n| mr.map(2 * n..2 * n + 1, true).map(drop))?;
        Ok(mr)
    };
    (0..64).try_for_each(|_| scatter(127).map(drop))?;
    // As many as the 4 MiB of one fault can have.
    assert_eq!(scatter(1025)?.unmap(0..BYTES)?, 1025);
    Ok(())
}
