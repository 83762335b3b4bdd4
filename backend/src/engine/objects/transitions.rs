//! The QP state machine: which transitions there are, and the attributes that each takes.

use vrdma_abi::QpState::{self, Err as Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
use vrdma_abi::QpType;

use crate::engine::types::{Cause, QpAttrMask as Mask};

const NONE: Mask = Mask::empty();
const PLACE: Mask = Mask::PORT.union(Mask::PKEY_INDEX);
const RIGHTS: Mask = Mask::ACCESS_FLAGS.union(Mask::QKEY);
const PEER: Mask = Mask::AV
    .union(Mask::PATH_MTU)
    .union(Mask::DEST_QPN)
    .union(Mask::RQ_PSN);
const MIGRATION: Mask = Mask::ALT_PATH.union(Mask::PATH_MIG_STATE);
const RESPONDER: Mask = Mask::MAX_DEST_RD_ATOMIC.union(Mask::MIN_RNR_TIMER);
const REQUESTER: Mask = Mask::TIMEOUT
    .union(Mask::RETRY_CNT)
    .union(Mask::RNR_RETRY)
    .union(Mask::MAX_QP_RD_ATOMIC);

/// The required and the optional attributes of a transition. Each QP type takes only those that it
/// has.
#[rustfmt::skip]
fn transition(from: QpState, to: QpState) -> Option<(Mask, Mask)> {
    let while_sending = Mask::CUR_STATE | RIGHTS | MIGRATION | Mask::MIN_RNR_TIMER;
    Some(match (from, to) {
        (_,     Reset) => (NONE,                     NONE),
        (Reset, Init)  => (PLACE | RIGHTS,           NONE),
        (Reset, _)     => return None,
        (_,     Error) => (NONE,                     NONE),
        (Init,  Init)  => (NONE,                     PLACE | RIGHTS),
        (Init,  Rtr)   => (PEER | RESPONDER,         RIGHTS | Mask::PKEY_INDEX | Mask::ALT_PATH),
        (Rtr,   Rts)   => (Mask::SQ_PSN | REQUESTER, while_sending),
        (Rts,   Rts)   => (NONE,                     while_sending),
        (Rts,   Sqd)   => (NONE,                     Mask::EN_SQD_ASYNC_NOTIFY),
        (Sqd,   Sqd)   => (NONE,                     PLACE | RIGHTS | Mask::AV | MIGRATION | REQUESTER | RESPONDER),
        (Sqd,   Rts)   => (NONE,                     while_sending),
        (Sqe,   Rts)   => (NONE,                     Mask::CUR_STATE | RIGHTS),
        _              => return None,
    })
}

/// The attributes that a QP of this type has.
fn attributes_of(kind: QpType) -> Mask {
    let any = Mask::CUR_STATE | Mask::EN_SQD_ASYNC_NOTIFY;
    let connected = any | PLACE | Mask::ACCESS_FLAGS | PEER | Mask::SQ_PSN | MIGRATION;
    match kind {
        QpType::RawPacket => any | Mask::PORT,
        QpType::Smi | QpType::Gsi => any | Mask::PKEY_INDEX | Mask::QKEY | Mask::SQ_PSN,
        QpType::Ud => any | PLACE | Mask::QKEY | Mask::SQ_PSN,
        QpType::Uc => connected,
        QpType::Rc => connected | REQUESTER | RESPONDER,
        QpType::XrcIni => connected | REQUESTER,
        QpType::XrcTgt => connected | RESPONDER | Mask::TIMEOUT,
    }
}

/// Checks that a QP may make the transition with exactly the attributes in `mask`.
pub fn check_transition(kind: QpType, from: QpState, to: QpState, mask: Mask) -> Result<(), Cause> {
    let (required, optional) = transition(from, to).ok_or(Cause::Transition { from, to })?;
    let mut has = attributes_of(kind);
    if from == Sqd && !kind.is_reliable() {
        // Only a reliable connection can change its port while it is drained.
        has -= Mask::PORT;
    }
    let missing = (required & has) - mask;
    let excess = mask - ((required | optional) & has | Mask::STATE);
    if !(missing | excess).is_empty() {
        return Err(Cause::AttributeMask { missing, excess });
    }
    Ok(())
}
