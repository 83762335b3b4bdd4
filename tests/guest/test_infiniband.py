"""InfiniBand under the built-in manager, judged by Linux and by stock tools.

The lab has the manual's configuration, two InfiniBand ports and an Ethernet one.
"""

import contextlib
import json
import re
import subprocess

import pytest
import test_kernel_users as storage
import test_stacks as stacks
from pytest_vrdma import LAB_TIMEOUT, vrdma, wait_until
from test_rdma_core import RUNNER, names_in, run_suite

import harness
import manual
from puppet import Cause, Event, Gid, Status, Type, check_both_ways, check_delivery, connect
from stock import with_stock

KIB, MIB = 1 << 10, 1 << 20
GRH_FLAG = 1
CARRIER = "cat /sys/class/net/vrdma0p1/carrier"
# The entries of the manual's partitions: full and limited members, and limited ones alone.
MIXED, LIMITED = 1, 2


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    config = tmp_path_factory.mktemp("infiniband") / "vrdma.toml"
    config.write_text(manual.blocks("infiniband", "toml")[0])
    with harness.start_lab(
        link_layer="infiniband,infiniband,ethernet",
        serve_arg=[f"--config={config}"],
        packages=harness.pair_packages(),
    ) as lab:
        yield lab


@pytest.fixture(autouse=True)
def forget_findings(lab):
    lab.vrdma("why", "--clear")


def port_of(lab, guest, port=1):
    (device,) = (each for each in lab.status()["guests"] if each["name"] == guest)
    return device["ports"][port - 1]


def lid_of(lab, guest, port=1):
    return port_of(lab, guest, port)["infiniband"]["lid"]


def place(lab, guest, port=1, grh=False, sl=0, lid_offset=0, path_bits=0):
    """Stands for a port in `Puppet.qp`, with the way in which peers address it."""
    gid = port_of(lab, guest, port)["gids"][0]["gid"] * grh
    return Gid(port, 0, f"{gid}@{lid_of(lab, guest, port) + lid_offset},{sl},{path_bits}", 0, "")


def texts(lab):
    return "\n".join(finding["text"] for finding in lab.why())


def field(output, name):
    return re.search(rf"{name}:?[. ]*(\S+)", output)[1]


def await_ping(lab):
    wait_until(lambda: lab.run("g0", "ping -c1 -W1 g1", check=False).returncode == 0, "IPoIB")


def test_ports_are_active_and_the_tools_agree_with_the_daemon(lab):
    near, far = (port_of(lab, guest)["infiniband"] for guest in lab.guests)
    tools = [
        "ibstat vrdma0 1",
        "ibnetdiscover",
        "iblinkinfo --line",
        "ibroute 1",
        f"ibtracert {near['lid']} {far['lid'] + 1}",
        f"smpquery portinfo {far['lid']}",
        f"smpquery pkeys {far['lid']}",
        "saquery NR",
        "saquery PIR",
        f"saquery -p --src-to-dst {near['lid']}:{far['lid'] + 1}",
        "ibstat vrdma0 3",
    ]
    stat, found, links, routes, trace, info, pkeys, nodes, ports, path, ethernet = lab.run(
        "g0", " && echo @@@ && ".join(tools)
    ).stdout.split("@@@")
    assert [field(stat, name) for name in ("State", "Base lid", "LMC", "SM lid", "Link layer")] == [
        *("Active", str(near["lid"]), "1", "1", "InfiniBand")
    ]
    assert field(ethernet, "Link layer") == "Ethernet"
    guid = far["guid"].replace(":", "")
    assert re.search(
        rf'^\[{far["switch_port"]}\].*\({guid[1:]}\).*"vrdma g1" lid {far["lid"]} 4xEDR',
        found,
        re.M,
    )
    assert links.count("Active/  LinkUp") == 8
    assert (
        f"{far['lid']:#06x} {far['switch_port']:03} : (Channel Adapter portguid 0x{guid}" in routes
    )
    assert "9 valid lids" in routes
    assert f"[{far['switch_port']}] -> ca port {{0x{guid}}}[1]" in trace
    assert (field(info, r"\nLid"), field(info, "LinkState")) == (str(far["lid"]), "Active")
    assert "0: 0xffff 0x0010 0x0020 0x0000" in pkeys
    assert (near["pkeys"], far["pkeys"]) == ([0xFFFF, 0x8010, 0x20], [0xFFFF, 0x10, 0x20])
    assert nodes.count("NodeRecord dump") == 5
    assert ports.count("PortInfoRecord dump") == 65 + 4
    assert (field(path, "dlid"), field(path, "mtu")) == (str(far["lid"] + 1), "0x85")


