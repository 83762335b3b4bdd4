"""RoCE through a guest that routes, and past a sniffer. Neither needs an option."""

import pytest
from scapy.layers.inet import UDP
from scapy.layers.l2 import Ether

from frames import PORT, Rule, raw_qp, steer
from puppet import Cause, Status, Type, check_both_ways, connect

ROCE_V2_PORT = 4791
# By version: the address of host H in subnet S, the length of its prefix, and its GIDs.
PLANS = {
    "ipv4": ("198.19.{}.{}", 24, "::ffff:198.19.0.0/112"),
    "ipv6": ("fd19:{}::{}", 64, "fd19::/16"),
}


@pytest.fixture(params=PLANS)
def routed(request, pair, undo):
    """g0 and g1 in subnets 1 and 2 on their first ports, and g0's second port as the router."""
    form, length, gids = PLANS[request.param]
    nodad = "nodad" * (request.param == "ipv6")
    undo("g0", "ip -n router link set vrdma0p2 netns 1; ip netns delete router; lab-network")
    pair.run(
        "g0",
        f"""set -e
        ip netns add router
        ip link set vrdma0p2 netns router
        ip netns exec router sh -ec 'cd /proc/sys/net
            echo 1 | tee ipv4/ip_forward ipv6/conf/all/forwarding
            echo 0 | tee ipv4/conf/*/send_redirects ipv6/conf/*/accept_dad'
        ip -n router link set vrdma0p2 up
        ip -n router address add {form.format(1, 9)}/{length} dev vrdma0p2 {nodad}
        ip -n router address add {form.format(2, 9)}/{length} dev vrdma0p2 {nodad}""",
    )
    for own, guest in enumerate(pair.guests, 1):
        address = f"{form.format(own, 1)}/{length} dev vrdma0p1"
        route = f"{form.format(3 - own, 0)}/{length} via {form.format(own, 9)}"
        undo(guest, f"ip route delete {route}; ip address delete {address}")
        pair.run(guest, f"ip address add {address} {nodad} && ip route add {route}")
    return form.format(2, 1), gids, f"{form.format(2, 0)}/{length} via {form.format(1, 9)}"


def test_rdma_cm_connects_through_a_router(pair, routed):
    options = f"-V -C 10 -S 20000 -a {routed[0]}"
    with pair.counting("g0", PORT) as router:
        pair.client_server(f"rping -s {options}", f"rping -c {options}", ("g1", "g0"))
    assert router["rx_frame_bytes"] > 2 * 10 * 20000 and router["rx_bytes"] == 0


def test_a_packet_dies_at_the_router_when_its_hop_limit_runs_out(pair, routed, g0, g1):
    def connection(hop_limit):
        pair.run("g0", f"ip route replace {routed[2]} hoplimit {hop_limit}")
        return connect(*(each.qp(Type.RC, each.gid(network=routed[1])) for each in (g0, g1)))

    check_both_ways(*connection(2))
    a, b = connection(1)
    b.post_receives(1)
    a.send(b"too far", Status.RETRY_EXC_ERR, Cause.NO_DESTINATION_GID)
    assert b.messages() == []
    assert any("as a router brought no answer" in finding["text"] for finding in pair.why())


def test_a_sniffer_sees_requests_and_their_answers(g0, g1):
    sniffer = raw_qp(g1)
    sniffer.post_receives(64)
    steer(sniffer, rule=Rule.SNIFFER)
    a, b = connect(*(each.qp(Type.RC, each.gid(PORT)) for each in (g0, g1)))
    check_both_ways(a, b)
    frames = map(Ether, sniffer.messages())
    packets = [bytes(it[UDP].payload) for it in frames if UDP in it and it.dport == ROCE_V2_PORT]
    send_only, acknowledge = 0x04, 0x11
    assert [packet[0] for packet in packets] == [send_only, acknowledge] * 2
    assert f"from {a.gid} to {b.gid}".encode() in packets[0]
