//! Commands for the device as a whole: the session, ports, GIDs and contexts.

use std::hash::{BuildHasher, RandomState};

use vrdma_abi::{
    ABI_VERSION, ABI_VERSION_INFINIBAND, ABI_VERSION_MIN, ABI_VERSION_SANITIZER,
    CONTEXT_PRIVILEGED, CONTEXT_REPORTS_GIDS, CONTEXT_RXE_RINGS, CONTEXT_SANITIZED, Command,
    Counters, CreateContext, Created, DeviceInfo, GUID_TABLE_LEN, Hello, LINK_LAYER_ETHERNET,
    LINK_LAYER_INFINIBAND, MAGIC, MAX_FRAME_MTU, NO_VLAN, PORT_PROMISCUOUS, PORT_UP, Pong,
    PortInfo, PortNumber, Refusal, RefusedField, RefusedVerb, SetGid, SetPort,
};
use zerocopy::FromBytes;

use super::{Call, check_flags, check_reserved, check_unused, created};
use crate::engine::device;
use crate::engine::hooks::{Incident, Reported};
use crate::engine::objects::{Context, GID_TABLE_LEN, link_state, sanitizer};
use crate::engine::queue::{Buffer, RingFormat};
use crate::engine::types::{Cause, Gid, GidEntry, Handle, Mac, Mtu, Protocol, check_room};

const MAX_VLAN_ID: u16 = 4095;