def test_perfquery_counts_at_both_ends_of_a_link_and_resets(lab):
    far = port_of(lab, "g1")["infiniband"]
    ends = [f"{far['lid']} 1", f"1 {far['switch_port']}"]
    lab.run("g0", "; ".join(f"perfquery -x -R {end}" for end in ends))
    command = "ib_write_bw -F -s 4096 -n 1000"
    lab.client_server(command, f"{command} g0")
    adapter, switch = (lab.run("g0", f"perfquery -x {end}").stdout for end in ends)
    for words in field(adapter, "PortXmitData"), field(switch, "PortRcvData"):
        assert 1000 * KIB <= int(words) < 1010 * KIB


def test_ibping(lab):
    with lab.start("g1", "ibping -S"):
        ping = f"ibping -c 1 -t 500 {lid_of(lab, 'g1')}"
        wait_until(lambda: "Pong from g1" in lab.run("g0", ping, check=False).stdout, "a pong")


@pytest.mark.parametrize(
    "command",
    [
        "ibv_rc_pingpong -c -n 20",
        "ibv_uc_pingpong -n 20",
        "ibv_ud_pingpong -n 20 -g 0",
        "ibv_srq_pingpong -n 20 -q 2",
        "ibv_xsrq_pingpong -n 20",
        "ib_read_bw -F -n 20 -R",
        "ib_atomic_bw -F -n 20",
        pytest.param(with_stock("ibv_ud_pingpong -n 20 -l 3"), id="stock provider"),
    ],
)
def test_programs_need_no_gid_index(lab, command):
    with lab.counting("g0") as counted:
        lab.client_server(command, f"{command} g0")
    assert counted["rx_messages"] >= 20


@pytest.mark.parametrize("server", ["g0", "g0p2", "g0p3"])
def test_the_same_rping_runs_on_either_link_layer(lab, server):
    address = lab.run("g1", f"getent hosts {server}").stdout.split()[0]
    source = f" -I {address[:-1]}2" * (server == "g0p2")
    with lab.counting("g0", int(address.split(".")[2])) as counted:
        lab.client_server(
            f"rping -s -V -C 5 -a {address}", f"rping -c -V -C 5 -a {address}{source}"
        )
    assert counted["rx_sends"] >= 10


@pytest.mark.parametrize("kind", [Type.RC, Type.UC, Type.UD])
def test_loopback_within_a_port_and_between_ports(lab, g0, kind):
    for port in 1, 2:
        check_both_ways(
            *connect(g0.qp(kind, place(lab, "g0")), g0.qp(kind, place(lab, "g0", port)))
        )


@pytest.mark.parametrize("grh", [False, True])
def test_a_datagram_tells_its_source_so_that_the_answer_finds_the_way(lab, g0, g1, grh):
    near = g0.qp(Type.UD, place(lab, "g0"))
    far = g1.qp(Type.UD, place(lab, "g1", grh=grh, sl=5, lid_offset=1, path_bits=1))
    near.aim(far)
    far.post_receives(1)
    near.send(b"there")
    [arrived] = far.receives()
    assert arrived.flags & GRH_FLAG == grh
    assert far.call("source") == [str(lid_of(lab, "g0") + 1), "5", "1"]
    far.call("turn")
    check_delivery(far, near)


