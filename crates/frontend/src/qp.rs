//! Queue pairs.

use std::sync::atomic::{AtomicU32, Ordering, fence};

use vrdma_abi::{
    ATOMIC_WRITE_BYTES, ATTR_STATE, Command, Completion, CreateFlow, CreateQp, Created, FlowKind,
    ModifyQp, Multicast, QpAttributes, QpState, QpType, RingLayout, RxeSendEntry, SendLimits, Sge,
    WcQueue,
};
use zerocopy::IntoBytes;

use crate::ring::{CONTROL_BYTES, Ring, control_offset, layout_for, recv_layout};
use crate::{Context, Cq, Error, Memory, Pd, Port, Result, SendWr, Srq, narrow, rxe};

/// What a queue pair is made with. The parts that its type has no use for are ignored.
#[derive(Clone, Copy)]
pub struct QpOptions<'a> {
    /// The transport.
    pub qp_type: QpType,
    /// The port that the QP will be on.
    pub port: u8,
    /// Requests in the send queue.
    pub max_send_wr: u32,
    /// Requests in the receive queue.
    pub max_recv_wr: u32,
    /// Scatter/gather entries in a request of either queue.
    pub max_sge: u16,
    /// Inline bytes in a request.
    pub max_inline_data: u16,
    /// Header bytes in a large send.
    pub max_tso_header: u16,
    /// `QP_SIGNAL_ALL` and `QP_BLOCK_MULTICAST_LOOPBACK`.
    pub flags: u8,
    /// Takes the place of the receive queue.
    pub srq: Option<&'a Srq>,
}

impl QpOptions<'_> {
    /// A modest QP on port 1.
    pub fn new(qp_type: QpType) -> Self {
        Self {
            qp_type,
            port: 1,
            max_send_wr: 128,
            max_recv_wr: 128,
            max_sge: 4,
            max_inline_data: 64,
            max_tso_header: 0,
            flags: 0,
            srq: None,
        }
    }

    fn send_layout(&self, context: &Context) -> RingLayout {
        if context.rxe {
            let inline = self.max_inline_data.max(ATOMIC_WRITE_BYTES).into();
            let data = (usize::from(self.max_sge) * size_of::<Sge>()).max(inline);
            return rxe::layout(0, self.max_send_wr, size_of::<RxeSendEntry>() + data);
        }
        let limits = SendLimits {
            qp_type: self.qp_type,
            // With room for what the device lacks, so that a test can see it refused.
            capabilities: u64::MAX,
            max_sge: self.max_sge,
            max_inline_data: self.max_inline_data,
            max_tso_header: self.max_tso_header,
        };
        layout_for(self.max_send_wr, limits.entry_size())
    }
}

impl From<QpType> for QpOptions<'_> {
    fn from(qp_type: QpType) -> Self {
        Self::new(qp_type)
    }
}

/// A queue pair.
pub struct Qp {
    pub(crate) context: Context,
    max_send_wr: u32,
    max_recv_wr: u32,
    control_offset: usize,
    /// The guest-physical address of two words that the device never sees: the oldest busy index
    /// of the send ring and of the receive ring. Polling finds them through the completion.
    cookie: u64,
    /// The handle.
    pub handle: u32,
    /// The QP number.
    pub number: u32,
    /// The doorbell.
    pub doorbell: u32,
    /// The transport.
    pub qp_type: QpType,
    /// The port that it was made for.
    pub port: Port,
    /// The send ring.
    pub send_ring: Ring,
    /// The receive ring.
    pub recv_ring: Ring,
}

