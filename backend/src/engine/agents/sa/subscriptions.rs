//! Who wants to hear of which traps, and the reports that tell them.

use std::time::Duration;

use super::CLASS_VERSION;
use super::query::{Query, Records, collect, concatenate, status};
use crate::engine::agents::subnet::Subnet;
use crate::engine::agents::trap::{GROUP_DELETED, IN_SERVICE, Notice};
use crate::engine::types::{Lid, Pkey, QpNum};
use crate::engine::wire::mad::layouts::{
    gid_trap, inform_info as inform, notice, sa, subscriber_id,
};
use crate::engine::wire::mad::{Datagram, Field, Mad, NOTICE, class, method, set_fields};

const MAX_OF_A_PORT: usize = 64;
/// What tells one of a QP's subscriptions from another.
const IDENTITY: &[Field] = &[
    inform::GID,
    inform::FIRST_LID,
    inform::LAST_LID,
    inform::IS_GENERIC,
    inform::TYPE,
    inform::TRAP,
    inform::PRODUCER,
];

struct Subscription {
    port: u8,
    qp: QpNum,
    info: Vec<u8>,
}

#[derive(Default)]
pub struct Subscriptions {
    all: Vec<Subscription>,
    reports: u64,
}

impl Subscription {
    fn wants(&self, notice: &Notice) -> bool {
        let info = &self.info;
        let agrees = |own: Field, its: Field| [own.max(), its.get(notice)].contains(&own.get(info));
        let subject: u128 = match notice::TRAP.get(notice) {
            IN_SERVICE..=GROUP_DELETED => gid_trap::GID.get(notice::DETAILS.bytes(notice)),
            _ => notice::ISSUER_GID.get(notice),
        };
        let [first, last] = [inform::FIRST_LID, inform::LAST_LID].map(|lid| Lid(lid.get(info)));
        let issuer = Lid(notice::ISSUER_LID.get(notice));
        let is_about = match inform::GID.get::<u128>(info) {
            0 => first == Lid::PERMISSIVE || (first..=last.max(first)).contains(&issuer),
            gid => gid == subject,
        };
        inform::IS_GENERIC.is_set(info)
            && is_about
            && agrees(inform::TYPE, notice::TYPE)
            && agrees(inform::TRAP, notice::TRAP)
            && agrees(inform::PRODUCER, notice::PRODUCER)
    }
}

impl Subscriptions {
    pub fn set(&mut self, query: &Query<'_>) -> Result<Vec<u8>, u16> {
        let (port, qp) = (query.port, query.datagram.src_qp);
        let info = query.record[..inform::BYTES].to_vec();
        let known = self.all.iter().position(|other| {
            (other.port, other.qp) == (port, qp)
                && IDENTITY
                    .iter()
                    .all(|field| field.is_same(&info, &other.info))
        });
        let has_room = self.all.iter().filter(|other| other.port == port).count() < MAX_OF_A_PORT;
        match (inform::SUBSCRIBE.get::<u8>(&info), known) {
            (0, Some(index)) => drop(self.all.remove(index)),
            (1, Some(_)) => {}
            (1, None) if has_room => self.all.push(Subscription {
                port,
                qp,
                info: info.clone(),
            }),
            (1, None) => return Err(status::NO_RESOURCES),
            _ => return Err(status::INVALID_REQUEST),
        }
        Ok(info)
    }

    pub fn find(&self, subnet: &Subnet, query: &Query<'_>) -> Result<Records, u16> {
        let fields = concatenate(&[subscriber_id::FIELDS, inform::FIELDS]);
        let ports = query.visible(subnet)?.into_iter();
        let records = ports.flat_map(|(port, state)| {
            let own = self.all.iter().filter(move |one| one.port == port);
            (0_u16..).zip(own).map(|(number, one)| {
                let mut record = [&[0; subscriber_id::BYTES], &one.info[..]].concat();
                set_fields!(
                    record,
                    subscriber_id::GID = state.port_gid(),
                    subscriber_id::NUMBER = number
                );
                record
            })
        });
        collect(records.filter(|record| query.matches(&fields, record)))
    }

    /// Each report is sent once.
    pub fn report(&mut self, subnet: &mut Subnet, notice: &Notice) {
        for one in self.all.iter().filter(|one| one.wants(notice)) {
            self.reports += 1;
            let version = (class::ADMINISTRATION, CLASS_VERSION);
            let mut mad = Mad::new(version, method::REPORT, NOTICE, self.reports);
            sa::DATA.bytes_mut(&mut mad)[..notice.len()].copy_from_slice(notice);
            let datagram = Datagram {
                slid: subnet.ports[0].state.lid(),
                dlid: subnet.end_port(one.port).map_or(Lid(0), |end| end.lid()),
                sl: 0,
                pkey: Pkey::DEFAULT,
                src_qp: QpNum::GSI,
                dest_qp: one.qp,
                mad,
            };
            subnet.post(one.port, datagram, Duration::ZERO);
        }
    }

    pub fn forget(&mut self, port: u8) {
        self.all.retain(|one| one.port != port);
    }
}