def test_two_limited_members_cannot_talk_and_why_says_so(lab, g0, g1):
    def pair(index):
        ends = [puppet.qp(Type.RC, place(lab, puppet.guest)) for puppet in (g0, g1)]
        for end in ends:
            end.call("pkey", index)
        return connect(*ends)

    check_both_ways(*pair(MIXED))
    near, far = pair(LIMITED)
    near.send(b"lost", Status.RETRY_EXC_ERR, Cause.PKEY)
    assert f"g1 QP {far.number} has P_Key 0x0020, which doesn't admit the packet's" in texts(lab)
    info = lab.run("g0", f"smpquery portinfo {lid_of(lab, 'g1')}").stdout
    assert int(field(info, "PkeyViolations")) > 0


def test_a_qp_migrates_when_its_guest_disables_its_port(lab, g0, g1):
    near, far = connect(g0.qp(Type.RC, place(lab, "g0")), g1.qp(Type.RC, place(lab, "g1")))
    for qp, peer in (near, "g1"), (far, "g0"):
        qp.call("arm", 2, 0, place(lab, peer, 2).address)
    check_both_ways(near, far)
    manual.start(lab, "take the link down").wait()
    try:
        g1.expect_event(Event.PORT_ERR, 1)
        assert "g1 port 1: is in DOWN: an end of its link has been disabled" in texts(lab)
        check_both_ways(far, near)
        assert near.call("port") == far.call("port") == ["2"]
    finally:
        manual.start(lab, "bring the link back").wait()
        await_ping(lab)


def test_no_guest_can_reprogram_another(lab):
    far = port_of(lab, "g1")["infiniband"]
    for words in (
        f"1 {far['switch_port']} disable",
        f"{far['lid']} 1 lid 77",
        f"{far['lid']} 1 down",
    ):
        assert lab.run("g0", f"ibportstate {words}", check=False).returncode != 0
    assert port_of(lab, "g1")["infiniband"] == far


@contextlib.contextmanager
def ipoib_mode(lab, mode):
    def switch(to):
        for guest in lab.guests:
            lab.run(guest, manual.command("infiniband", "ip link set").replace("connected", to))

    if mode == "datagram":
        yield
        return
    switch(mode)
    try:
        yield
    finally:
        switch("datagram")


@pytest.mark.parametrize("mode", ["datagram", "connected"])
def test_tcp_over_ipoib_arrives_whole_and_is_no_rdma_traffic(lab, undo, mode):
    undo("g1", "rm /tmp/original")
    original = lab.run("g1", "head -c 2M /dev/urandom | tee /tmp/original | md5sum").stdout
    with ipoib_mode(lab, mode), lab.counting("g1") as counted:
        before, sent = lab.status()["traffic"], "cat /sys/class/net/vrdma0p1/statistics/tx_packets"
        packets = int(lab.run("g1", sent).stdout)
        with lab.fault("op=send,status=general", must_fire=False):
            receiver, _ = lab.client_server(
                "busybox nc -l -p 7000 -e sh -c 'head -c 2097152 | md5sum >&2'",
                "busybox nc g0 7000 </tmp/original",
            )
        packets = int(lab.run("g1", sent).stdout) - packets
        assert lab.status()["traffic"] == before
    assert receiver.stderr == original
    assert counted["tx_frame_bytes"] > 2 * MIB > 100 * counted["tx_bytes"]
    # The stack has handed over more than an MTU at a time.
    assert packets < 2 * MIB / 2044 / 2


def test_ipoib_in_a_partition(lab, undo):
    for host, guest in enumerate(lab.guests, 1):
        undo(guest, "ip link delete child")
        lab.run(
            guest,
            "ip link add link vrdma0p1 name child type ipoib pkey 0x8010 && "
            f"ip address add 198.19.0.{host}/24 dev child && ip link set child up",
        )
    lab.run("g0", "ping -c 1 -w 20 198.19.0.2")


