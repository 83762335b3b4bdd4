//! A hostile host damages, repeats and reorders the frames on an uplink.

use vrdma_frontend::abi::{EventKind, QpType};
use vrdma_frontend::transport::Hosts;
use vrdma_frontend::{ACCESS_ALL, Endpoint, Result, SendWr, seal};

use crate::input::Input;
use crate::world::Program;

/// Where the IPv4 header starts, and the base transport header.
const IP: usize = 14;
const BTH: usize = IP + 28;
const SECRET: u8 = 0x5e;

/// No device may fail, local guests must go on, and another protection domain's memory must be
/// neither read nor written.
pub fn frames(input: &[u8]) {
    run(Input(input)).expect("the device goes on serving");
}

fn spoil(frame: &mut Vec<u8>, input: &mut Input, telling: &[u64]) {
    match input.below(6) {
        0 => frame.truncate(input.below(frame.len() + 1)),
        1 => frame.resize(*input.pick(&[BTH + 16, BTH + 32, 4200, 9000]), 0),
        2 => *frame = input.bytes(128).into(),
        _ => {}
    }
    let headers = input
        .pick(&[0..BTH, BTH..BTH + 12, BTH + 2..BTH + 42])
        .clone();
    if let Some(bytes) = frame.get_mut(headers) {
        input.damage(bytes, telling);
    }
    if input.below(8) > 0 {
        seal(frame);
    }
}

fn run(mut input: Input) -> Result<()> {
    let mut hosts = Hosts::default();
    let (victim, hostile) = (hosts.beds[0].guest()?, hosts.beds[1].guest()?);
    let programs = [
        Program::new(&victim.open()?)?,
        Program::new(&hostile.open()?)?,
    ];
    programs[0].connect(&programs[1])?;
    programs[1].connect(&programs[0])?;
    let (near, far) = Endpoint::pair(&victim, &hosts.beds[0].guest()?, QpType::Rc)?;
    let secret = victim.buffer(4096);
    secret.fill(SECRET);
    let secret = victim.open()?.alloc_pd()?.register(&secret, ACCESS_ALL)?;
    let place = secret.remote(0);
    let telling = [
        0,
        u64::MAX,
        place.address.swap_bytes(),
        place.rkey.swap_bytes().into(),
    ];
    let mut seen: Vec<Vec<u8>> = Vec::new();

    while !input.is_empty() {
        let side = input.below(2);
        let (program, peer) = (&programs[side], &programs[1 - side]);
        match input.below(8) {
            0 => hosts.advance(input.duration()),
            1 => program.post_receives(),
            2 => drop(program.cq.drain()),
            3 if !seen.is_empty() => {
                let mut frame = input.pick(&seen).clone();
                spoil(&mut frame, &mut input, &telling);
                hosts.cables[0].give(&[frame]);
            }
            _ => {
                let index = input.below(program.pairs(peer));
                drop(program.qps[index].post_send(&program.request(index, peer, &mut input)));
            }
        }
        hosts.carry_with(|from, frames| {
            let leaks = |frame: &Vec<u8>| frame.windows(64).any(|it| it == [SECRET; 64]);
            assert!(
                from == 1 || !frames.iter().any(leaks),
                "the secret has left the host"
            );
            if from == 1 && !frames.is_empty() {
                seen.extend(
                    frames
                        .iter()
                        .take(256_usize.saturating_sub(seen.len()))
                        .cloned(),
                );
                let which = input.below(frames.len());
                match input.below(6) {
                    1 => drop(frames.remove(which)),
                    2 => frames.rotate_left(which),
                    3 | 4 => spoil(&mut frames[which], &mut input, &telling),
                    _ => {}
                }
            }
        });
    }

    assert!(
        secret.to_vec() == [SECRET; 4096],
        "the secret was overwritten"
    );
    near.run(&SendWr::write(near.mr.all(), far.mr.remote(0)))?;
    // The engine turns a panic into a failed device.
    let failed = EventKind::DeviceFatal as u16;
    for guest in [victim, hostile] {
        assert!(
            guest.events()?.iter().all(|event| event.kind != failed),
            "a device failed"
        );
    }
    Ok(())
}
