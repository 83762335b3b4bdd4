//! The sender's side of the reliable multi-packet protocol (RMPP), for tables.
//!
//! Nothing is lost on the way to a port that keeps up, so there is no timer: a client that misses a
//! segment asks again.

use std::collections::VecDeque;
use std::time::Duration;

use super::query::Records;
use crate::engine::agents::subnet::Subnet;
use crate::engine::wire::mad::layouts::{header, sa};
use crate::engine::wire::mad::{Datagram, Mad, set_fields};

const DATA: u8 = 1;
const ACK: u8 = 2;
/// The administrator's own header, which counts as payload in every segment.
const SA_HEADER_BYTES: usize = 20;
const SEGMENT_BYTES: usize = sa::DATA.bits / 8;
/// The most segments that are sent and not acknowledged.
const MAX_WINDOW: usize = 64;
/// Beyond either, a port's oldest transfer is given up.
const MAX_OF_A_PORT: usize = 64;
const MAX_BYTES_OF_A_PORT: usize = 2 << 20;

struct Transfer {
    port: u8,
    /// With the headers that all segments share.
    reply: Datagram,
    table: Vec<u8>,
    /// Segments count from 1.
    sent: usize,
}

#[derive(Default)]
pub struct Transfers(VecDeque<Transfer>);

/// Whether it is an ACK, a STOP or an ABORT.
pub fn steers_transfer(mad: &Mad) -> bool {
    sa::ACTIVE.is_set(mad) && sa::RMPP_TYPE.get::<u8>(mad) > DATA
}

impl Transfer {
    fn segments(&self) -> usize {
        self.table.len().div_ceil(SEGMENT_BYTES).max(1)
    }

    fn is_for(&self, port: u8, mad: &Mad) -> bool {
        self.port == port && header::TRANSACTION.is_same(&self.reply.mad, mad)
    }

    fn send_up_to(&mut self, subnet: &mut Subnet, last: usize, delay: Duration) {
        let segments = self.segments();
        while self.sent < last.min(segments) {
            let rest = &self.table[self.sent * SEGMENT_BYTES..];
            let part = &rest[..rest.len().min(SEGMENT_BYTES)];
            self.sent += 1;
            let length = match self.sent {
                1 => segments * SA_HEADER_BYTES + self.table.len(),
                number if number == segments => SA_HEADER_BYTES + part.len(),
                _ => 0,
            };
            let mut segment = self.reply.clone();
            sa::DATA.bytes_mut(&mut segment.mad)[..part.len()].copy_from_slice(part);
            set_fields!(
                segment.mad,
                sa::FIRST = self.sent == 1,
                sa::LAST = self.sent == segments,
                sa::SEGMENT = self.sent as u64,
                sa::LENGTH = length as u64,
            );
            subnet.post(self.port, segment, delay);
        }
    }
}

impl Transfers {
    pub fn start(
        &mut self,
        subnet: &mut Subnet,
        (port, request): (u8, &Datagram),
        records: &Records,
        delay: Duration,
    ) {
        let words = records.first().map_or(0, |record| record.len().div_ceil(8));
        let padded =
            |record: &Vec<u8>| [record.clone(), vec![0; words * 8 - record.len()]].concat();
        let mut mad = request.mad.answer(sa::DATA, Ok(&[]));
        set_fields!(
            mad,
            sa::RMPP_VERSION = 1_u8,
            sa::RMPP_TYPE = DATA,
            sa::RESPONSE_TIME = 0x1f_u8,
            sa::ACTIVE = true,
            sa::RMPP_STATUS = 0_u8,
            sa::SM_KEY = 0_u8,
            sa::ATTRIBUTE_OFFSET = words as u64,
        );
        let mut transfer = Transfer {
            port,
            reply: request.reply(mad),
            table: records.iter().flat_map(padded).collect(),
            sent: 0,
        };
        transfer.send_up_to(subnet, 1, delay);
        self.0.retain(|other| !other.is_for(port, &request.mad));
        self.0.push_front(transfer);
        let (mut count, mut bytes) = (0, 0);
        self.0.retain(|other| {
            if other.port == port {
                (count, bytes) = (count + 1, bytes + other.table.len());
            }
            other.port != port || (count <= MAX_OF_A_PORT && bytes <= MAX_BYTES_OF_A_PORT)
        });
    }

    pub fn steer(&mut self, subnet: &mut Subnet, port: u8, mad: &Mad) {
        self.0.retain_mut(|transfer| {
            if !transfer.is_for(port, mad) {
                return true;
            }
            let [received, last] = [sa::SEGMENT, sa::LENGTH].map(|field| field.get::<usize>(mad));
            let goes_on = sa::RMPP_TYPE.get::<u8>(mad) == ACK && received < transfer.segments();
            if goes_on {
                // A client that has asked again still has the segments of its first try.
                transfer.sent = transfer.sent.max(received);
                transfer.send_up_to(subnet, last.min(received + MAX_WINDOW), Duration::ZERO);
            }
            goes_on
        });
    }

    pub fn forget(&mut self, port: u8) {
        self.0.retain(|transfer| transfer.port != port);
    }
}