@contextlib.contextmanager
def over_infiniband(lab, payload):
    with stacks.over_rdma(lab, payload), lab.counting("g0", 3) as ethernet:
        yield
    assert ethernet["rx_bytes"] == 0


def test_open_mpi_over_ucx(lab):
    settings = " -x UCX_TLS=rc_verbs,ud_verbs,self -x UCX_NET_DEVICES=vrdma0:1 python3"
    command = stacks.recipe("mpirun").replace(":2", ":1").replace(" python3", settings)
    with over_infiniband(lab, 512 * KIB):
        assert lab.run("g0", command, timeout=600).stdout.count("is right") == 2


@pytest.mark.parametrize("endpoint", ["msg", "dgram"])
def test_libfabric(lab, endpoint):
    command = "FI_VERBS_IFACE=vrdma0p1 " + stacks.recipe(f"fi_pingpong -p verbs -e {endpoint}")
    with over_infiniband(lab, 100_000):
        lab.client_server(command, f"{command} g0", port=47592)


def test_multicast(lab):
    receive, send = (
        stacks.recipe(f"mckey -b 198.18.1.{host}").replace("4000", "2000") for host in (1, 2)
    )
    with over_infiniband(lab, 32 * 2000):
        receiver = lab.start("g0", f"stdbuf -oL {receive}").wait_for("joined")
        lab.run("g1", send)
        receiver.wait()


def test_nvme(lab):
    with (
        storage.recipe(lab, "start the NVMe target", "stop the NVMe target"),
        storage.nvme_host(lab),
    ):
        storage.verify(lab, "/dev/nvme0n1")


def test_srp_daemon_finds_the_target():
    # It tries each of a port's partitions, and in the manual's last one nobody can answer it.
    with (
        harness.start_lab(link_layer="infiniband", packages=harness.pair_packages()) as lab,
        storage.recipe(lab, "start the SRP target on InfiniBand", "stop the SRP target"),
        storage.recipe(lab, "find the SRP target and log in", "log out of the SRP target"),
    ):
        storage.verify(lab, "/dev/sda")


def test_a_lid_that_changes_breaks_connections_and_ipoib_recovers(lab, g0, g1):
    near, _ = connect(g0.qp(Type.RC, place(lab, "g0")), g1.qp(Type.RC, place(lab, "g1")))
    old = lid_of(lab, "g1")
    with lab.fault("guest=g1,port=1,action=lid-change"):
        g1.expect_event(Event.LID_CHANGE, 1)
    near.send(b"lost", Status.RETRY_EXC_ERR, Cause.NO_ROUTE)
    assert f"no active port has LID {old}" in texts(lab)
    assert field(lab.run("g1", "ibstat vrdma0 1").stdout, "Base lid") == str(lid_of(lab, "g1"))
    await_ping(lab)


def test_clients_join_their_groups_again_after_the_manager_has_restarted(lab, g0):
    # Only a program that has the device open hears of it.
    g0.qp(Type.RC, place(lab, "g0"))
    with lab.fault("action=sm-restart,for=200ms"):
        g0.expect_event(Event.CLIENT_REREGISTER, 1)
    lab.run("g0", "ip neighbour flush all")
    await_ping(lab)


def test_an_administrator_that_is_slow_or_silent(lab):
    with lab.fault("guest=g0,op=sa,delay=300ms"):
        lab.run("g0", "saquery -t 10000 -c")
    with lab.fault("guest=g0,op=sa,action=drop"):
        assert lab.run("g0", "saquery -t 100 -c", check=False).returncode != 0
        lab.run("g1", "saquery -c")
    assert "g0 port 1: a query to the subnet administrator failed: fault rule" in texts(lab)


