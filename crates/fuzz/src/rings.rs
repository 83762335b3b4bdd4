//! Two unprivileged programs write what they like to their rings, control blocks and doorbells. The
//! input chooses the ring format of each.

use std::mem::offset_of;
use std::sync::atomic::Ordering;

use vrdma_frontend::abi::{
    ACCESS_LOCAL_WRITE, DoorbellArea, MULTICAST_QP_NUM, QpState, RxeHeader, RxeSendEntry,
};
use vrdma_frontend::{ACCESS_REMOTE, Guest, Mr, Result, Ring, Testbed};
use zerocopy::IntoBytes;

use crate::input::Input;
use crate::world::{GROUP, Program, sanitizer};

const SECRET: [u8; 16] = *b"\xf1\xf2\xf3\xf4secret\xf5\xf6\xf7\xf8\xf9\xfa";

/// The programs must not read or change anyone else's memory, or fail their guests' devices.
pub fn rings(input: &[u8]) {
    run(Input(input)).expect("the device goes on serving");
}

fn run(mut input: Input) -> Result<()> {
    let mut bed = Testbed::default();
    bed.sanitize = sanitizer(&mut input);
    let guests = [bed.guest()?, bed.guest()?];
    let mut telling = vec![MULTICAST_QP_NUM.into(), Input(&GROUP).value()];
    let secrets = [
        hide(&guests[0], &mut telling)?,
        hide(&guests[1], &mut telling)?,
    ];
    let formats = [Guest::open, Guest::open_rxe];
    let programs = [
        Program::new(&input.pick(&formats)(&guests[0])?)?,
        Program::new(&input.pick(&formats)(&guests[1])?)?,
    ];
    programs[0].connect(&programs[1])?;
    programs[1].connect(&programs[0])?;
    for program in &programs {
        program.post_receives();
        telling.extend([program.mr.iova, program.mr.key.into()]);
    }

    while !input.is_empty() {
        let side = input.below(2);
        let (us, peer) = (&programs[side], &programs[1 - side]);
        let index = input.below(us.pairs(peer));
        let qp = &us.qps[index];
        match input.below(14) {
            0 => us.post_receives(),
            1 => bed.advance(input.duration()),
            2 => {
                let shared = &input.pick(&us.srqs).ring;
                let ring = *input.pick(&[&qp.send_ring, &qp.recv_ring, shared, &us.cq.ring]);
                match input.value::<u32>() {
                    index if ring.rxe && index % 2 == 0 => damage_header(ring, &mut input),
                    index => damage_entry(ring, index / 2, &mut input, &telling),
                }
                qp.ring_doorbell()?;
            }
            3 => {
                us.cq
                    .consumer_word()
                    .store(input.value(), Ordering::Release);
                us.cq.arm_word().store(input.value(), Ordering::Release);
                us.pd.context.ring(us.cq.doorbell)?;
            }
            4 => us.pd.context.ring(input.value::<u16>().into())?,
            5 => {
                bed.settle();
                for _ in 0..us.cq.ring.layout.entries {
                    us.cq.poll();
                }
            }
            6 => {
                qp.set_state(QpState::Reset)?;
                // Refused if the program has overrun its completion queue.
                drop(qp.towards(&peer.qps[index]).walk_to(QpState::Rts));
            }
            7 => {
                let subjects = [qp.number, us.srqs[0].number, us.mr.key, input.value()];
                let notice = [
                    input.value(),
                    input.value::<u32>() % 5,
                    *input.pick(&subjects),
                    0,
                ];
                (us.pd.context.doorbells)
                    .write(offset_of!(DoorbellArea, notice), notice.as_bytes());
                us.mr.write(input.below(us.mr.len()), &[input.value()]);
                guests[side].kick()?;
            }
            _ => {
                let next = qp.send_ring.next_index();
                if qp.push_send(&us.request(index, peer, &mut input)).is_ok() {
                    damage_entry(&qp.send_ring, next, &mut input, &telling);
                    qp.ring_doorbell()?;
                }
            }
        }
    }

    bed.settle();
    for ((guest, secret), program) in guests.iter().zip(&secrets).zip(&programs) {
        guest.ping()?;
        assert!(
            secret.to_vec() == SECRET.repeat(256),
            "foreign memory was written"
        );
        // The fuzzer can learn any constant and send it itself, so only a long run counts.
        let leaked = SECRET.repeat(8);
        let seen = program.mr.to_vec();
        assert!(
            !seen.windows(leaked.len()).any(|run| run == leaked),
            "foreign memory was read"
        );
    }
    Ok(())
}

/// Makes a page of secrets that the guest's kernel has keys for, and tells the addresses and keys.
fn hide(guest: &Guest, telling: &mut Vec<u64>) -> Result<Mr> {
    let pd = guest.open_privileged()?.alloc_pd()?;
    let secret = pd.region(4096)?;
    secret.write(0, &SECRET.repeat(256));
    let dma = pd.register_dma(ACCESS_LOCAL_WRITE | ACCESS_REMOTE)?;
    telling.extend([
        secret.iova,
        secret.physical(0),
        secret.key.into(),
        dma.number.into(),
    ]);
    Ok(secret)
}

fn damage_entry(ring: &Ring, index: u32, input: &mut Input, telling: &[u64]) {
    let start = ring.slot_offset(index);
    let mut entry = ring.buffer.read(start..start + ring.layout.stride as usize);
    // Most of an entry is never read.
    let parts = match ring.rxe && entry.len() > size_of::<RxeSendEntry>() {
        true => [
            0..offset_of!(RxeSendEntry, reserved2),
            offset_of!(RxeSendEntry, data)..256,
        ],
        false => [0..entry.len().min(160), 0..entry.len().min(64)],
    };
    let part = input.pick(&parts).clone();
    input.damage(&mut entry[part], telling);
    ring.buffer.write(start, &entry);
}

/// Changes the size that the header states, or one of its indices.
fn damage_header(ring: &Ring, input: &mut Input) {
    if ring.layout.entries == 0 {
        return;
    }
    let words = [
        offset_of!(RxeHeader, log2_stride),
        offset_of!(RxeHeader, producer),
        offset_of!(RxeHeader, consumer),
    ];
    let start = ring.header_offset() + input.pick(&words);
    let mut bytes = ring.buffer.read(start..start + 8);
    input.damage(&mut bytes, &[0]);
    ring.buffer.write(start, &bytes);
}