impl Pd {
    /// Makes a queue pair, in the RESET state, from a `QpType` or `QpOptions`.
    pub fn create_qp<'a>(
        &self,
        options: impl Into<QpOptions<'a>>,
        send_cq: &Cq,
        recv_cq: &Cq,
    ) -> Result<Qp> {
        self.create_qp_with(options, send_cq, recv_cq, |_| ())
    }

    /// Like `create_qp`, after `change` has edited the command.
    pub fn create_qp_with<'a>(
        &self,
        options: impl Into<QpOptions<'a>>,
        send_cq: &Cq,
        recv_cq: &Cq,
        change: impl FnOnce(&mut CreateQp),
    ) -> Result<Qp> {
        let options = options.into();
        let receives = options.qp_type != QpType::XrcIni;
        let mut request = CreateQp {
            send_ring: options.send_layout(&self.context),
            pd: self.handle,
            send_cq: send_cq.handle,
            recv_cq: if receives { recv_cq.handle } else { 0 },
            srq: options.srq.map_or(0, |srq| srq.handle),
            max_send_sge: options.max_sge,
            max_inline_data: options.max_inline_data,
            max_tso_header: options.max_tso_header,
            flags: options.flags,
            port: u8::from(options.qp_type.is_management()) * options.port,
            ..CreateQp::default()
        };
        if receives && options.srq.is_none() {
            let (start, max_sge) = (control_offset(&request.send_ring), options.max_sge.into());
            request.recv_ring = recv_layout(&self.context, start, options.max_recv_wr, max_sge);
            request.max_recv_sge = options.max_sge;
        }
        Qp::create(&self.context, &options, request, change)
    }
}

impl Context {
    /// Makes the receiving end of an XRC connection on port 1, in the RESET state.
    pub fn create_xrc_target(&self, xrcd: u32) -> Result<Qp> {
        let options = QpOptions::new(QpType::XrcTgt);
        Qp::create(self, &options, CreateQp::default(), |qp| qp.xrcd = xrcd)
    }
}

impl Qp {
    fn create(
        context: &Context,
        options: &QpOptions,
        mut request: CreateQp,
        change: impl FnOnce(&mut CreateQp),
    ) -> Result<Self> {
        let control = control_offset(&request.send_ring).max(control_offset(&request.recv_ring));
        let buffer = context.queue_memory(control + CONTROL_BYTES);
        let cookie = buffer.memory().reserve(size_of::<[u32; 2]>(), 64);
        if options.qp_type != QpType::XrcTgt {
            request.buffer = buffer.extent_list();
        }
        request.control_offset = narrow(control);
        request.cookie = cookie;
        request.qp_type = options.qp_type as u8;
        if context.rxe {
            Ring::new(context, buffer.clone(), request.send_ring).start_rxe(options.max_send_wr);
            Ring::new(context, buffer.clone(), request.recv_ring).start_rxe(options.max_recv_wr);
        }
        change(&mut request);
        let created: Created = context.command(Command::CreateQp, &request)?;
        Ok(Self {
            context: context.clone(),
            max_send_wr: options.max_send_wr,
            max_recv_wr: options.max_recv_wr,
            control_offset: control,
            cookie,
            handle: created.handle,
            number: created.number,
            doorbell: created.doorbell,
            qp_type: options.qp_type,
            port: context.guest().port(options.port)?,
            send_ring: Ring::new(context, buffer.clone(), request.send_ring),
            recv_ring: Ring::new(context, buffer, request.recv_ring),
        })
    }

    /// Posts a send request and rings the doorbell.
    #[inline]
    pub fn post_send(&self, request: &SendWr) -> Result<()> {
        self.push_send(request)?;
        self.ring_doorbell()
    }

    /// Posts a send request without ringing, so that one doorbell can serve many.
    #[inline]
    pub fn push_send(&self, request: &SendWr) -> Result<()> {
        if self.send_ring.rxe {
            return (self.send_ring).push_rxe_send(request, self.qp_type.is_datagram());
        }
        (self.send_ring).check_room(self.first_busy(WcQueue::Send), self.max_send_wr)?;
        let address = if self.qp_type.is_datagram() {
            request.address.as_bytes()
        } else {
            &[]
        };
        let tail = [address, request.operands.bytes(), request.payload.bytes()];
        self.send_ring.push(request.entry.as_bytes(), &tail)
    }

    /// Rings the doorbell.
    #[inline]
    pub fn ring_doorbell(&self) -> Result<()> {
        self.context.ring(self.doorbell)
    }

