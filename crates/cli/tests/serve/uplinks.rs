//! Stream sockets and VXLAN, between real daemons and against sockets of the test's.

use std::io::{Read, Write};
use std::net::UdpSocket;
use std::os::unix::net::UnixStream;

use rustix::process::Signal;
use vrdma_control::{Client, Request, Status, Uplink, Why};
use vrdma_frontend::abi::{CauseCode, FlowKind, QpType, WcStatus};
use vrdma_frontend::{Endpoint, Guest, PATIENCE, SendWr};

use crate::daemon::{Daemon, Folder, assert_mentions, wait_until};
use crate::traffic::{Pair, failure};

/// A daemon whose guests are named after `name`.
fn host(name: &str, uplink: &str) -> Daemon {
    let words = format!("--socket-path {name}.sock --control control.sock --profile strict");
    Folder::new().serve(&format!("{words} --uplink {uplink}"))
}

fn ask<T: serde::de::DeserializeOwned>(daemon: &Daemon, request: &Request) -> T {
    let mut client = Client::connect(daemon.folder.path("control.sock")).unwrap();
    client.ask(request).unwrap()
}

fn uplink(daemon: &Daemon) -> Uplink {
    ask::<Status>(daemon, &Request::Status { brief: true })
        .uplinks
        .remove(0)
}

fn why(daemon: &Daemon) -> String {
    ask::<Why>(daemon, &Request::Why { clear: false }).to_string()
}

/// An address on loopback that no other test or process has, since it holds this one's ID.
fn address(test: u8) -> String {
    let [_, a, b, c] = (std::process::id() << 2).to_be_bytes();
    format!("127.{a}.{b}.{}:{}", c | 1, 14_000 + u16::from(test))
}

/// A raw packet QP that gets every frame for its port.
struct Station(Endpoint);

impl Station {
    fn new(guest: &Guest) -> Self {
        let endpoint = Endpoint::new(&guest.open().unwrap(), QpType::RawPacket).unwrap();
        endpoint.qp.activate().unwrap();
        endpoint
            .qp
            .create_flow(FlowKind::AllDefault, |_| ())
            .unwrap();
        endpoint
            .qp
            .post_recv(0, &[endpoint.mr.sge(0..10_000)])
            .unwrap();
        Self(endpoint)
    }

    fn mac(&self) -> [u8; 6] {
        self.0.qp.port.info.mac
    }

    fn send(&self, frame: &[u8]) {
        self.0.mr.write(10_000, frame);
        let sge = self.0.mr.sge(10_000..10_000 + frame.len());
        self.0.run(&SendWr::send(sge)).unwrap();
    }

    fn receive(&self) -> Vec<u8> {
        let length = self.0.recv_cq.wait_ok().unwrap().byte_len as usize;
        let frame = self.0.mr.read(0..length);
        self.0.qp.post_recv(0, &[self.0.mr.sge(0..10_000)]).unwrap();
        frame
    }
}

const STRANGER: [u8; 6] = [2, 9, 9, 9, 9, 9];

fn frame(to: [u8; 6], from: [u8; 6], fill: u8) -> Vec<u8> {
    [&to[..], &from, &[0x88, 0xb5], &[fill; 50]].concat()
}

#[test]
fn two_daemons_carry_rdma_over_vxlan_and_one_that_returns_serves_again() {
    let (here, there) = (address(0), address(1));
    let start_far = || host("b", &format!("vxlan:{there},{here},{there}"));
    let (near, mut far) = (host("a", &format!("vxlan:{here},{there}")), start_far());
    let guest = near.guest_on("a.sock");
    let remote = Pair::with_timeout(&guest, &far.guest_on("b.sock"), 14);
    let local = Pair::between(&guest, &near.guest_on("a.sock"));
    remote.verify();

    let (source, target) = (
        remote.a.pd.region(8 << 20).unwrap(),
        remote.b.pd.region(8 << 20).unwrap(),
    );
    let bytes: Vec<_> = (0..=250).cycle().take(8 << 20).collect();
    source.write(0, &bytes);
    remote
        .a
        .run(&SendWr::write(source.all(), target.remote(0)))
        .unwrap();
    source.fill(0);
    remote
        .a
        .run(&SendWr::read(source.all(), target.remote(0)))
        .unwrap();
    assert!(source.to_vec() == bytes && target.to_vec() == bytes);

    far.stop(Signal::KILL);
    assert_eq!(
        failure(remote.write()),
        (WcStatus::RetryExcErr, CauseCode::UplinkSilent)
    );
    assert_mentions(
        &why(&near),
        &[&format!(
            "no answer came through uplink vxlan:{here},{there}"
        )],
    );
    let sent = uplink(&near).tx_frames;
    local.verify();
    assert_eq!(uplink(&near).tx_frames, sent);

    let far = start_far();
    Pair::with_timeout(&guest, &far.guest_on("b.sock"), 14).verify();
}

