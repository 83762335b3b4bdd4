"""On-demand paging and dma-buf. Each CASE in programs/paging.c is a test."""

import pytest

from harness import cases_in
from stock import with_stock


@pytest.fixture(scope="module")
def swap(solo):
    script = "modprobe zram; echo 64M >/sys/block/zram0/disksize; mkswap /dev/zram0"
    solo.run("g0", f"set -e; {script}; swapon /dev/zram0")
    yield
    solo.run("g0", "swapoff /dev/zram0 && rmmod zram")


@pytest.fixture(scope="module")
def freezable(solo):
    script = "mkfs.ext4 -q /tmp/fs.img 4M; mkdir /tmp/freezable; modprobe loop"
    solo.run("g0", f"set -e; {script}; mount -o loop /tmp/fs.img /tmp/freezable")
    yield
    solo.run(
        "g0",
        "fsfreeze -u /tmp/freezable; umount /tmp/freezable && rm -r /tmp/fs.img /tmp/freezable",
    )


@pytest.mark.usefixtures("swap", "freezable")
@pytest.mark.parametrize("case", cases_in("paging"))
def test_case(solo, programs, case):
    solo.run_case(f"{programs}/paging", case)


def test_the_stock_provider_pages_too(solo, programs):
    solo.run("g0", with_stock(f"{programs}/paging every_operation_finds_its_pages_on_both_sides"))


def test_why_names_the_address_that_the_program_lacks(solo, programs):
    case = "memory_that_the_program_lacks_fails_the_request_and_no_later_one"
    solo.run_case(f"{programs}/paging", case)
    texts = [finding["text"] for finding in solo.why()]
    assert any("its program has no writable memory at 0x7f" in text for text in texts), texts


def test_a_program_can_be_killed_amid_its_faults(solo, programs):
    case = "no_write_lands_in_pages_that_were_given_back"
    for delay in 0.4, 0.7, 1.0:
        solo.run("g0", f"timeout -s KILL {delay} {programs}/paging {case}; true")
    assert solo.run("g0", "rdma statistic show mr").stdout.strip() == ""


@pytest.mark.parametrize("program", ["ib_write_bw", "ib_read_bw", "ib_send_bw"])
def test_perftest(pair, program):
    command = f"{program} -F --odp -s 65536 -n 200"
    with pair.counting("g0") as counted:
        pair.client_server(command, f"{command} g0")
    assert counted["rx_bytes"] + counted["tx_bytes"] >= 200 * 65536
