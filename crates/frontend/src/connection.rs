//! Walks queue pairs through their states.

use vrdma_abi::{
    ATTR_ACCESS, ATTR_ADDRESS, ATTR_DEST_QP_NUM, ATTR_MAX_DEST_RD_ATOMIC, ATTR_MAX_RD_ATOMIC,
    ATTR_MIN_RNR_TIMER, ATTR_PATH_MTU, ATTR_PKEY_INDEX, ATTR_PORT, ATTR_QKEY, ATTR_RETRY_COUNT,
    ATTR_RNR_RETRY, ATTR_RQ_PSN, ATTR_SQ_PSN, ATTR_STATE, ATTR_TIMEOUT, QpAttributes, QpState,
    QpType,
};

use crate::port::MTU_4096;
use crate::{ACCESS_REMOTE, Qp, Result};

/// The Q_Key that datagram QPs get.
pub const QKEY: u32 = 0x1111_1111;

/// A QP with the attributes that it will be given on its way to RTS.
pub struct Connection<'a> {
    qp: &'a Qp,
    /// What each transition takes its values from.
    pub attributes: QpAttributes,
}

impl Connection<'_> {
    /// Changes the attributes.
    pub fn with(mut self, change: impl FnOnce(&mut QpAttributes)) -> Self {
        change(&mut self.attributes);
        self
    }

    /// The attributes that the move to INIT, RTR or RTS requires.
    pub fn mask(&self, state: QpState) -> u32 {
        use QpState::{Init, Rtr, Rts};
        use QpType::{Gsi, RawPacket, Rc, Smi, Uc, Ud, XrcIni, XrcTgt};
        const PEER: u32 = ATTR_ADDRESS | ATTR_PATH_MTU | ATTR_DEST_QP_NUM | ATTR_RQ_PSN;
        const RETRIES: u32 = ATTR_TIMEOUT | ATTR_RETRY_COUNT | ATTR_RNR_RETRY;

        ATTR_STATE
            | match (state, self.qp.qp_type) {
                (Init, RawPacket) => ATTR_PORT,
                (Init, Smi | Gsi) => ATTR_PKEY_INDEX | ATTR_QKEY,
                (Init, Ud) => ATTR_PKEY_INDEX | ATTR_PORT | ATTR_QKEY,
                (Init, _) => ATTR_PKEY_INDEX | ATTR_PORT | ATTR_ACCESS,
                (Rtr, Uc | XrcIni) => PEER,
                (Rtr, Rc | XrcTgt) => PEER | ATTR_MAX_DEST_RD_ATOMIC | ATTR_MIN_RNR_TIMER,
                (Rts, Smi | Gsi | Ud | Uc) => ATTR_SQ_PSN,
                (Rts, Rc | XrcIni) => ATTR_SQ_PSN | RETRIES | ATTR_MAX_RD_ATOMIC,
                (Rts, XrcTgt) => ATTR_SQ_PSN | ATTR_TIMEOUT,
                _ => 0,
            }
    }

    /// Makes one transition.
    pub fn step(&self, state: QpState) -> Result<()> {
        let attributes = QpAttributes {
            state: state as u8,
            ..self.attributes
        };
        self.qp.modify(self.mask(state), &attributes)
    }

    /// Goes from RESET to `state`, which is INIT, RTR or RTS.
    pub fn walk_to(&self, state: QpState) -> Result<()> {
        [QpState::Init, QpState::Rtr, QpState::Rts]
            .into_iter()
            .take_while(|&step| step as u8 <= state as u8)
            .try_for_each(|step| self.step(step))
    }
}

impl Qp {
    /// The attributes for talking to `peer`: every right, seven retries 67 ms apart, RNR retries
    /// for ever, and each side's QP number as its first PSN.
    pub fn towards(&self, peer: &Self) -> Connection<'_> {
        let attributes = QpAttributes {
            address: self.port.address_of(&peer.port),
            qkey: QKEY,
            rq_psn: peer.number,
            sq_psn: self.number,
            dest_qp_num: peer.number,
            access: ACCESS_REMOTE,
            path_mtu: MTU_4096,
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            min_rnr_timer: 12,
            port: self.port.number,
            timeout: 14,
            retry_count: 7,
            rnr_retry: 7,
            ..QpAttributes::default()
        };
        Connection {
            qp: self,
            attributes,
        }
    }

    /// Brings a datagram or raw packet QP from RESET to RTS, or connects any other to itself.
    pub fn activate(&self) -> Result<()> {
        self.towards(self).walk_to(QpState::Rts)
    }

    /// Brings both QPs from RESET to RTS, connected to each other if their type connects.
    pub fn connect(&self, peer: &Self) -> Result<()> {
        self.connect_with(peer, |_| ())
    }

    /// Like `connect`, after `change` has edited the attributes of each side.
    pub fn connect_with(&self, peer: &Self, change: impl Fn(&mut QpAttributes)) -> Result<()> {
        self.towards(peer).with(&change).walk_to(QpState::Rts)?;
        peer.towards(self).with(&change).walk_to(QpState::Rts)
    }
}