def test_wireshark_decodes_the_lrh_and_the_mads(lab):
    with lab.capture() as file:
        lab.run("g0", "smpquery -D nodeinfo 0,1 && saquery NR && ping -c 1 g1")
        lab.client_server("ibv_rc_pingpong -n 1 -l 2 -g 0", "ibv_rc_pingpong -n 1 -l 2 -g 0 g0")

    def frames(condition):
        words = ["tshark", "-n", "-r", file, "--disable-protocol", "rpcordma", "-Y", condition]
        return len(subprocess.run(words, check=True, capture_output=True).stdout.splitlines())

    near, far = (lid_of(lab, guest) for guest in lab.guests)
    assert frames("_ws.malformed || _ws.expert.severity >= error") == 0
    assert frames("infiniband.lrh.vl == 15 && infiniband.nodeinfo.numports == 64") == 1
    assert frames("infiniband.mad.method == 0x92 && infiniband.rmpp.rmpptype == 1") == 3
    assert (
        frames(f"icmp.type == 8 && infiniband.lrh.slid == {near} && infiniband.lrh.dlid == {far}")
        == 1
    )
    assert frames("infiniband.grh && infiniband.lrh.sl == 2 && infiniband.bth.opcode == 17") == 2


def test_reset_waits_for_ipoib(lab):
    lab.vrdma("link", "g1:1", "down")
    wait_until(lambda: lab.run("g1", CARRIER).stdout == "0\n", "the carrier to go")
    lab.reset()
    assert lab.run("g1", CARRIER).stdout == "1\n"


def test_the_kernels_users_can_disconnect_while_the_driver_is_removed(lab):
    connections = "rdma resource show cm_id"
    with storage.recipe(lab, "start the NVMe target", "stop the NVMe target"):
        manual.start(lab, "connect to the NVMe target").wait()
        assert "CONNECT" in lab.run("g0", connections).stdout
        lab.run("g1", "rmmod vrdma")
        assert port_of(lab, "g1")["infiniband"]["state"] == "DOWN"
        assert "CONNECT" not in lab.run("g0", connections).stdout
    lab.run("g1", "modprobe vrdma && lab-network")
    address = lab.run("g1", "cat /sys/class/net/vrdma0p1/address").stdout.strip()
    wait_until(lambda: address in lab.run("g0", "ip neighbour").stdout, "g0 to hear of it")


def test_rdma_cores_suite_has_no_failure_and_skips_only_what_needs_ethernet(lab):
    lab.run("g0", "echo 8 >/proc/sys/vm/nr_hugepages")
    expected = names_in("rdma_core_passes.txt")
    results = [test for test in run_suite(lab, RUNNER) if test["outcome"] != "passed"]
    surprises = [
        test
        for test in results
        if test["outcome"] == "failed"
        or (test["name"] in expected and not re.search("Ethernet|RoCE", test["detail"]))
    ]
    assert not surprises, json.dumps(surprises, indent=1)
    assert len(results) == 27


def test_the_manuals_first_command_works():
    first = manual.command("infiniband", "vrdma lab run")
    manual.on_host(f"{first} --name {harness.pytest_vrdma.lab_name()} --expect-rdma").wait(
        LAB_TIMEOUT
    )


def test_osmtest_passes_the_flows_that_the_manual_names_and_management_is_no_rdma():
    flows = "cd /tmp; for flow in c s m e t; do osmtest -f $flow; done"
    words = ["lab", "run", "--link-layer=infiniband", "--expect-rdma", "--guests=1"]
    words += [
        f"--name={harness.pytest_vrdma.lab_name()}",
        f"--package={','.join(harness.pair_packages())}",
    ]
    result = vrdma(*words, "--", "sh", "-c", flows, check=False, timeout=LAB_TIMEOUT)
    assert re.findall(r'TEST ".*" (\w+)', result.stdout) == ["PASS"] * 5, result.stdout
    assert result.returncode != 0 and "RDMA" in result.stderr
