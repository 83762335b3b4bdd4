//! Management datagrams. Names and numbers are those of the specification's chapters 13 to 16.

mod field;
pub mod layouts;

use std::ops::{Deref, DerefMut};

pub use field::Field;
pub(in crate::engine) use field::set_fields;
use layouts::header;
pub use vrdma_abi::GSI_QKEY;
use vrdma_abi::MAD_BYTES;

use crate::engine::types::{Lid, Pkey, QpNum};

pub mod class {
    pub const LID_ROUTED: u8 = 0x01;
    pub const ADMINISTRATION: u8 = 0x03;
    pub const PERFORMANCE: u8 = 0x04;
    pub const DIRECTED_ROUTE: u8 = 0x81;
}

pub mod method {
    pub const GET: u8 = 0x01;
    pub const SET: u8 = 0x02;
    pub const TRAP: u8 = 0x05;
    pub const REPORT: u8 = 0x06;
    pub const GET_TABLE: u8 = 0x12;
    pub const DELETE: u8 = 0x15;
    /// Makes a method its response. A Set's is that of a Get.
    pub const RESPONSE: u8 = 0x80;
}

/// What every class has. The administrator's own are in the high byte.
pub mod status {
    pub const BAD_VERSION: u16 = 0x04;
    pub const UNSUPPORTED_METHOD: u16 = 0x08;
    pub const UNSUPPORTED_ATTRIBUTE: u16 = 0x0c;
    pub const INVALID_VALUE: u16 = 0x1c;
}

/// The attributes that every class may have.
pub const CLASS_PORT_INFO: u16 = 0x01;
pub const NOTICE: u16 = 0x02;
pub const INFORM_INFO: u16 = 0x03;

/// Any bytes are one, so every field can be read.
#[derive(Clone)]
pub struct Mad(pub [u8; MAD_BYTES]);

impl Deref for Mad {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Mad {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Mad {
    /// One that answers nothing.
    pub fn new((class, version): (u8, u8), method: u8, attribute: u16, transaction: u64) -> Self {
        let mut mad = Self([0; MAD_BYTES]);
        set_fields!(
            mad,
            header::BASE_VERSION = 1_u8,
            header::CLASS = class,
            header::CLASS_VERSION = version,
            header::METHOD = method,
            header::TRANSACTION = transaction,
            header::ATTRIBUTE = attribute,
        );
        mad
    }

    pub fn class(&self) -> u8 {
        header::CLASS.get(self)
    }

    pub fn method(&self) -> u8 {
        header::METHOD.get(self)
    }

    pub fn attribute(&self) -> u16 {
        header::ATTRIBUTE.get(self)
    }

    pub fn modifier(&self) -> u32 {
        header::MODIFIER.get(self)
    }

    pub fn is_smp(&self) -> bool {
        matches!(self.class(), class::LID_ROUTED | class::DIRECTED_ROUTE)
    }

    pub fn is_response(&self) -> bool {
        self.method() & method::RESPONSE != 0
    }

    pub fn is_get_or_set(&self) -> bool {
        matches!(self.method(), method::GET | method::SET)
    }

    pub fn check_version(&self, class_version: u8) -> Result<(), u16> {
        let versions = [header::BASE_VERSION, header::CLASS_VERSION].map(|of| of.get::<u8>(self));
        (versions == [1, class_version])
            .then_some(())
            .ok_or(status::BAD_VERSION)
    }

    /// The response to it, so far with the request's data.
    pub fn response(&self, status: u16) -> Self {
        let answered = match self.method() {
            method::SET => method::GET,
            other => other,
        };
        let mut response = self.clone();
        set_fields!(
            response,
            header::METHOD = answered | method::RESPONSE,
            header::RETURNING = self.class() == class::DIRECTED_ROUTE,
            header::STATUS = status,
        );
        response
    }

    /// The response with an attribute in the field `data`, or else with a status.
    pub fn answer(&self, data: Field, outcome: Result<&[u8], u16>) -> Self {
        let mut response = self.response(outcome.err().unwrap_or(0));
        if let Ok(attribute) = outcome {
            let room = data.bytes_mut(&mut response);
            room.fill(0);
            room[..attribute.len()].copy_from_slice(attribute);
        }
        response
    }
}

/// A management datagram with what its headers say.
#[derive(Clone)]
pub struct Datagram {
    pub slid: Lid,
    pub dlid: Lid,
    pub sl: u8,
    pub pkey: Pkey,
    pub src_qp: QpNum,
    pub dest_qp: QpNum,
    pub mad: Mad,
}

impl Datagram {
    /// `mad` on its way back to the sender of this one.
    pub fn reply(&self, mad: Mad) -> Self {
        Self {
            slid: self.dlid,
            dlid: self.slid,
            pkey: self.pkey.full(),
            src_qp: self.dest_qp,
            dest_qp: self.src_qp,
            sl: self.sl,
            mad,
        }
    }
}
