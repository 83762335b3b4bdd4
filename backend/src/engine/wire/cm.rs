//! The few fields of the connection manager's MADs that tell why a connection was refused.

const HEADER_BYTES: usize = 24;
const CLASS_CM: u8 = 7;

const REQ: u16 = 0x10;
const REJ: u16 = 0x12;
const SIDR_REQ: u16 = 0x17;
const SIDR_REP: u16 = 0x18;

/// The reasons of a REJ that programs meet most.
pub const INVALID_SERVICE_ID: u16 = 8;
pub const CONSUMER_REJECT: u16 = 28;

/// `id` is the requester's number for its attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// A REQ, or a SIDR_REQ, which has no QP.
    Request {
        id: u32,
        service_id: u64,
        qp: Option<u32>,
    },
    /// A REJ, or a SIDR_REP that says the same.
    Reject { id: u32, reason: u16 },
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

impl Message {
    pub fn parse(mad: &[u8]) -> Option<Self> {
        let (header, body) = mad.split_at_checked(HEADER_BYTES)?;
        let word = |offset| field(body, offset).map(u32::from_be_bytes);
        let request = |qp| {
            let (id, service_id) = (word(0)?, u64::from_be_bytes(field(body, 8)?));
            Some(Self::Request { id, service_id, qp })
        };
        let reject = |id, reason| Some(Self::Reject { id, reason });
        match (header[1], u16::from_be_bytes(field(header, 16)?)) {
            (CLASS_CM, REQ) => request(Some(word(32)? >> 8)),
            (CLASS_CM, SIDR_REQ) => request(None),
            (CLASS_CM, REJ) => reject(word(4)?, u16::from_be_bytes(field(body, 10)?)),
            (CLASS_CM, SIDR_REP) => match body.get(4)? {
                1 => reject(word(0)?, INVALID_SERVICE_ID),
                2 => reject(word(0)?, CONSUMER_REJECT),
                _ => None,
            },
            _ => None,
        }
    }
}

/// The port of a service ID that rdma_cm has made.
pub fn ip_port(service_id: u64) -> Option<u16> {
    let [.., high, low] = service_id.to_be_bytes();
    (service_id >> 24 == 1).then(|| u16::from_be_bytes([high, low]))
}