    /// Posts a receive.
    #[inline]
    pub fn post_recv(&self, wr_id: u64, sges: &[Sge]) -> Result<()> {
        if self.recv_ring.rxe {
            return self.recv_ring.push_rxe_recv(wr_id, sges);
        }
        (self.recv_ring).check_room(self.first_busy(WcQueue::Recv), self.max_recv_wr)?;
        self.recv_ring.push_recv(wr_id, sges)?;
        // The device sets `flushing` and then looks for receives; we do the opposite.
        fence(Ordering::SeqCst);
        let flushing: &AtomicU32 = self.recv_ring.buffer.atomic(self.control_offset);
        match flushing.load(Ordering::Relaxed) {
            0 => Ok(()),
            _ => self.ring_doorbell(),
        }
    }

    /// Changes the attributes that the `ATTR_*` mask selects. A move to RESET empties the rings;
    /// `Cq::purge` is left to the caller.
    pub fn modify(&self, mask: u32, attributes: &QpAttributes) -> Result<()> {
        let request = ModifyQp {
            qp: self.handle,
            mask,
            attributes: *attributes,
        };
        self.context.command::<()>(Command::ModifyQp, &request)?;
        if mask & ATTR_STATE != 0 && attributes.state == QpState::Reset as u8 {
            self.send_ring.buffer.fill(0);
            self.send_ring.next.set(0);
            self.recv_ring.next.set(0);
            self.context.guest().memory().write(self.cookie, &[0u32; 2]);
            if self.context.rxe {
                self.send_ring.start_rxe(self.max_send_wr);
                self.recv_ring.start_rxe(self.max_recv_wr);
            }
        }
        Ok(())
    }

    /// Changes the state and nothing else.
    pub fn set_state(&self, state: QpState) -> Result<()> {
        let attributes = QpAttributes {
            state: state as u8,
            ..QpAttributes::default()
        };
        self.modify(ATTR_STATE, &attributes)
    }

    /// The attributes.
    pub fn query(&self) -> Result<QpAttributes> {
        self.context.command_on(Command::QueryQp, self.handle)
    }

    /// The state.
    pub fn state(&self) -> Result<QpState> {
        QpState::from_repr(self.query()?.state).ok_or(Error::Malformed("state"))
    }

    /// Joins a multicast group.
    pub fn attach_multicast(&self, gid: [u8; 16]) -> Result<()> {
        self.multicast(Command::AttachMulticast, gid)
    }

    /// Leaves a multicast group.
    pub fn detach_multicast(&self, gid: [u8; 16]) -> Result<()> {
        self.multicast(Command::DetachMulticast, gid)
    }

    /// Steers frames to this QP, and returns the rule's handle. It matches every frame unless
    /// `change` narrows it.
    pub fn create_flow(&self, kind: FlowKind, change: impl FnOnce(&mut CreateFlow)) -> Result<u32> {
        let mut request = CreateFlow {
            qp: self.handle,
            port: self.port.number,
            kind: kind as u8,
            ..CreateFlow::default()
        };
        change(&mut request);
        let created: Created = self.context.command(Command::CreateFlow, &request)?;
        Ok(created.handle)
    }

    /// Removes a steering rule.
    pub fn destroy_flow(&self, flow: u32) -> Result<()> {
        self.context.command_on(Command::DestroyFlow, flow)
    }

    /// Destroys the queue pair.
    pub fn destroy(&self) -> Result<()> {
        self.context.command_on(Command::DestroyQp, self.handle)
    }

    fn multicast(&self, command: Command, gid: [u8; 16]) -> Result<()> {
        let (qp, reserved) = (self.handle, 0);
        (self.context).command(command, &Multicast { gid, qp, reserved })
    }

    #[inline]
    fn first_busy(&self, queue: WcQueue) -> &AtomicU32 {
        first_busy(self.send_ring.buffer.memory(), self.cookie, queue)
    }
}

/// Frees the slots that `completion` accounts for.
#[inline]
pub(crate) fn free_slots(memory: &Memory, completion: &Completion) {
    if let Some(queue @ (WcQueue::Send | WcQueue::Recv)) = WcQueue::from_repr(completion.queue)
        && memory.range().contains(&completion.cookie)
    {
        first_busy(memory, completion.cookie, queue)
            .store(completion.index.wrapping_add(1), Ordering::Release);
    }
}

#[inline]
fn first_busy(memory: &Memory, cookie: u64, queue: WcQueue) -> &AtomicU32 {
    memory.atomic(cookie + queue as u64 * size_of::<u32>() as u64)
}
