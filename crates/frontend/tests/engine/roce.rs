//! Reads and writes RoCE v2 over IPv4 by the specification's offsets, with none of the engine's code.

pub use vrdma_frontend::seal;

pub const SEND_FIRST: u8 = 0x00;
pub const SEND_MIDDLE: u8 = 0x01;
pub const SEND_LAST: u8 = 0x02;
pub const SEND_ONLY: u8 = 0x04;
pub const WRITE_ONLY: u8 = 0x0a;
pub const READ_REQUEST: u8 = 0x0c;
pub const READ_FIRST: u8 = 0x0d;
pub const READ_MIDDLE: u8 = 0x0e;
pub const READ_LAST: u8 = 0x0f;
pub const READ_ONLY: u8 = 0x10;
pub const ACKNOWLEDGE: u8 = 0x11;
pub const ATOMIC_ACKNOWLEDGE: u8 = 0x12;
pub const FETCH_ADD: u8 = 0x14;

pub const IP: usize = 14;
pub const TTL: usize = IP + 8;
pub const BTH: usize = IP + 20 + 8;
/// What follows the base transport header.
pub const BODY: usize = BTH + 12;
pub const SEQUENCE_NAK: u8 = 0x60;

pub fn opcode(frame: &[u8]) -> u8 {
    frame[BTH]
}

pub fn psn(frame: &[u8]) -> u32 {
    u32::from_be_bytes([0, frame[BTH + 9], frame[BTH + 10], frame[BTH + 11]])
}

pub fn wants_ack(frame: &[u8]) -> bool {
    frame[BTH + 8] & 0x80 != 0
}

pub fn summary(frames: &[Vec<u8>]) -> Vec<(u8, u32)> {
    frames.iter().map(|it| (opcode(it), psn(it))).collect()
}

/// A packet between the same two QPs as `like`.
pub fn packet(like: &[u8], (opcode, psn): (u8, u32), body: &[u8]) -> Vec<u8> {
    let mut frame = [&like[..BODY], body, &[0; 4]].concat();
    (frame[BTH], frame[BTH + 1]) = (opcode, 0x40);
    frame[BTH + 9..BODY].copy_from_slice(&psn.to_be_bytes()[1..]);
    seal(&mut frame);
    frame
}

/// The same the other way, to the QP with that number.
pub fn answer(request: &[u8], qp: u32, header: (u8, u32), body: &[u8]) -> Vec<u8> {
    let mut like = request.to_vec();
    like[..12].rotate_left(6);
    like[IP + 12..IP + 20].rotate_left(4);
    like[BTH + 4..BTH + 8].copy_from_slice(&qp.to_be_bytes());
    like[BTH + 8] = 0;
    packet(&like, header, body)
}
