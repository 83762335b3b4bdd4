//! Carries a frame from a raw packet QP through the learning switch, to other ports and to uplinks.

use vrdma_abi::WcStatus;

use super::flood::{self, flood};
use super::sender::{Sender, Stop};
use super::steering::{self, Direction, Frame, steer};
use crate::engine::device::{Arrival, Destination, Endpoint, Origin};
use crate::engine::objects::Hca;
use crate::engine::types::{Cause, Failure, Mac, PortId, SendWr};
use crate::engine::wire::{Frames, Response};
use crate::memory::{Payload, Span};

/// The response says only whether the frame has left the port.
pub fn transmit(
    sender: &mut Sender,
    request: (&SendWr, &mut Option<PortId>),
    (length, payload): (u32, Payload<'_>),
) -> Result<Response, Stop> {
    let Payload::Bytes(bytes) = payload else {
        unreachable!("frames are copied before they are parsed");
    };
    let too_short = Failure::with(WcStatus::LocLenErr)(Cause::value("a frame's length", length));
    let frame = Frame::parse(bytes).ok_or(too_short)?;
    if let Err(cause) = sender.hca.port(sender.port).check_active() {
        return Ok(Response::None(sender.count_unroutable(cause)));
    }
    switch(sender, request, &frame)?;
    let sniffed = steer(
        sender.hca,
        sender.port,
        &frame,
        Direction::Sniffed,
        sender.remote,
    );
    sender.turn.spend(sniffed.bytes);
    (sender.hca.port_mut(sender.port)).count_frames(false, 1, length);
    Ok(Response::Ack)
}

fn switch(
    sender: &mut Sender,
    (wr, flooded): (&SendWr, &mut Option<PortId>),
    frame: &Frame<'_>,
) -> Result<(), Stop> {
    let fields = &frame.headers.fields;
    sender.announce(Mac(fields.src_mac));
    let ((fabric, origin), mac) = (sender.hca.port(sender.port).origin, Mac(fields.dst_mac));
    let destination = sender.turn.peers.topology.find_station(fabric, mac);
    let is_flooded = matches!(destination, Destination::Group);
    let looped = Direction::Looped(is_flooded.then_some(sender.handle));
    let from_interface = sender.qp().is_interface();
    let offer = |receiver: &mut Hca, endpoint: &Endpoint, spans: &mut Vec<Span>| {
        let port = endpoint.id.port;
        Ok(match endpoint.id == origin {
            false if steering::for_adapter(receiver, port, frame).is_some() => {
                endpoint.device.post(Arrival {
                    port,
                    origin: Origin::Port(origin, None),
                    frames: Frames::from_iter([frame.bytes]),
                    remark: None,
                });
                0
            }
            false => steer(receiver, port, frame, Direction::Inbound, spans).bytes,
            // A network stack doesn't expect its own frames back.
            true if from_interface => 0,
            true => steer(receiver, port, frame, looped, spans).bytes,
        })
    };
    if let Destination::Port(endpoint, _) = destination {
        let receiver = sender.turn.peers.reach(sender.hca, &endpoint.device)?;
        let copied = offer(receiver, endpoint, sender.remote)?;
        sender.turn.spend(copied);
        return Ok(());
    }
    if is_flooded {
        flood(sender, (wr, flooded), |_| true, offer)?;
    }
    flood::to_uplinks(sender, (wr, mac), |frames| {
        frames.push(frame.bytes);
        Ok(())
    })
}
