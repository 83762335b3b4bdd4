//! The performance agent of a port, on either link layer, and of the switch.

use super::subnet::Subnet;
use crate::engine::wire::mad::layouts::{
    class_port_info, performance, port_counters as narrow, port_counters_extended as wide,
};
use crate::engine::wire::mad::status::{INVALID_VALUE, UNSUPPORTED_ATTRIBUTE};
use crate::engine::wire::mad::{CLASS_PORT_INFO, Field, Mad, method, set_fields};

const PORT_COUNTERS: u16 = 0x12;
const PORT_COUNTERS_EXTENDED: u16 = 0x1d;
/// The extended counters, without those that tell unicast from multicast.
const EXTENDED_WIDTH_NO_IETF: u16 = 1 << 10;
/// Data is counted in words.
const WORD_BYTES: u64 = 4;

/// Each counter's place in `Counts`, its field, and its bit in CounterSelect.
type Table = &'static [(usize, Field, u8)];
const NARROW: Table = &[
    (0, narrow::LINK_DOWNED, 2),
    (1, narrow::XMIT_DISCARDS, 6),
    (2, narrow::XMIT_DATA, 12),
    (3, narrow::RCV_DATA, 13),
    (4, narrow::XMIT_PACKETS, 14),
    (5, narrow::RCV_PACKETS, 15),
];
const WIDE: Table = &[
    (2, wide::XMIT_DATA, 0),
    (3, wide::RCV_DATA, 1),
    (4, wide::XMIT_PACKETS, 2),
    (5, wide::RCV_PACKETS, 3),
];

#[derive(Clone, Copy, Default)]
pub struct Counts([u64; 6]);

impl Counts {
    /// Both directions are bytes and packets.
    pub fn new(link_downs: u64, discards: u64, sent: [u64; 2], received: [u64; 2]) -> Self {
        let [sent_words, received_words] = [sent[0], received[0]].map(|bytes| bytes / WORD_BYTES);
        Self([
            link_downs,
            discards,
            sent_words,
            received_words,
            sent[1],
            received[1],
        ])
    }
}

/// The port that a request is about.
pub fn selected_port(request: &Mad) -> u8 {
    narrow::PORT.get(performance::DATA.bytes(request))
}

/// Answers a Get or a Set. `cleared` holds the counts when each was last cleared.
pub fn answer(request: &Mad, counts: Counts, cleared: &mut Counts) -> Mad {
    let mut data = [0; class_port_info::BYTES];
    let outcome = request.check_version(1).and_then(|()| {
        let table = match (request.attribute(), request.method()) {
            (PORT_COUNTERS, _) => NARROW,
            (PORT_COUNTERS_EXTENDED, _) => WIDE,
            (CLASS_PORT_INFO, method::GET) => {
                set_fields!(
                    data,
                    class_port_info::BASE_VERSION = 1_u8,
                    class_port_info::CLASS_VERSION = 1_u8,
                    class_port_info::CAPABILITIES = EXTENDED_WIDTH_NO_IETF,
                    class_port_info::RESPONSE_TIME = 18_u8,
                );
                return Ok(());
            }
            _ => return Err(UNSUPPORTED_ATTRIBUTE),
        };
        let select: u16 = narrow::SELECT.get(performance::DATA.bytes(request));
        set_fields!(
            data,
            narrow::PORT = selected_port(request),
            narrow::SELECT = select
        );
        for &(index, field, bit) in table {
            if request.method() == method::SET && select & 1 << bit != 0 {
                cleared.0[index] = counts.0[index];
            }
            // A counter stops at its greatest value.
            let value = counts.0[index].saturating_sub(cleared.0[index]);
            field.set(&mut data, field.max().min(value.into()));
        }
        Ok(())
    });
    request.answer(performance::DATA, outcome.map(|()| &data[..]))
}

/// A port of the switch has received what its peer, which has these counts, has sent.
pub(super) fn answer_for_switch(subnet: &mut Subnet, request: &Mad, peer: Counts) -> Mad {
    let number = selected_port(request) * u8::from(request.attribute() != CLASS_PORT_INFO);
    let Some(port) = subnet.ports.get_mut(usize::from(number)) else {
        return request.response(INVALID_VALUE);
    };
    let [_, _, sent, received, packets_sent, packets_received] = peer.0;
    let downs = port.state.link_downs.into();
    let counts = Counts([downs, 0, received, sent, packets_received, packets_sent]);
    answer(request, counts, &mut port.cleared)
}