#[test]
fn vxlan_takes_frames_only_from_its_peers_and_only_for_its_segment() {
    let sockets = [address(3), address(4)].map(|address| UdpSocket::bind(address).unwrap());
    let [peer, other] = &sockets;
    let daemon = host(
        "a",
        &format!("vxlan:{},{},vni=0x10203", address(2), address(3)),
    );
    let station = Station::new(&daemon.guest_on("a.sock"));
    let header = [8, 0, 0, 0, 1, 2, 3, 0];
    let send = |socket: &UdpSocket, header: &[u8], fill| {
        let datagram = [header, &frame(station.mac(), STRANGER, fill)].concat();
        socket.send_to(&datagram, address(2)).unwrap();
    };
    send(other, &header, 1);
    send(peer, &[8, 0, 0, 0, 0, 0, 1, 0], 2);
    send(peer, &[0, 0, 0, 0, 1, 2, 3, 0], 3);
    peer.send_to(&[], address(2)).unwrap();
    send(peer, &header, 4);
    assert_eq!(station.receive(), frame(station.mac(), STRANGER, 4));
    let dropped = uplink(&daemon).dropped;
    assert_eq!(
        ["unknown_peer", "wrong_vni", "malformed"].map(|it| dropped[it]),
        [1, 1, 2]
    );
    assert_mentions(
        &why(&daemon),
        &[&format!("a datagram from {}", address(4)), "its VNI is 1"],
    );

    let (back, datagram) = (frame(STRANGER, station.mac(), 5), &mut [0; 200]);
    station.send(&back);
    peer.set_read_timeout(Some(PATIENCE)).unwrap();
    let length = peer.recv(datagram).unwrap();
    assert_eq!(datagram[..length], [&header[..], &back].concat());
}

/// Plays QEMU's `-netdev stream`.
struct Qemu(UnixStream);

impl Qemu {
    fn connect(daemon: &Daemon, peers: u32) -> Self {
        let socket = UnixStream::connect(daemon.folder.path("net.sock")).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        wait_until("the daemon has accepted", || uplink(daemon).peers == peers);
        Self(socket)
    }

    /// A byte at a time, as a stream may bring it.
    fn send(&mut self, frame: &[u8]) {
        let length = u32::try_from(frame.len()).unwrap().to_be_bytes();
        (length.iter().chain(frame)).for_each(|&byte| self.0.write_all(&[byte]).unwrap());
    }

    fn receive(&mut self) -> Vec<u8> {
        let mut length = [0; 4];
        self.0.read_exact(&mut length).unwrap();
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.0.read_exact(&mut frame).unwrap();
        frame
    }
}

#[test]
fn a_stream_socket_switches_between_its_connections_and_the_guests() {
    let mut daemon = host("a", "stream:net.sock");
    let station = Station::new(&daemon.guest_on("a.sock"));
    let (mut first, mut second) = (Qemu::connect(&daemon, 1), Qemu::connect(&daemon, 2));
    let broadcast = frame([0xff; 6], STRANGER, 1);
    first.send(&broadcast);
    assert_eq!([station.receive(), second.receive()], [&broadcast[..]; 2]);

    let (to_first, to_all) = (
        frame(STRANGER, station.mac(), 2),
        frame([0xff; 6], station.mac(), 3),
    );
    station.send(&to_first);
    station.send(&to_all);
    assert_eq!([first.receive(), first.receive()], [&to_first[..], &to_all]);
    assert_eq!(second.receive(), to_all);

    first.0.write_all(&[0xff; 4]).unwrap();
    assert_eq!(
        first.0.read(&mut [0]).unwrap(),
        0,
        "a peer that has lost step is cut off"
    );
    assert_mentions(
        &why(&daemon),
        &["uplink stream:net.sock", "4294967295 bytes"],
    );
    let mut returned = Qemu::connect(&daemon, 2);
    station.send(&to_first);
    assert_eq!(returned.receive(), to_first);

    assert!(daemon.stop(Signal::TERM).0.success());
    assert!(!daemon.folder.path("net.sock").exists());
}

