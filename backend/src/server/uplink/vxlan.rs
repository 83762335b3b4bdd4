//! VXLAN (RFC 7348) on one UDP socket. Runs of frames cross the host's network stack as one packet.

use std::collections::HashSet;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vrdma_control::VXLAN_PORT;

use super::Link;
use crate::engine::{Frames, Medium, Uplink, UplinkDrop, UplinkReceiver};

const HEADER_BYTES: usize = 8;
/// The flag that says that the header has a VNI.
const HAS_VNI: u8 = 0x08;
/// The most datagrams and bytes that Linux takes as one packet.
const MAX_SEGMENTS: usize = 64;
const MAX_PACKET: usize = 65_000;
/// What the socket's buffers are asked to hold. The host may grant less.
const BUFFER_BYTES: usize = 4 << 20;
/// How long until runs are tried again where they failed: routes and MTUs change.
const MTU_LIFETIME: Duration = Duration::from_secs(1);

struct Peer {
    address: SocketAddr,
    /// Datagrams from this length on go singly until that time: they exceed the MTU of the way.
    fragmented: Mutex<Option<(usize, Instant)>>,
}

impl Peer {
    fn fragmented_from(&self) -> usize {
        let mut known = self.fragmented.lock();
        known.take_if(|(_, until)| *until < Instant::now());
        known.map_or(usize::MAX, |(length, _)| length)
    }
}

pub struct Vxlan {
    socket: UdpSocket,
    peers: Vec<Peer>,
    header: [u8; HEADER_BYTES],
}

fn resolve((host, port): &(String, u16)) -> Result<Vec<SocketAddr>, String> {
    let found = (host.as_str(), *port).to_socket_addrs();
    Ok(found
        .map_err(|error| format!("cannot find `{host}`: {error}"))?
        .collect())
}

impl Vxlan {
    pub fn bind(name: &(String, u16), names: &[(String, u16)], vni: u32) -> Result<Self, String> {
        let candidates = names.iter().map(resolve).collect::<Result<Vec<_>, _>>()?;
        let like = |local: &SocketAddr, found: &[SocketAddr]| {
            (found.iter().copied()).find(|peer| peer.is_ipv4() == local.is_ipv4())
        };
        let with_peers = |local: SocketAddr| {
            let peers = candidates.iter().map(|found| like(&local, found));
            Some((local, peers.collect::<Option<Vec<_>>>()?))
        };
        let mut locals = resolve(name)?;
        // Debian gives a host's own name a loopback address too.
        locals.sort_by_key(|local| local.ip().is_loopback());
        let (local, mut peers) = (locals.into_iter().find_map(with_peers))
            .ok_or("its addresses must be all IPv4 or all IPv6")?;
        if let Some(peer) = peers.iter().find(|peer| !is_one_host(peer.ip())) {
            return Err(format!("{} is not the address of one host", peer.ip()));
        }
        if local.ip().is_loopback() && peers.iter().any(|peer| !peer.ip().is_loopback()) {
            return Err(format!(
                "`{}` is {} here; give an address that the peers can reach",
                name.0,
                local.ip()
            ));
        }
        // So that all hosts can be given the same list.
        let is_own = |peer: &SocketAddr| {
            local.ip().is_unspecified() && peer.port() == local.port() && is_here(peer.ip())
        };
        let mut seen = HashSet::from([local]);
        peers.retain(|peer| !is_own(peer) && seen.insert(*peer));
        if peers.is_empty() {
            return Err("its only peer is itself; name another host, or another port".into());
        }
        let socket = UdpSocket::bind(local).map_err(|error| {
            format!(
                "cannot listen on {local}: {error}; give an address of this host, and a free port"
            )
        })?;
        let options = setsockopt(&socket, sockopt::UdpGroSegment, &true)
            .and_then(|()| setsockopt(&socket, sockopt::RxqOvfl, &1))
            .and_then(|()| setsockopt(&socket, sockopt::RcvBuf, &BUFFER_BYTES))
            .and_then(|()| setsockopt(&socket, sockopt::SndBuf, &BUFFER_BYTES));
        options.map_err(|error| format!("cannot set its socket up: {error}"))?;
        let peers = peers.into_iter().map(|address| Peer {
            address,
            fragmented: Mutex::default(),
        });
        let [_, high, middle, low] = vni.to_be_bytes();
        Ok(Self {
            socket,
            peers: peers.collect(),
            header: [HAS_VNI, 0, 0, 0, high, middle, low, 0],
        })
    }

    /// Linux and switches send from ports that vary. So a peer on VXLAN's own port is known by its
    /// address alone.
    fn find_peer(&self, source: SocketAddr) -> Option<u8> {
        let find = |port| {
            let mut peers = (0..).zip(&self.peers);
            peers.find(|(_, it)| (it.address.ip(), it.address.port()) == (source.ip(), port))
        };
        Some(find(source.port()).or_else(|| find(VXLAN_PORT))?.0)
    }

