"""Labs on two hosts, which are network namespaces here: docs/wire.md as it is written."""

import contextlib
import re
import shlex

import pytest
from pytest_vrdma import LAB_TIMEOUT, lab_name, vrdma

import manual
from harness import CHECKOUT, Lab, pair_packages
from hosts import ADDRESSES, two_hosts
from puppet import Cause, Puppet, Status, Type, check_both_ways, connect

STEPS = [
    (ADDRESSES.index(step[1]), step[2])
    for block in manual.blocks("wire")
    if (step := re.fullmatch(r"# on ([\d.]+).*?\n(.*)", block, re.S))
]


@contextlib.contextmanager
def lab_on(hosts, host, command):
    """Runs a `vrdma lab up` there. The image has been built, which needs this machine's network."""
    name = lab_name()
    words = f"{shlex.join(hosts.prefix(host))} {command} --name {name} --share {CHECKOUT}"
    manual.on_host(words).wait(LAB_TIMEOUT)
    try:
        with Lab(name).watch() as lab:
            yield lab
    finally:
        vrdma("lab", "down", "--name", name, timeout=LAB_TIMEOUT)


@pytest.fixture(scope="module")
def hosts():
    with two_hosts(mtu=1500) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def labs(hosts):
    packages = ",".join(pair_packages())
    vrdma("lab", "image", "--package", packages, timeout=LAB_TIMEOUT)
    commands = [
        re.sub(r"--package \S+", f"--package {packages}", it.strip()) for _, it in STEPS[:2]
    ]
    with lab_on(hosts, 0, commands[0]) as near, lab_on(hosts, 1, commands[1]) as far:
        yield near, far


def test_open_mpi_runs_across_two_hosts(labs, tmp_path):
    for guest in labs[1].guests:
        labs[1].run(
            guest,
            "cd ~/.ssh; rm id_*; ssh-keygen -qt ed25519 -N '' -f id_ed25519; cp *.pub authorized_keys",
        )
    assert labs[0].run("g0", "ssh g2 true", check=False).returncode == 255
    for _, script in STEPS[2:]:
        # Both labs are within reach here, so nothing needs ssh.
        script = script.replace(
            f"ssh {ADDRESSES[1]} vrdma lab exec", f"vrdma lab  exec --name {labs[1].name}"
        ).replace("lab exec", f"lab exec --name {labs[0].name}")
        assert "ssh " not in script.replace(".ssh ", "")
        output = manual.on_host(script, cwd=tmp_path).wait(LAB_TIMEOUT).stdout
    ranks = sorted(line for line in output.splitlines() if line.startswith("rank"))
    assert ranks == [f"rank {rank} of 4 on g{rank} is right" for rank in range(4)]
    for lab in labs:
        for guest in lab.guests:
            # The largest alltoall alone brings each guest this much from the other three.
            assert lab.counters(guest)["rx_bytes"] > 3 * (256 << 10)
        assert lab.status()["uplinks"][0]["rx_bytes"] > 4 * (256 << 10)


def test_a_host_that_vanishes_fails_its_peers_alone_and_can_return(hosts, labs, programs):
    near, far = labs
    with contextlib.ExitStack() as stack:
        g0, g1, g2 = (
            stack.enter_context(contextlib.closing(Puppet(lab, programs, guest)))
            for lab, guest in [(near, "g0"), (near, "g1"), (far, "g2")]
        )
        local, remote = (connect(g0.qp(Type.RC), peer.qp(Type.RC)) for peer in (g1, g2))
        check_both_ways(*remote)
        hosts.configure("ip address flush dev eth0", 1)
        remote[0].send(b"anybody?", Status.RETRY_EXC_ERR, Cause.UPLINK_SILENT)
        check_both_ways(*local)
        texts = [finding["text"] for finding in near.why()]
        assert any(f"no answer came through uplink {hosts.uplink(0)}" in text for text in texts)
        hosts.configure(f"ip address add {ADDRESSES[1]}/24 dev eth0", 1)
        check_both_ways(*connect(g0.qp(Type.RC), g2.qp(Type.RC)))


def test_tap_interfaces_join_labs_and_the_host_and_linux_is_a_vxlan_peer():
    vrdma("lab", "image", timeout=LAB_TIMEOUT)
    with two_hosts(mtu=9100) as hosts:
        hosts.configure(
            """ip link add bridge0 up type bridge
            for tap in tap0 tap1; do
                ip tuntap add $tap mode tap user "$(id -u)"
                ip link set $tap mtu 9000 master bridge0 up
            done
            ip address add 198.18.0.1/16 dev bridge0"""
        )
        hosts.configure(
            f"""ip link add vxlan0 up mtu 9000 type vxlan id 1 remote {ADDRESSES[0]} dstport 4789
            ip address add 198.18.0.2/16 dev vxlan0""",
            host=1,
        )
        up = "vrdma lab up --guests 1"
        with (
            lab_on(hosts, 0, f"{up} --uplink tap:tap0 --uplink {hosts.uplink(0)}") as first,
            lab_on(hosts, 0, f"{up} --uplink tap:tap1 --first-rank 1") as second,
        ):
            with first.serve("g0", "rping -s -V -C 10 -S 60000") as server:
                second.run("g1", "rping -c -V -C 10 -S 60000 -a g0")
                server.wait()
            assert second.run("g1", "ssh g0 hostname").stdout == "g0\n"
            for host in "198.18.0.1", "198.18.0.2":
                second.run("g1", f"ping -c 1 -W 20 -s 4172 -M do {host}")
            assert [finding for finding in first.why() if finding["kind"] == "uplink"] == []
