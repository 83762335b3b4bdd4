//! Management datagrams, as a guest's kernel sends and takes them on QP 0 and QP 1.

use vrdma_abi::{GRH_BYTES, GSI_QKEY, MAD_BYTES, QpState, QpType};

use crate::{Context, Endpoint, QpOptions, Result, SendWr};

const SLOT: usize = GRH_BYTES as usize + MAD_BYTES;
const RECEIVES: u32 = 128;

/// A management datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mad(pub [u8; MAD_BYTES]);

impl Mad {
    /// The class of subnet management by LID.
    pub const SUBNET: u8 = 0x01;
    /// That of subnet management by directed route.
    pub const DIRECTED: u8 = 0x81;
    /// That of subnet administration.
    pub const ADMINISTRATION: u8 = 0x03;
    /// That of performance management.
    pub const PERFORMANCE: u8 = 0x04;
    /// Where an SMP's attribute starts.
    pub const SMP_DATA: usize = 64;
    /// Where the administrator's starts.
    pub const SA_DATA: usize = 56;

    /// A request with an attribute of zeros.
    pub fn new(class: u8, method: u8, attribute: u16, modifier: u32) -> Self {
        let version = if class == Self::ADMINISTRATION { 2 } else { 1 };
        Self([0; _])
            .with(0, &[1, class, version, method])
            .with(16, &attribute.to_be_bytes())
            .with(20, &modifier.to_be_bytes())
    }

    /// A request to the administrator.
    pub fn query(method: u8, attribute: u16, component_mask: u64, record: &[u8]) -> Self {
        Self::new(Self::ADMINISTRATION, method, attribute, 0)
            .with(48, &component_mask.to_be_bytes())
            .with(Self::SA_DATA, record)
    }

    /// Makes an SMP leave by these ports, one for each hop.
    #[must_use]
    pub fn directed(self, path: &[u8]) -> Self {
        let hops = u8::try_from(path.len()).unwrap_or(u8::MAX);
        (self.with(1, &[Self::DIRECTED]).with(6, &[1, hops]))
            .with(32, &[0xff; 4])
            .with(129, path)
    }

    /// Makes it the RMPP ACK of a segment, with the last one that may follow.
    #[must_use]
    pub fn acknowledging(self, segment: u32, window_end: u32) -> Self {
        (self.with(24, &[1, 2, 1, 0]))
            .with(28, &segment.to_be_bytes())
            .with(32, &window_end.to_be_bytes())
    }

    /// Replaces some bytes.
    #[must_use]
    pub fn with(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    /// The big-endian field of 16 bits at that offset.
    pub fn half_word(&self, offset: usize) -> u16 {
        u16::from_be_bytes([self.0[offset], self.0[offset + 1]])
    }

    /// Its status, without a directed route's direction.
    pub fn status(&self) -> u16 {
        self.half_word(4) & 0x7fff
    }
}

/// A port's QP 0 or QP 1.
pub struct MadAgent(pub Endpoint);

impl MadAgent {
    /// Creates the QP, and posts its receives.
    pub fn new(context: &Context, qp_type: QpType, port: u8) -> Result<Self> {
        let options = QpOptions {
            port,
            max_recv_wr: RECEIVES,
            ..qp_type.into()
        };
        let agent = Self(Endpoint::new(context, options)?);
        let to_itself = agent.0.qp.towards(&agent.0.qp);
        (to_itself.with(|qp| qp.qkey = GSI_QKEY)).walk_to(QpState::Rts)?;
        (0..RECEIVES.into()).try_for_each(|slot| agent.post(slot))?;
        Ok(agent)
    }

    fn start_of(slot: u64) -> usize {
        SLOT * (1 + usize::try_from(slot).unwrap_or(0))
    }

    fn post(&self, slot: u64) -> Result<()> {
        let start = Self::start_of(slot);
        (self.0.qp).post_recv(slot, &[self.0.mr.sge(start..start + SLOT)])
    }

    /// Sends bytes to the same QP at a LID, and takes what has arrived since the last call.
    pub fn ask(&self, dlid: u16, bytes: &[u8]) -> Result<Vec<Mad>> {
        let Endpoint { qp, mr, .. } = &self.0;
        mr.write(0, bytes);
        let address = qp.port.address_at(dlid, |_| ());
        let number = (qp.qp_type == QpType::Gsi).into();
        (self.0).run(&SendWr::send(mr.sge(0..bytes.len())).to(address, number, GSI_QKEY))?;
        self.take()
    }

    /// Takes what has arrived since the last call.
    pub fn take(&self) -> Result<Vec<Mad>> {
        let arrived = self.0.recv_cq.drain().into_iter().map(|completion| {
            let end = Self::start_of(completion.wr_id) + SLOT;
            let mad = Mad([0; _]).with(0, &self.0.mr.read(end - MAD_BYTES..end));
            self.post(completion.wr_id).map(|()| mad)
        });
        arrived.collect()
    }
}
