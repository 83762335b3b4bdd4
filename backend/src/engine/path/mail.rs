//! Brings a device's InfiniBand ports the datagrams that their subnets have left for them.

use std::time::Duration;

use vrdma_abi::{Address, QpType, WrOpcode};
use vrdma_control::{End, Traffic};

use super::datagram;
use super::sender::Scratch;
use crate::engine::device::{self, Switch};
use crate::engine::objects::Hca;
use crate::engine::types::{Gid, GidEntry, Psn, QpNum};
use crate::engine::wire::encoder::Encoder;
use crate::engine::wire::mad::{self, GSI_QKEY};
use crate::engine::wire::{
    Extension, Frames, LocalHeader, NetworkHeader, Operation, Packet, Trailer,
};
use crate::memory::Payload;

/// Delivers all that is due.
pub fn deliver(hca: &mut Hca, switch: &Switch, now: Duration, scratch: &mut Scratch) {
    for number in hca.ports.iter().map(|port| port.number).collect::<Vec<_>>() {
        while let Some(own) = &mut hca.port_mut(number).infiniband {
            if own.reregister_at.take_if(|due| *due <= now).is_some() {
                device::manage(switch, (hca, number), |agents, port| {
                    agents.subnet.reregister(port, Duration::ZERO);
                });
            } else if own.mail.front().is_some_and(|mail| mail.0 <= now)
                && let Some((_, mail)) = own.mail.pop_front()
            {
                deliver_one(hca, number, &mail, scratch);
            } else {
                break;
            }
        }
    }
}

fn deliver_one(hca: &mut Hca, port: u8, mail: &mad::Datagram, scratch: &mut Scratch) {
    let (transport, qkey) = match mail.dest_qp {
        QpNum::SMI => (QpType::Smi, 0),
        _ => (QpType::Gsi, GSI_QKEY),
    };
    let header = NetworkHeader {
        source: GidEntry::infiniband(Gid([0; 16])),
        address: Address {
            sl: mail.sl,
            ..Address::default()
        },
        local: Some(LocalHeader {
            slid: mail.slid,
            dlid: mail.dlid,
            source_lmc: 0,
            is_global: false,
            pkey: mail.pkey,
        }),
    };
    let length = u32::try_from(mail.mad.len()).unwrap_or(u32::MAX);
    let packet = Packet {
        transport,
        dest_qp: mail.dest_qp,
        psn: Psn::default(),
        migrated: false,
        solicited: false,
        first: true,
        last: true,
        extension: Extension::Datagram {
            qkey,
            src_qp: mail.src_qp,
        },
        operation: Operation::Send,
        trailer: Trailer::None,
        length,
        packet_length: length,
    };
    let end = |guest, port, qp: QpNum| End {
        guest,
        port,
        qp: Some(qp.0),
    };
    // No guest has an empty name.
    let (from, to) = (
        end("", 0, mail.src_qp),
        end(&hca.config.name, port, mail.dest_qp),
    );
    let traffic = Traffic::new(transport, WrOpcode::Send, from, Some(to));
    let taps = hca.hooks.iter().flat_map(|hooks| &hooks.taps);
    for tap in taps.filter(|tap| tap.wants(&traffic)) {
        let encoder = Encoder::new(&header, transport, (mail.src_qp, mail.dest_qp), false);
        let mut frames = Frames::default();
        // It reads no guest's memory.
        let _ = encoder.request((&packet, Payload::Bytes(&mail.mad)), false, &mut frames);
        (frames.iter()).for_each(|frame| tap.record(hca.clock.now(), header.link_layer(), frame));
    }
    let datagram = datagram::Datagram {
        header,
        packet: &packet,
        payload: Payload::Bytes(&mail.mad),
    };
    // The port has counted any drop, and bytes of our own can't fail to be read.
    let _ = datagram::unicast(hca, port, &datagram, &mut scratch.remote);
}
