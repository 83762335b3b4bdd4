//! Service records.

use std::time::Duration;

use super::query::{Query, Records, collect, status};
use crate::engine::agents::subnet::Subnet;
use crate::engine::types::Pkey;
use crate::engine::wire::mad::Field;
use crate::engine::wire::mad::layouts::service_record as service;

const MAX_OF_A_PORT: usize = 64;
/// What tells one record from another.
const IDENTITY: &[Field] = &[service::ID, service::GID, service::PKEY];

struct Service {
    /// The end port that has registered it, and alone can change it.
    port: u8,
    record: Vec<u8>,
    ends: Option<Duration>,
}

impl Service {
    fn is(&self, record: &[u8]) -> bool {
        (IDENTITY.iter()).all(|field| field.is_same(record, &self.record))
    }
}

#[derive(Default)]
pub struct Services(Vec<Service>);

/// Only a trusted query learns the key.
fn shown(mut record: Vec<u8>, query: &Query<'_>) -> Vec<u8> {
    if !query.is_trusted() {
        service::KEY.set(&mut record, 0_u8);
    }
    record
}

impl Services {
    fn expire(&mut self, now: Duration) {
        self.0
            .retain(|service| service.ends.is_none_or(|end| now < end));
    }

    pub fn find(&mut self, subnet: &Subnet, query: &Query<'_>) -> Result<Records, u16> {
        self.expire(subnet.now);
        let own = query.own_port(subnet)?;
        let may_see = |record: &[u8]| {
            let pkey = Pkey(service::PKEY.get(record));
            pkey.partition() == 0 || own.find_pkey(pkey).is_some()
        };
        let records = self.0.iter().map(|service| &service.record);
        let records =
            records.filter(|record| may_see(record) && query.matches(service::FIELDS, record));
        collect(records.map(|record| shown(record.clone(), query)))
    }

    pub fn register(&mut self, subnet: &Subnet, query: &Query<'_>) -> Result<Vec<u8>, u16> {
        self.expire(subnet.now);
        query.require(&[service::ID, service::GID])?;
        let mut record = query.record[..service::BYTES].to_vec();
        let lease = query.get(service::LEASE).unwrap_or(u32::MAX);
        service::LEASE.set(&mut record, lease);
        let is_same = |other: &Service| other.is(&record);
        // A port may register for another, and never against it.
        let is_own = service::GID.get::<u128>(&record) == query.own_port(subnet)?.port_gid();
        if !is_own && (self.0.iter()).any(|other| is_same(other) && other.port != query.port) {
            return Err(status::INVALID_REQUEST);
        }
        self.0.retain(|other| !is_same(other));
        if self
            .0
            .iter()
            .filter(|other| other.port == query.port)
            .count()
            >= MAX_OF_A_PORT
        {
            return Err(status::NO_RESOURCES);
        }
        self.0.push(Service {
            port: query.port,
            record: record.clone(),
            ends: (lease != u32::MAX).then(|| subnet.now + Duration::from_secs(lease.into())),
        });
        Ok(shown(record, query))
    }

    pub fn delete(&mut self, subnet: &Subnet, query: &Query<'_>) -> Result<Vec<u8>, u16> {
        self.expire(subnet.now);
        // Like opensm, it takes the identity from the record, whatever the component mask says.
        let is_meant = |other: &Service| other.port == query.port && other.is(&query.record);
        let index = self.0.iter().position(is_meant).ok_or(status::NO_RECORDS)?;
        Ok(self.0.remove(index).record)
    }

    pub fn forget(&mut self, port: u8) {
        self.0.retain(|service| service.port != port);
    }
}
