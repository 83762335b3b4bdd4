"""A vrdma guest and a Soft-RoCE guest on one network: the judge of the transport."""

import json
import random

import pytest
from pytest_vrdma import LAB_TIMEOUT, Process, wait_until

import manual
from harness import CHECKOUT, pair_packages
from puppet import Type, connect
from storage import SIZE, assert_verified, fio

ADDRESS = {"g0": "198.18.1.1", "g1": "198.18.1.2"}
GID_INDEX = {"g0": 3, "g1": 1}
INTEGRITY = "MAX_MESSAGE=3000000 SMALL_ROUNDS=12 {programs}/integrity 5"

either_way = pytest.mark.parametrize("guests", [("g0", "g1"), ("g1", "g0")], ids=["ours", "rxe"])


@pytest.fixture(scope="module")
def lab(start_lab):
    with start_lab(device="vrdma,rxe", packages=pair_packages()) as lab:
        yield lab


def run_pair(lab, guests, command, client_words="{server}"):
    """The first guest is the server. Both get `{gid}`, and the client `{server}` too."""
    server, client = guests
    return lab.client_server(
        command.format(gid=GID_INDEX[server]),
        f"{command} {client_words}".format(gid=GID_INDEX[client], server=ADDRESS[server]),
        guests,
        timeout=LAB_TIMEOUT,
    )


@either_way
@pytest.mark.parametrize("kind", ["rc", "uc", "ud", "srq"])
def test_pingpong(lab, guests, kind):
    size = 2048 if kind == "ud" else 9000
    for result in run_pair(lab, guests, f"ibv_{kind}_pingpong -g {{gid}} -c -n 50 -s {size}"):
        assert "50 iters" in result.stdout and "invalid data" not in result.stdout


@either_way
def test_rping(lab, guests):
    options = "-V -C 20 -S 30000"
    lab.client_server(f"rping -s {options}", f"rping -c {options} -a {guests[0]}", guests)


@either_way
@pytest.mark.parametrize(
    "program",
    [
        *(f"ib_{verb}_bw -s 20000" for verb in ("send", "write", "read")),
        "ib_atomic_bw",
        "ib_write_bw --write_with_imm -b",
        *(
            pytest.param(program, marks=pytest.mark.slow)
            for program in [
                *(f"ib_{verb}_lat" for verb in ("send", "write", "read", "atomic")),
                "ib_atomic_bw -A CMP_AND_SWAP",
                "ib_send_bw -c UC",
                "ib_write_bw -c UC",
                "ib_send_bw -c UD -s 2048",
                "ib_read_bw -q 4 -m 256",
            ]
        ),
    ],
)
def test_perftest(lab, guests, program):
    _, client = run_pair(lab, guests, f"{program} -F -n 40")
    assert "#iterations" in client.stdout


@either_way
def test_every_byte_of_every_reliable_operation(lab, programs, guests):
    _, client = run_pair(lab, guests, INTEGRITY.format(programs=programs))
    assert client.stdout.endswith("all data verified\n")


@either_way
def test_the_same_when_packets_are_lost_doubled_reordered_and_corrupted(lab, programs, guests):
    with (
        lab.fault("packet=any,every=151,action=drop"),
        lab.fault("packet=any,every=53,action=duplicate"),
        lab.fault("packet=any,every=211,action=reorder"),
        lab.fault("packet=any,every=307,action=corrupt,byte=13"),
    ):
        command = INTEGRITY.format(programs=programs).replace("3000000", "200000")
        _, client = run_pair(lab, guests, command)
    assert client.stdout.endswith("all data verified\n")


@pytest.mark.parametrize("kind", [Type.RC, Type.UC, Type.UD])
@pytest.mark.parametrize("network", ["::ffff:198.18.0.0/112", "fe80::/64"], ids=["ipv4", "ipv6"])
def test_every_byte_of_each_transport_over_each_version_of_ip(puppet, kind, network):
    ours, theirs = puppet("g0"), puppet("g1", "rxe0")
    a = ours.qp(kind, ours.gid(network=network))
    b = theirs.qp(kind, theirs.gid(network=network, interface="eth0"))
    connect(a, b)
    for sender, receiver in (a, b), (b, a):
        for size in 0, 1, 1023, 4096:
            message = random.Random(size).randbytes(size)
            receiver.post_receives(1)
            sender.send(message)
            assert wait_until(receiver.messages, "the message") == [message]


@either_way
def test_nvme(lab, guests):
    def step(title, guest):
        script = manual.STEPS[title][1].replace(ADDRESS["g0"], ADDRESS[guests[0]])
        lab.run(guest, f"set -e\n{script}")

    target, host = guests
    step("start the NVMe target", target)
    step("connect to the NVMe target", host)
    assert_verified(lab.run(host, fio("/dev/nvme0n1"), timeout=LAB_TIMEOUT), SIZE)
    step("disconnect from the NVMe target", host)
    step("stop the NVMe target", target)


def test_the_capture_has_both_sides_packets_and_tshark_and_scapy_accept_them(lab):
    with lab.capture() as file:
        lab.client_server("rping -s -V -C 3 -S 9000", "rping -c -V -C 3 -S 9000 -a g0")
    sources = Process(["tshark", "-r", file, "-Y", "infiniband", "-T", "fields", "-e", "ip.src"])
    sources = sources.wait().stdout.split()
    assert set(sources) == set(ADDRESS.values())
    checker = CHECKOUT / "tests/guest/support/check_capture.py"
    checked = json.loads(Process(["/usr/bin/python3", checker, file]).wait().stdout)
    assert checked["ipv4"] == len(sources)


@pytest.mark.slow
def test_the_manuals_example_counts_as_rdma_traffic(tmp_path):
    command = manual.command("wire", "vrdma lab run --device vrdma,rxe --on")
    result = manual.on_host(f"{command} --expect-rdma", cwd=tmp_path).wait(LAB_TIMEOUT)
    assert "lab: RDMA traffic: 2000 SENDs" in result.stderr


def test_a_reset_keeps_the_guest_with_soft_roce(lab):
    boot = "cat /proc/sys/kernel/random/boot_id"
    before = lab.run("g1", boot).stdout
    lab.reset()
    assert lab.run("g1", boot).stdout == before
