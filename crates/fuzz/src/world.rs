//! The objects that a scenario starts with.

use vrdma_frontend::abi::{
    ACCESS_REMOTE_READ, ACCESS_REMOTE_WRITE, FLUSH_GLOBAL, FlowKind, QpState, QpType,
    RXE_CAPABILITIES, SEND_IP_CSUM,
};
use vrdma_frontend::{
    Context, Cq, Mr, Mw, Payload, Pd, Qp, QpOptions, Result, Sanitize, SendWr, Srq,
};

use crate::input::Input;

pub const GROUP: [u8; 16] = [0xff, 0x0e, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1];
pub const REGION_BYTES: usize = 3 * 4096;

/// Ethernet, IPv4 and TCP.
#[rustfmt::skip]
const HEADER: [u8; 54] = [
    0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 2, 0, 0, 0, 0, 9, 8, 0,
    0x45, 0, 0, 40, 0, 1, 0x40, 0, 64, 6, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2,
    0, 1, 0, 2, 0, 0, 0, 1, 0, 0, 0, 1, 0x50, 0x18, 1, 0, 0, 0, 0, 0,
];

/// A program with one of everything.
pub struct Program {
    pub pd: Pd,
    pub cq: Cq,
    /// An ordinary one, and one for XRC if the context has that.
    pub srqs: Vec<Srq>,
    pub mr: Mr,
    pub windows: [Mw; 2],
    pub qps: Vec<Qp>,
    xrc_target: Option<Qp>,
}

impl Program {
    pub fn new(context: &Context) -> Result<Self> {
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(32)?);
        let (mut srqs, mut xrc_target) = (vec![pd.create_srq(4, 2)?], None);
        if !context.rxe {
            let xrcd = context.alloc_xrcd()?;
            srqs.push(pd.create_xrc_srq(4, 2, xrcd, &cq)?);
            xrc_target = Some(context.create_xrc_target(xrcd)?);
        }
        let kinds = [
            (QpType::Rc, None),
            (QpType::Rc, Some(&srqs[0])),
            (QpType::Uc, None),
            (QpType::Ud, None),
            (QpType::RawPacket, None),
            (QpType::XrcIni, None),
        ];
        let lacking = if context.rxe { !RXE_CAPABILITIES } else { 0 };
        let kinds = (kinds.into_iter()).filter(|(kind, _)| kind.capability() & lacking == 0);
        let qps = kinds.map(|(qp_type, srq)| {
            let options = QpOptions {
                max_send_wr: 4,
                max_recv_wr: 4,
                max_tso_header: if qp_type == QpType::XrcIni { 0 } else { 64 },
                srq,
                ..qp_type.into()
            };
            pd.create_qp(options, &cq, &cq)
        });
        let qps = qps.collect::<Result<_>>()?;
        let memory = context.guest().memory();
        let buffer = memory.allocate(REGION_BYTES, vrdma_frontend::Layout::Scattered);
        Ok(Self {
            mr: pd.register(&buffer, vrdma_frontend::ACCESS_ALL)?,
            windows: [pd.alloc_mw(1)?, pd.alloc_mw(2)?],
            qps,
            xrc_target,
            pd,
            cq,
            srqs,
        })
    }

    /// Connects each QP to its like in `peer`.
    pub fn connect(&self, peer: &Self) -> Result<()> {
        for (ours, theirs) in self.qps.iter().zip(&peer.qps) {
            if let (QpType::XrcIni, Some(target)) = (ours.qp_type, &peer.xrc_target) {
                ours.connect(target)?;
            } else {
                ours.towards(theirs).walk_to(QpState::Rts)?;
            }
            match ours.qp_type {
                QpType::Ud => ours.attach_multicast(GROUP)?,
                QpType::RawPacket => drop(ours.create_flow(FlowKind::Normal, |_| ())?),
                _ => {}
            }
        }
        Ok(())
    }

    /// How many of its QPs have their like in `peer`.
    pub fn pairs(&self, peer: &Self) -> usize {
        self.qps.len().min(peer.qps.len())
    }

    /// Posts a receive to each queue that has room.
    pub fn post_receives(&self) {
        let sges = [self.mr.sge(0..100), self.mr.sge(4000..REGION_BYTES)];
        let qps = self.qps.iter().map(|qp| qp.post_recv(0, &sges));
        qps.chain(self.srqs.iter().map(|srq| srq.post_recv(0, &sges)))
            .for_each(drop);
    }

    /// A well-formed request of any opcode, for the QP at `index`.
    pub fn request(&self, index: usize, peer: &Self, input: &mut Input) -> SendWr<'static> {
        let local = self
            .mr
            .sge(0..*input.pick(&[8, 0, 1, 1000, 5000, REGION_BYTES]));
        let (word, remote) = (self.mr.sge(0..8), peer.mr.remote(0));
        let window = input.pick(&self.windows);
        let access = ACCESS_REMOTE_READ | ACCESS_REMOTE_WRITE;
        let requests = [
            SendWr::send(local),
            SendWr::send(Payload::Inline(&HEADER)).flags(SEND_IP_CSUM),
            SendWr::send_with_imm(Payload::Inline(&HEADER), 1),
            SendWr::send_with_inv(local, peer.windows[1].key_with(1)),
            SendWr::write(local, remote),
            SendWr::write(word, remote).edit(|entry| entry.rkey = peer.windows[1].key_with(1)),
            SendWr::write_with_imm(local, remote, 1),
            SendWr::read(local, remote),
            SendWr::compare_swap(word, remote, 0, 1),
            SendWr::fetch_add(word, remote, 1),
            SendWr::atomic_write(&[1; 8], remote),
            SendWr::flush(remote, 64, FLUSH_GLOBAL),
            SendWr::bind(window, window.key_with(1), local, access),
            SendWr::invalidate(window.key_with(1)),
            SendWr::tso(&HEADER, local, 700),
        ];
        let request = input
            .pick(&requests)
            .between(&self.qps[index], &peer.qps[index]);
        match self.qps[index].qp_type {
            QpType::XrcIni => request.to_srq(peer.srqs[1].number),
            _ => request,
        }
    }
}

/// In half of the runs, the sanitizer with all that it can look for.
pub fn sanitizer(input: &mut Input) -> Option<Sanitize> {
    let also = ["leak", "overlapping-writes"].map(|kind| kind.parse().expect("a kind"));
    (input.below(2) == 1).then(|| Sanitize {
        also: also.into(),
        suppress: Vec::new(),
    })
}
