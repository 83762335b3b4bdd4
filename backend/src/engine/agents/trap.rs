//! What agents tell the manager by themselves, and the notices that say it.

use std::time::Duration;

use super::port::PortState;
use super::subnet::Subnet;
use crate::engine::types::{Lid, Pkey, QpNum};
use crate::engine::wire::mad::layouts::{
    gid_trap, link_trap, local_change_trap as change, notice, smp,
};
use crate::engine::wire::mad::{Datagram, Mad, NOTICE, class, method, set_fields};

pub type Notice = [u8; notice::BYTES];

pub const IN_SERVICE: u16 = 64;
pub const OUT_OF_SERVICE: u16 = 65;
pub const GROUP_CREATED: u16 = 66;
pub const GROUP_DELETED: u16 = 67;

/// A notice's type, its producer's, and its number.
type Kind = (u8, u8, u16);
const LINK_STATE_CHANGE: Kind = (1, 2, 128);
const LOCAL_CHANGE: Kind = (4, 1, 144);

#[derive(Clone, Copy)]
pub enum Trap {
    Link {
        port: u8,
        up: bool,
    },
    /// The port's capabilities have changed, or it is `described` anew.
    LocalChange {
        port: u8,
        described: bool,
    },
}

fn notice(
    (kind, producer, trap): Kind,
    issuer: &PortState,
    fill: impl FnOnce(&mut [u8]),
) -> Notice {
    let mut bytes = [0; notice::BYTES];
    set_fields!(
        bytes,
        notice::IS_GENERIC = true,
        notice::TYPE = kind,
        notice::PRODUCER = producer,
        notice::TRAP = trap,
        notice::ISSUER_LID = issuer.lid().0,
        notice::ISSUER_GID = issuer.port_gid(),
    );
    fill(notice::DETAILS.bytes_mut(&mut bytes));
    bytes
}

/// One of the manager's own four, about a port or a group.
pub fn about_gid(subnet: &Subnet, trap: u16, gid: u128) -> Notice {
    notice((3, 4, trap), &subnet.ports[0].state, |details| {
        gid_trap::GID.set(details, gid);
    })
}

impl Trap {
    fn issuer(self, subnet: &Subnet) -> Option<&PortState> {
        match self {
            Self::Link { .. } => subnet.end_port(0),
            Self::LocalChange { port, .. } => subnet.end_port(port),
        }
    }

    pub fn notice(self, subnet: &Subnet) -> Option<Notice> {
        let issuer = self.issuer(subnet)?;
        Some(match self {
            Self::Link { .. } => notice(LINK_STATE_CHANGE, issuer, |details| {
                link_trap::LID.set(details, issuer.lid().0);
            }),
            Self::LocalChange { described, .. } => notice(LOCAL_CHANGE, issuer, |details| {
                set_fields!(
                    details,
                    change::LID = issuer.lid().0,
                    change::CAPABILITIES = issuer.capabilities(),
                    change::OTHER_CHANGES = described,
                    change::DESCRIPTION_CHANGED = described,
                );
            }),
        })
    }

    /// Sends it, once, to the manager in a guest that its issuer knows of.
    pub fn send(self, subnet: &mut Subnet) {
        let issuer = self.issuer(subnet).filter(|port| port.sm_lid() != Lid(0));
        let (Some(issuer), Some(notice)) = (issuer, self.notice(subnet)) else {
            return;
        };
        let transaction = subnet.now.subsec_nanos().into();
        let mut mad = Mad::new((class::LID_ROUTED, 1), method::TRAP, NOTICE, transaction);
        let data = smp::DATA.bytes_mut(&mut mad);
        data.copy_from_slice(&notice[..data.len()]);
        let datagram = Datagram {
            slid: issuer.lid(),
            dlid: issuer.sm_lid(),
            sl: 0,
            pkey: Pkey::DEFAULT,
            src_qp: QpNum::SMI,
            dest_qp: QpNum::SMI,
            mad,
        };
        subnet.send(datagram, Duration::ZERO);
    }
}
