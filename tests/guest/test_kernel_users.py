"""The kernel's users of the verbs: the recipes of docs/storage.md, and a module of our own."""

import contextlib
import json
import re

import pytest
from pytest_vrdma import wait_until

import manual
from harness import CHECKOUT, build
from storage import SIZE, assert_verified, fio

MIB = 1 << 20


@contextlib.contextmanager
def recipe(lab, start, stop):
    manual.start(lab, start).wait()
    try:
        yield
    finally:
        manual.start(lab, stop).wait()


def counters(lab, guest):
    return json.loads(lab.run(guest, "rdma -j statistic show link vrdma0/1").stdout)[0]


@contextlib.contextmanager
def over_rdma(lab, size):
    """Checks that g1 sends and receives `size` bytes by RDMA, and next to none in frames."""
    before = counters(lab, "g1")
    yield
    after = counters(lab, "g1")
    for way in "tx", "rx":
        assert after[f"{way}_bytes"] - before[f"{way}_bytes"] >= size
        assert after[f"{way}_frame_bytes"] - before[f"{way}_frame_bytes"] < size / 100


def verify(lab, path):
    with over_rdma(lab, SIZE):
        assert_verified(lab.run("g1", fio(path)), SIZE)


@pytest.fixture
def nvme_target(pair):
    with recipe(pair, "start the NVMe target", "stop the NVMe target"):
        yield


def nvme_host(lab):
    return recipe(lab, "connect to the NVMe target", "disconnect from the NVMe target")


@pytest.mark.parametrize("register_always", ["Y", "N"])
def test_nvme(pair, nvme_target, register_always):
    parameter = "/sys/module/nvme_rdma/parameters/register_always"
    load = f"modprobe nvme-rdma register_always={register_always} && cat {parameter}"
    assert pair.run("g1", load).stdout.strip() == register_always
    with nvme_host(pair):
        verify(pair, "/dev/nvme0n1")


def test_nvme_loses_nothing_when_the_target_disconnects_during_io(pair, nvme_target):
    link = "/sys/kernel/config/nvmet/ports/1/subsystems/disk"
    state = "cat /sys/class/nvme/nvme0/state"
    with nvme_host(pair), over_rdma(pair, SIZE):
        # Slowed down, so that it can't end before the disconnect.
        start = counters(pair, "g0")["rx_bytes"]
        job = pair.start("g1", fio("/dev/nvme0n1", "--rate=,4m"))
        wait_until(lambda: counters(pair, "g0")["rx_bytes"] > start + MIB, "the first writes")
        pair.run("g0", f"rm {link}")
        wait_until(lambda: "connecting" in pair.run("g1", state).stdout, "the host to notice")
        assert job.returncode is None
        pair.run("g0", f"ln -s /sys/kernel/config/nvmet/subsystems/disk {link}")
        assert_verified(job.wait(), SIZE)


def test_nfs(pair):
    with (
        recipe(pair, "start the NFS server", "stop the NFS server"),
        recipe(pair, "mount the NFS export", "unmount the NFS export"),
    ):
        verify(pair, "/tmp/nfs/file")
        on_server = pair.run("g0", "cksum </tmp/export/file").stdout
        assert pair.run("g1", "cksum </tmp/nfs/file").stdout == on_server


def test_srp(pair):
    with (
        recipe(pair, "start the SRP target", "stop the SRP target"),
        recipe(pair, "log in to the SRP target", "log out of the SRP target"),
    ):
        verify(pair, "/dev/sda")


@pytest.fixture(scope="module")
def verbs_test(solo):
    """Runs one case of module/cases.c."""
    build("make -s -C tests/guest/module")
    solo.run("g0", "insmod /share/target/guest-module/verbs_test.ko")
    run = "echo {} >/sys/module/verbs_test/parameters/run || {{ dmesg | tail -n 5; false; }}"
    yield lambda case: solo.run("g0", run.format(case))
    solo.run("g0", "rmmod verbs_test")


CASES = re.findall(r"{ CASE\((\w+)\)", (CHECKOUT / "tests/guest/module/cases.c").read_text())


@pytest.mark.parametrize("case", CASES)
def test_kernel_verbs(verbs_test, case):
    verbs_test(case)