impl Call<'_> {
    /// A newer driver may send more than we know, so the rest of `body` is ignored.
    pub(super) fn hello(&mut self, body: &[u8]) -> Result<(), Cause> {
        let has_infiniband = self.config.ports.iter().any(|port| port.subnet.is_some());
        let needed = match (&self.config.sanitize, has_infiniband) {
            (Some(_), _) => (ABI_VERSION_SANITIZER, Cause::DriverLacksSanitizer),
            (None, true) => (ABI_VERSION_INFINIBAND, Cause::DriverLacksInfiniband),
            (None, false) => (ABI_VERSION_MIN, Cause::Session),
        };
        let mut info = DeviceInfo {
            min_version: needed.0,
            max_version: ABI_VERSION,
            ..Default::default()
        };
        self.write_reply(&info);
        let hello = Hello::read_from_prefix(body).ok().map(|(hello, _)| hello);
        let hello = hello.filter(|hello| hello.magic == MAGIC);
        let hello = hello.ok_or(Cause::Malformed("greeting"))?;
        let (min, max) = (hello.min_version, hello.max_version);
        info.version = max.min(ABI_VERSION);
        if info.version < min.max(ABI_VERSION_MIN) {
            return Err(Cause::Version { min, max });
        }
        if info.version < info.min_version {
            return Err(needed.1);
        }
        // Random, so that no driver of an earlier session or daemon passes for this one.
        info.session = u32::try_from(RandomState::new().hash_one(0) >> 32).unwrap_or(0) | 1;
        self.hca.reset(Some(info.session));
        self.switch.forget(self.device);
        device::publish(self.switch, self.hca);
        let config = self.config;
        info.ports = u8::try_from(config.ports.len()).unwrap_or(u8::MAX);
        (info.guid, info.capabilities, info.limits) =
            (config.guid, config.capabilities, config.limits);
        info.profile = config.behavior().guest_bits();
        let name = &config.name[..config.name.floor_char_boundary(info.name.len() - 1)];
        info.name[..name.len()].copy_from_slice(name.as_bytes());
        log::info!(
            "{}: the driver speaks interface version {}",
            config.name,
            info.version
        );
        self.write_reply(&info);
        Ok(())
    }

    pub(super) fn ping(&self) -> Pong {
        let clock = self.hca.clock.timestamp();
        Pong { clock }
    }

    fn port_number(&self, request: &PortNumber) -> Result<u8, Cause> {
        check_reserved(&request.reserved)?;
        self.hca.check_port(request.port)
    }

    pub(super) fn query_port(&self, request: &PortNumber) -> Result<PortInfo, Cause> {
        let port = self.port_number(request)?;
        let config = &self.config.ports[usize::from(port) - 1];
        let (link_layer, protocols, gid_table_len) = match config.subnet {
            Some(_) => (
                LINK_LAYER_INFINIBAND,
                0,
                GUID_TABLE_LEN.try_into().unwrap_or(0),
            ),
            None => (LINK_LAYER_ETHERNET, config.protocols, GID_TABLE_LEN),
        };
        Ok(PortInfo {
            mac: config.mac,
            link_layer,
            protocols,
            gid_table_len,
            link_up: self.hca.port(port).link_up.into(),
            ..Default::default()
        })
    }

    pub(super) fn query_counters(&self, request: &PortNumber) -> Result<Counters, Cause> {
        let values = self.hca.port(self.port_number(request)?).counters;
        Ok(Counters { values })
    }

    pub(super) fn set_port(&mut self, request: &SetPort) -> Result<(), Cause> {
        check_reserved(&request.reserved)?;
        check_flags(request.flags, PORT_UP | PORT_PROMISCUOUS)?;
        Cause::check_limit("a port's MTU", request.mtu, MAX_FRAME_MTU)?;
        let rdma_mtu = Mtu::from_code(request.rdma_mtu);
        let rdma_mtu = rdma_mtu.ok_or(Cause::value("the RDMA MTU", request.rdma_mtu))?;
        let mac = unicast(request.mac)?;
        let number = self.hca.check_port(request.port)?;
        let port = self.hca.port_mut(number);
        port.require_ethernet("an interface on an InfiniBand port")?;
        let was_up = std::mem::replace(&mut port.up, request.flags & PORT_UP != 0);
        port.promiscuous = request.flags & PORT_PROMISCUOUS != 0;
        (port.mac, port.frame_mtu, port.rdma_mtu) = (mac, request.mtu, rdma_mtu);
        if was_up && !port.up {
            port.link_downs = port.link_downs.wrapping_add(port.link_up.into());
            link_state::migrate_from(self.hca, number);
        }
        device::publish(self.switch, self.hca);
        Ok(())
    }

    pub(super) fn set_gid(&mut self, request: &SetGid) -> Result<(), Cause> {
        check_reserved(&request.reserved)?;
        let port = self.hca.check_port(request.port)?;
        (self.hca.port(port)).require_ethernet("setting an InfiniBand port's GIDs")?;
        Cause::check_limit("the GID table", request.index, GID_TABLE_LEN - 1)?;
        let entry = match request.protocol {
            0 => None,
            _ => Some(self.gid_entry(request)?),
        };
        self.hca.port_mut(port).set_gid(request.index, entry);
        device::publish(self.switch, self.hca);
        Ok(())
    }

    fn gid_entry(&self, request: &SetGid) -> Result<GidEntry, Cause> {
        let offered = self.config.ports[usize::from(request.port) - 1].protocols;
        let protocol = Protocol::from_repr(request.protocol);
        let protocol = protocol.filter(|_| request.protocol & offered != 0);
        let vlan = match request.vlan {
            // A tag with ID 0 carries a priority only.
            0 | NO_VLAN => None,
            id @ ..=MAX_VLAN_ID => Some(id),
            other => return Err(Cause::value("the VLAN", other)),
        };
        Ok(GidEntry {
            gid: Gid(request.gid),
            protocol: protocol.ok_or(Cause::Unsupported("this version of RoCE"))?,
            vlan,
            mac: unicast(request.mac)?,
        })
    }

    pub(super) fn create_context(&mut self, request: &CreateContext) -> Result<Created, Cause> {
        check_reserved(&request.reserved)?;
        check_flags(request.flags, CONTEXT_PRIVILEGED | CONTEXT_RXE_RINGS)?;
        let format = RingFormat::of_context(request.flags)?;
        let hca = &mut *self.hca;
        let contexts = &mut hca.objects.contexts;
        check_room(
            "max_contexts",
            contexts.len(),
            hca.config.limits.max_contexts,
        )?;
        let area = Buffer::load(&hca.ram, &request.doorbells, &hca.objects.pages)?;
        let context = Context::new(area, request.flags & CONTEXT_PRIVILEGED != 0, format)?;
        hca.schedule.sleep.publish(&context.area(&hca.ram));
        let handle = contexts.insert(context);
        hca.schedule.polled.push(handle);
        let watched = (hca.hooks.as_ref())
            .is_some_and(|hooks| hooks.has_rule_for(&self.config.name, Command::CallQueryGid));
        Ok(Created {
            number: (CONTEXT_REPORTS_GIDS * u32::from(watched))
                | (CONTEXT_SANITIZED * u32::from(hca.sanitizer.is_some())),
            ..created(handle)
        })
    }

    pub(super) fn grow_context(&mut self, request: &CreateContext) -> Result<(), Cause> {
        check_reserved(&[request.flags, request.reserved])?;
        self.context()?;
        let objects = &mut self.hca.objects;
        let area = Buffer::load(&self.hca.ram, &request.doorbells, &objects.pages)?;
        objects.contexts[self.context].grow(area)
    }

    pub(super) fn report_refusal(&mut self, numbers: &Refusal) -> Result<(), Cause> {
        check_reserved(&numbers.reserved)?;
        self.context()?;
        let verb = RefusedVerb::from_repr(numbers.verb);
        let field = RefusedField::from_repr(numbers.field).filter(|&f| f != RefusedField::None);
        let report = Reported {
            verb: verb.ok_or(Cause::value("the refused verb", numbers.verb))?,
            field: field.ok_or(Cause::value("the refused field", numbers.field))?,
            numbers: *numbers,
        };
        (self.hca).note_for(
            Some(self.context),
            Incident::Reported(report),
            report.cause(),
        );
        Ok(())
    }

    pub(super) fn destroy_context(&mut self, handle: u32) -> Result<(), Cause> {
        self.context = Handle::from_raw(handle);
        check_unused("context", self.context()?.users)?;
        self.hca.objects.contexts.remove(self.context);
        sanitizer::forget_context(self.hca, self.context);
        (self.hca.schedule.polled).retain(|&polled| polled != self.context);
        Ok(())
    }
}

/// A port that claimed a group's address would get all of the group's frames.
fn unicast(mac: [u8; 6]) -> Result<Mac, Cause> {
    let mac = Some(Mac(mac)).filter(|mac| !mac.is_multicast());
    mac.ok_or(Cause::Malformed("MAC address: it is multicast"))
}
