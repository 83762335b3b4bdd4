//! The built-in subnet administrator.
//!
//! | module | job |
//! | --- | --- |
//! | `query` | a request's components, and whether a record has them |
//! | `records`, `paths` | what is read off the subnet |
//! | `groups`, `services`, `subscriptions` | what clients register |
//! | `rmpp` | answers of several datagrams |

mod groups;
mod paths;
mod query;
mod records;
mod rmpp;
mod services;
mod subscriptions;

use std::time::Duration;

pub use rmpp::steers_transfer;

use super::subnet::Subnet;
use super::trap::Notice;
use crate::engine::types::Cause;
use crate::engine::wire::mad::layouts::{class_port_info as info, sa};
use crate::engine::wire::mad::method::{DELETE, GET, GET_TABLE, SET};
use crate::engine::wire::mad::status::{UNSUPPORTED_ATTRIBUTE, UNSUPPORTED_METHOD};
use crate::engine::wire::mad::{CLASS_PORT_INFO, Datagram, INFORM_INFO, set_fields};
use query::{Query, Records, status};

const CLASS_VERSION: u8 = 2;

const SERVICE_RECORD: u16 = 0x31;
const PATH_RECORD: u16 = 0x35;
const MEMBER_RECORD: u16 = 0x38;
const INFORM_INFO_RECORD: u16 = 0xf3;

/// The optional records, multicast, and matching a port's capabilities bit by bit.
const CAPABILITIES: u16 = 1 << 8 | 1 << 9 | 1 << 13;
/// Extended speeds, and members that only send and yet can create their group.
const CAPABILITIES_2: u32 = 1 << 7 | 1 << 12;

pub struct Administrator {
    groups: groups::Groups,
    services: services::Services,
    subscriptions: subscriptions::Subscriptions,
    transfers: rmpp::Transfers,
    /// It is restarting until then.
    pub silent_until: Duration,
}

impl Administrator {
    pub fn new(subnet: &mut Subnet) -> Self {
        Self {
            groups: groups::Groups::new(subnet),
            services: Default::default(),
            subscriptions: Default::default(),
            transfers: Default::default(),
            silent_until: Duration::ZERO,
        }
    }

    /// The error is worth telling the user: there is no answer, or the answer is that there is no path.
    pub fn serve(
        &mut self,
        subnet: &mut Subnet,
        (port, request): (u8, &Datagram),
        delay: Duration,
    ) -> Result<(), Cause> {
        let mad = &request.mad;
        if subnet.now < self.silent_until {
            return Err(Cause::ManagerRestarting);
        }
        if steers_transfer(mad) {
            self.transfers.steer(subnet, port, mad);
            return Ok(());
        }
        if mad.is_response() {
            return Ok(());
        }
        let query = Query::new(port, request);
        let outcome = mad
            .check_version(CLASS_VERSION)
            .and_then(|()| self.run(subnet, &query));
        self.report_groups(subnet);
        let one = match (outcome, mad.method()) {
            (Ok(records), GET_TABLE) => {
                self.transfers
                    .start(subnet, (port, request), &records, delay);
                return Ok(());
            }
            (Ok(records), _) if records.len() > 1 => Err(status::TOO_MANY_RECORDS),
            (Ok(mut records), _) => records.pop().ok_or(status::NO_RECORDS),
            (Err(status), _) => Err(status),
        };
        let mut answer = mad.answer(sa::DATA, one.as_deref().map_err(|status| *status));
        let words = one.as_ref().map_or(0, |record| record.len().div_ceil(8));
        set_fields!(
            answer,
            sa::SM_KEY = 0_u8,
            sa::ATTRIBUTE_OFFSET = words as u64,
            sa::ACTIVE = false
        );
        subnet.post(port, request.reply(answer), delay);
        match (mad.attribute(), one) {
            (PATH_RECORD, Err(_)) => paths::explain(subnet, &query).map_or(Ok(()), Err),
            _ => Ok(()),
        }
    }

    fn run(&mut self, subnet: &mut Subnet, query: &Query<'_>) -> Result<Records, u16> {
        let one = |record: Vec<u8>| vec![record];
        match (query.mad.method(), query.mad.attribute()) {
            (GET, CLASS_PORT_INFO) => Ok(one(class_port_info())),
            (GET | GET_TABLE, PATH_RECORD) => paths::find(subnet, &self.groups, query),
            (GET | GET_TABLE, MEMBER_RECORD) => self.groups.find(subnet, query),
            (SET, MEMBER_RECORD) => self.groups.join(subnet, query).map(one),
            (DELETE, MEMBER_RECORD) => self.groups.leave(subnet, query).map(one),
            (GET | GET_TABLE, SERVICE_RECORD) => self.services.find(subnet, query),
            (SET, SERVICE_RECORD) => self.services.register(subnet, query).map(one),
            (DELETE, SERVICE_RECORD) => self.services.delete(subnet, query).map(one),
            (GET | GET_TABLE, INFORM_INFO_RECORD) => self.subscriptions.find(subnet, query),
            (SET, INFORM_INFO) => self.subscriptions.set(query).map(one),
            (GET | GET_TABLE, _) => records::find(subnet, query),
            (SET | DELETE, _) => Err(UNSUPPORTED_ATTRIBUTE),
            _ => Err(UNSUPPORTED_METHOD),
        }
    }

    /// Tells those who have subscribed to it.
    pub fn report(&mut self, subnet: &mut Subnet, notice: &Notice) {
        self.subscriptions.report(subnet, notice);
    }

    fn report_groups(&mut self, subnet: &mut Subnet) {
        for notice in std::mem::take(&mut self.groups.notices) {
            self.report(subnet, &notice);
        }
    }

    /// Drops all that a port has registered.
    pub fn forget(&mut self, subnet: &mut Subnet, port: u8) {
        self.groups.forget(subnet, port);
        self.services.forget(port);
        self.subscriptions.forget(port);
        self.transfers.forget(port);
        self.report_groups(subnet);
    }
}

fn class_port_info() -> Vec<u8> {
    let mut record = vec![0; info::BYTES];
    set_fields!(
        record,
        info::BASE_VERSION = 1_u8,
        info::CLASS_VERSION = CLASS_VERSION,
        info::CAPABILITIES = CAPABILITIES,
        info::CAPABILITIES_2 = CAPABILITIES_2,
        info::RESPONSE_TIME = 16_u8,
    );
    record
}