#[test]
fn a_peer_that_reads_nothing_holds_up_nobody_and_bloats_nothing() {
    let daemon = host("a", "stream:net.sock");
    let guest = daemon.guest_on("a.sock");
    let (station, _stuck) = (Station::new(&guest), Qemu::connect(&daemon, 1));
    let mut long = frame(STRANGER, station.mac(), 1);
    long.resize(9000, 1);
    (0..1000).for_each(|_| station.send(&long));
    assert!(uplink(&daemon).dropped["no_room"] > 400);
    Pair::between(&guest, &daemon.guest_on("a.sock")).verify();
}

#[test]
fn without_an_uplink_the_daemon_has_no_socket_of_the_network() {
    let is_ip = |daemon: &Daemon| {
        let tables = ["udp", "udp6", "tcp", "tcp6"]
            .map(|it| std::fs::read_to_string(daemon.proc(&format!("net/{it}"))));
        let tables = tables.into_iter().flatten().collect::<String>();
        let inodes: Vec<_> = (tables
            .lines()
            .filter_map(|line| line.split_whitespace().nth(9)))
        .collect();
        let links = std::fs::read_dir(daemon.proc("fd")).unwrap().flatten();
        let mut links = links.filter_map(|fd| std::fs::read_link(fd.path()).ok());
        links.any(|link| {
            inodes
                .iter()
                .any(|inode| link.as_os_str() == &*format!("socket:[{inode}]"))
        })
    };
    assert!(!is_ip(&Daemon::start()));
    assert!(is_ip(&host(
        "a",
        &format!("vxlan:{},{}", address(5), address(6))
    )));
}

#[test]
fn what_cannot_work_is_refused_with_the_cause() {
    let (taken, own) = (UdpSocket::bind(address(7)).unwrap(), address(8));
    let taken = taken.local_addr().unwrap();
    for (words, cause) in [
        (format!("--uplink vxlan:{taken},{own}"), "cannot listen on"),
        (
            format!("--uplink vxlan:{own},{own}"),
            "its only peer is itself",
        ),
        (
            "--uplink vxlan:0.0.0.0:47890,127.0.0.1:47890".into(),
            "its only peer is itself",
        ),
        (
            "--uplink vxlan:localhost,203.0.113.9".into(),
            "give an address that the peers can reach",
        ),
        (format!("--uplink vxlan:{own},192.168.1"), "is no address"),
        (
            format!("--uplink vxlan:{own},127.0.0.2,42"),
            "is no address",
        ),
        ("--uplink vxlan:[fe80::1%2]:4789,[::1]".into(), "link-local"),
        (
            format!("--uplink vxlan:{own},[::1]"),
            "all IPv4 or all IPv6",
        ),
        (
            format!("--uplink vxlan:{own},0.0.0.0"),
            "not the address of one host",
        ),
        (
            "--uplink tap:vrdma-none".into(),
            "ip tuntap add vrdma-none mode tap",
        ),
        ("--uplink stream:g.sock".into(), "QEMU needs server=off"),
        (
            "--uplink stream:n.sock,fabric=other".into(),
            "no Ethernet port is on fabric `other`",
        ),
        (
            "--uplink stream:n.sock --link-layer infiniband".into(),
            "no Ethernet port is on fabric `default`",
        ),
        (
            "--wire --link-layer infiniband".into(),
            "--wire needs an Ethernet port",
        ),
        (
            "--wire --sanitize-also overlapping-writes".into(),
            "not found in packets",
        ),
        (
            "--fault packet=any,action=drop".into(),
            "--wire or an --uplink",
        ),
        (
            "--wire --fault packet=response,transport=ud,action=drop".into(),
            "can never fire",
        ),
    ] {
        assert_mentions(
            &Folder::new().refusal(&format!("--socket-path g.sock {words}")),
            &[cause],
        );
    }
}

#[test]
fn the_file_has_uplinks_and_the_wire_too() {
    let daemon = Daemon::configured(
        "control = 'control.sock'\nuplinks = ['stream:net.sock']\nwire = true\n\
         faults = ['packet=request,nth=1,action=duplicate']",
    );
    Pair::on(&daemon).verify();
    let status: Status = ask(&daemon, &Request::Status { brief: true });
    assert_eq!(
        (status.faults[0].fired, &*status.uplinks[0].name),
        (1, "stream:net.sock")
    );
}