    /// The frame in a datagram.
    fn decapsulate<'d>(&self, datagram: &'d [u8], uplink: &Uplink) -> Option<&'d [u8]> {
        match datagram.split_first_chunk::<HEADER_BYTES>() {
            Some((header @ &[flags, _, _, _, high, middle, low, _], frame))
                if flags & HAS_VNI != 0 =>
            {
                if header[4..7] == self.header[4..7] {
                    return Some(frame);
                }
                let vni = u32::from_be_bytes([0, high, middle, low]);
                uplink.count_drop(UplinkDrop::WrongVni, 1, vni);
            }
            _ => uplink.count_drop(UplinkDrop::Malformed, 1, "it has no VXLAN header"),
        }
        None
    }

    /// Sends frames of which all but the last have one length, and that is no shorter.
    fn send_run(&self, peer: &Peer, run: &[&[u8]]) -> nix::Result<()> {
        let parts = run.iter().flat_map(|frame| [&self.header[..], frame]);
        let parts: Vec<_> = parts.map(IoSlice::new).collect();
        let length = u16::try_from(HEADER_BYTES + run[0].len()).map_err(|_| Errno::EMSGSIZE)?;
        let segments = [ControlMessage::UdpGsoSegments(&length)];
        let control = &segments[..usize::from(run.len() > 1)];
        let (socket, address) = (self.socket.as_raw_fd(), SockaddrStorage::from(peer.address));
        sendmsg(
            socket,
            &parts,
            control,
            MsgFlags::MSG_DONTWAIT,
            Some(&address),
        )
        .map(drop)
    }
}

/// Whether this host has the address.
fn is_here(address: IpAddr) -> bool {
    let own = getifaddrs().into_iter().flatten();
    let mut own = own.filter_map(|interface| to_socket_address(interface.address?));
    address.is_loopback() || own.any(|own| own.ip() == address)
}

fn to_socket_address(address: SockaddrStorage) -> Option<SocketAddr> {
    let v4 = (address.as_sockaddr_in()).map(|&it| SocketAddr::V4(it.into()));
    v4.or((address.as_sockaddr_in6()).map(|&it| SocketAddr::V6(it.into())))
}

fn is_one_host(address: IpAddr) -> bool {
    !address.is_unspecified() && !address.is_multicast()
}

/// How many of the first frames can be sent as one packet.
fn run_length(frames: &[&[u8]], fragmented_from: usize) -> usize {
    let length = frames[0].len();
    if length >= fragmented_from {
        return 1;
    }
    let most = MAX_SEGMENTS.min(MAX_PACKET / (HEADER_BYTES + length));
    let alike = frames.iter().take_while(|it| it.len() == length).count();
    let has_shorter = frames.get(alike).is_some_and(|next| next.len() < length);
    (alike + usize::from(has_shorter)).min(most).max(1)
}

impl Link for Vxlan {
    fn read(&self, receiver: &mut UplinkReceiver) -> io::Error {
        let (mut buffer, mut control) = (vec![0; 1 << 16], nix::cmsg_space!(i32, u32));
        let (uplink, mut overflow) = (Arc::clone(receiver.uplink()), 0_u32);
        loop {
            let (socket, parts) = (self.socket.as_raw_fd(), &mut [IoSliceMut::new(&mut buffer)]);
            let message =
                recvmsg::<SockaddrStorage>(socket, parts, Some(&mut control), MsgFlags::empty());
            let message = match message {
                Ok(message) => message,
                Err(Errno::EINTR | Errno::ENOMEM) => continue,
                Err(error) => return error.into(),
            };
            let (length, mut segment) = (message.bytes, message.bytes);
            for one in message.cmsgs().into_iter().flatten() {
                match one {
                    ControlMessageOwned::UdpGroSegments(size) => {
                        segment = size.try_into().unwrap_or(0)
                    }
                    ControlMessageOwned::RxqOvfl(total) if total != overflow => {
                        let more = total.wrapping_sub(std::mem::replace(&mut overflow, total));
                        uplink.count_drop(UplinkDrop::SocketOverflow, more as usize, "");
                    }
                    _ => {}
                }
            }
            let Some(source) = message.address.and_then(to_socket_address) else {
                continue;
            };
            let datagrams = buffer[..length].chunks(segment.max(1));
            let Some(peer) = self.find_peer(source) else {
                uplink.count_drop(UplinkDrop::UnknownPeer, datagrams.len().max(1), source);
                continue;
            };
            let datagrams = datagrams.chain((length == 0).then_some(&[][..]));
            let frames = datagrams.filter_map(|datagram| self.decapsulate(datagram, &uplink));
            receiver.receive(peer, &frames.collect::<Vec<_>>());
        }
    }
}

impl Medium for Vxlan {
    fn peers(&self) -> u64 {
        u64::MAX >> (64 - self.peers.len())
    }

    fn has_room(&self, _: u8) -> bool {
        let socket = &mut [PollFd::new(&self.socket, PollFlags::OUT)];
        poll(socket, Some(&Timespec::default())) != Ok(0)
    }

    fn send(&self, peer: u8, frames: &Frames, uplink: &Uplink) {
        let (peer, frames) = (
            &self.peers[usize::from(peer)],
            Vec::from_iter(frames.iter()),
        );
        let (mut rest, mut limit) = (&frames[..], peer.fragmented_from());
        while !rest.is_empty() {
            let (run, after) = rest.split_at(run_length(rest, limit));
            match self.send_run(peer, run) {
                Ok(()) => {}
                // Linux segments nothing that it would have to fragment.
                Err(Errno::EINVAL | Errno::EMSGSIZE | Errno::EIO) if run.len() > 1 => {
                    limit = run[0].len();
                    *peer.fragmented.lock() = Some((limit, Instant::now() + MTU_LIFETIME));
                    continue;
                }
                Err(Errno::EAGAIN | Errno::ENOBUFS) => {
                    return uplink.count_drop(UplinkDrop::NoRoom, rest.len(), "");
                }
                Err(error) => {
                    let detail = format_args!("{}: {}", peer.address, error.desc());
                    return uplink.count_drop(UplinkDrop::SendFailed, rest.len(), detail);
                }
            }
            rest = after;
        }
    }
}
