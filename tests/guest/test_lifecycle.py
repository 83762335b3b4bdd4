"""What a lab does to its guests, under traffic. docs/lifecycle.md states what is checked here.

g0 and g1 are bystanders, g3 is the one that things happen to, and g2 is its peer.
"""

import contextlib
import json
import mmap
import os
import re
import secrets
import time
import zlib
from pathlib import Path

import pytest
from conftest import shared_lab
from pytest_vrdma import LAB_TIMEOUT, Process, wait_until

import traffic
from traffic import DEVICE_FATAL, Stream, frozen, introduce, kill, paused

MIB = 1 << 20
GIB = 1 << 30
MEMORY = 384 * MIB
DIMM = 128 * MIB
HUGE_PAGE = 2 * MIB

# An ACK time-out of 4.3 s: the QP outlasts half a minute of silence.
PATIENT = 20

with_bystanders = pytest.mark.usefixtures("bystanders")


@pytest.fixture(scope="module")
def lab(programs):
    options = {"memory": f"{MEMORY // MIB}M", "qemu_arg": ["-m", "slots=2,maxmem=2G"]}
    with shared_lab("VRDMA_LIFECYCLE_LAB", guests=4, **options) as lab:
        yield lab


@pytest.fixture
def bystanders(lab):
    stream = Stream(lab, "g0", "g1")
    yield stream
    stream.finish()


@pytest.fixture
def spent_g3(lab):
    """For a test that leaves g3 changed for good."""
    yield
    lab.restart("g3")


def check_works(lab):
    Stream(lab, "g2", "g3").finish()


def identity(lab):
    files = "/sys/class/infiniband/vrdma0/node_guid /sys/class/net/vrdma0p1/address"
    return lab.run("g3", f"cat {files}").stdout


def pinned_pages(lab, guest):
    # The kernel adds its processors' shares to these counts only once a second, unless it is asked.
    statistics = lab.run(guest, "echo 1 >/proc/sys/vm/stat_refresh && cat /proc/vmstat").stdout
    counts = dict(line.split() for line in statistics.splitlines())
    return int(counts["nr_foll_pin_acquired"]) - int(counts["nr_foll_pin_released"])


def holdings(lab, guest):
    return pinned_pages(lab, guest), lab.run(guest, "rdma resource show").stdout


def daemon_holdings(lab):
    """Its descriptors, threads, and mappings of guests' memory."""
    process = Path(f"/proc/{lab.pid('daemon')}")
    mappings = (process / "maps").read_text().count("memory-backend-memfd")
    return len(os.listdir(process / "fd")), len(os.listdir(process / "task")), mappings


@contextlib.contextmanager
def memory_of(lab, guest):
    """A guest's memory, as the host sees it."""
    for descriptor in Path(f"/proc/{lab.pid(guest)}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memory-backend-memfd" in os.readlink(descriptor):
                break
    with descriptor.open("rb") as file:
        with mmap.mmap(file.fileno(), MEMORY, prot=mmap.PROT_READ) as memory:
            yield memory


@with_bystanders
def test_a_paused_guest_is_untouched_and_then_carries_on(lab):
    patient = Stream(lab, "g2", "g3", ack_timeout=PATIENT)
    hasty, its_target = Stream(lab, "g2", "g3", go=False)
    with paused(lab, "g3"), memory_of(lab, "g3") as memory:
        before = zlib.crc32(memory)
        hasty.process.send("go\n")
        hasty.check_gives_up()
        assert lab.run("g2", "busybox ping -c 1 -W 1 g3", check=False).returncode == 1
        assert zlib.crc32(memory) == before
    patient.finish()
    assert its_target.sound_report()["operations"] == 0


@with_bystanders
@pytest.mark.parametrize("event", ["reboot", "system_reset", "reload"])
def test_an_old_key_never_writes_into_the_new_system(lab, programs, event):
    def has_page_of(text):
        """Less is no sign: until a port has the GID, its interface gets the packets, of 1 KiB."""
        with memory_of(lab, "g3") as memory:
            return memory.find(text.encode() * (4096 // len(text))) >= 0

    def has_written(text):
        writer.send(f"{text}\n")
        writer.wait_for(f"wrote {text}")
        return has_page_of(text)

    before = identity(lab)
    peer, _ = Stream(lab, "g2", "g3")
    writer = lab.start("g2", f"{programs}/stale_key writer")
    target = lab.start("g3", f"{programs}/stale_key target")
    introduce(writer, target)
    assert has_written(secrets.token_hex(16))

    if event == "reload":
        lab.run("g3", "rmmod vrdma")
    else:
        if event == "reboot":
            lab.start("g3", "reboot")
        else:
            lab.qmp("g3", "system_reset")
        target.wait_for("was reset")
    # From here on, through the firmware and the boot, the writer writes this.
    stale = secrets.token_hex(16)
    assert not has_written(stale)
    peer.check_gives_up()
    if event == "reload":
        lab.run("g3", "modprobe vrdma && lab-network")
    lab.run("g3", "true", timeout=LAB_TIMEOUT)

    assert identity(lab) == before
    check_works(lab)
    assert not has_written(stale[::-1])
    assert not has_page_of(stale)


@with_bystanders
def test_a_killed_program_fails_its_peer_and_leaves_nothing(lab):
    wait_until(lambda: pinned_pages(lab, "g3") == 0, "earlier programs to end")
    before = holdings(lab, "g3")
    peer, victim = Stream(lab, "g2", "g3")
    assert holdings(lab, "g3") != before
    victim.kill()
    peer.check_gives_up()
    assert holdings(lab, "g3") == before


@with_bystanders
def test_a_killed_qemu_fails_its_peer_and_leaves_nothing(lab):
    before, held = identity(lab), daemon_holdings(lab)
    peer, _ = Stream(lab, "g2", "g3")
    kill(lab, "g3")
    peer.check_gives_up()
    wait_until(lambda: all(map(int.__lt__, daemon_holdings(lab), held)), "the daemon to let go")

    lab.restart("g3")
    assert identity(lab) == before
    check_works(lab)
    assert daemon_holdings(lab) == held


@with_bystanders
def test_unplugging_does_not_wait_for_programs_and_a_new_device_works(lab):
    before = identity(lab)
    peer, victim = Stream(lab, "g2", "g3")
    traffic.unplug(lab, "g3")
    victim.process.wait_for(DEVICE_FATAL)
    assert pinned_pages(lab, "g3") == 0
    peer.check_gives_up()

    traffic.plug(lab, "g3")
    assert identity(lab) == before
    check_works(lab)
    victim.finish()


@with_bystanders
def test_a_thousand_connections_leave_no_page_pinned(lab, programs):
    def after(word):
        server.wait_for(word, timeout=LAB_TIMEOUT)
        client.wait_for(word)
        counts = pinned_pages(lab, "g2"), pinned_pages(lab, "g3")
        server.send("\n")
        client.send("\n")
        return counts

    for guest in "g2", "g3":
        wait_until(lambda guest=guest: pinned_pages(lab, guest) == 0, "earlier programs to end")
    server = lab.start("g2", f"{programs}/cm_churn server g2 1000").wait_for("listening")
    client = lab.start("g3", f"{programs}/cm_churn client g2 1000")
    assert after("first") == after("last")
    server.wait()
    client.wait()


@with_bystanders
@pytest.mark.parametrize(
    "case",
    ["kernel_keys", "another_programs_key", "fast_registration", "mapping_beyond_the_doorbells"],
)
def test_an_unprivileged_program_reaches_only_its_own_memory(lab, programs, case):
    lab.run("g3", f"{programs}/isolation {case}")


@with_bystanders
def test_a_real_virtiofs_share_works_beside_the_device(lab, tmp_path):
    stream = Stream(lab, "g2", "g3")
    socket, folder = lab.dir / "virtiofs.sock", tmp_path
    (folder / "question").write_text("six by nine")
    # Newer versions are a package of their own, and take these options too.
    daemons = [Path("/usr/libexec/virtiofsd"), Path("/usr/lib/qemu/virtiofsd")]
    virtiofsd = next((path for path in daemons if path.exists()), None)
    assert virtiofsd, "virtiofsd is missing; install the package of that name"
    as_root = [] if os.geteuid() == 0 else ["unshare", "--map-root-user"]
    options = f"source={folder},sandbox=chroot"
    server = Process([*as_root, virtiofsd, f"--socket-path={socket}", "-o", options])
    wait_until(lambda: socket.exists() or server.returncode is not None, "virtiofsd")
    assert server.returncode is None, str(server)

    # A tag that only begins like ours.
    traffic.add_socket_device(lab, "g3", socket, "fs", id="fs0", bus="spare0", tag="vrdmas")
    lab.run("g3", "modprobe virtiofs; until mount -t virtiofs vrdmas /mnt; do sleep 0.1; done")
    assert lab.run("g3", "cat /mnt/question").stdout == "six by nine"
    stream.finish()

    # Now virtiofs gets the adapter first, and the driver must take that one alone.
    traffic.unplug(lab, "g3")
    traffic.plug(lab, "g3")
    traffic.reload_driver(lab, "g3")
    check_works(lab)
    lab.run("g3", "printf 42 >/mnt/answer && umount /mnt")
    assert (folder / "answer").read_text() == "42"
    traffic.unplug(lab, "g3", "fs0", "fs")


def plug_memory(lab, kind, **backend):
    """Adds a DIMM to g3, from which new programs get their pages. Returns its addresses."""
    lab.run("g3", "echo online_kernel >/sys/devices/system/memory/auto_online_blocks")
    lab.qmp("g3", "object-add", **{"qom-type": kind, "id": "more", "size": DIMM}, **backend)
    lab.qmp("g3", "device_add", driver="pc-dimm", id="dimm", memdev="more")
    start = lab.qmp("g3", "query-memory-devices")[0]["data"]["addr"]
    state = f"/sys/devices/system/memory/memory{start // DIMM}/state"
    lab.run("g3", f"until grep -qs online {state}; do sleep 0.1; done")
    return range(start, start + DIMM)


def stream_in(lab, addresses):
    stream = Stream(lab, "g2", "g3")
    assert stream.sides[1].physical_range()[1] in addresses
    return stream


@with_bystanders
def test_hot_plugged_memory_works_and_its_truncation_fails_one_device(lab, spent_g3, tmp_path):
    old = Stream(lab, "g2", "g3")
    file = tmp_path / "memory"
    dimm = plug_memory(lab, "memory-backend-file", share=True, **{"mem-path": str(file)})
    new = stream_in(lab, dimm)
    old.finish()
    new.check_flows()

    # QEMU would die of the first lost page that it touched, so the daemon must get there first.
    logged = len(lab.daemon_log())
    with frozen(lab, "g3"):
        os.truncate(file, 0)
        wait_until(
            lambda: re.search("g3: the device has failed.*truncated", lab.daemon_log()[logged:]),
            "the daemon to name the cause",
        )
        # The peer's last READ may have returned the blanks that replace the lost pages.
        new.sides[0].process.kill()
        kill(lab, "g3")


@pytest.fixture
def host_huge_pages():
    """Adds to the host's pool for the length of the test, if too few are free."""
    pool = Path(f"/sys/kernel/mm/hugepages/hugepages-{HUGE_PAGE // 1024}kB")

    def missing():
        free, promised = (int((pool / f"{n}_hugepages").read_text()) for n in ("free", "resv"))
        return DIMM // HUGE_PAGE - (free - promised)

    with contextlib.ExitStack() as undo:
        size = pool / "nr_hugepages"
        if os.access(size, os.W_OK) and missing() > 0:
            before = size.read_text()
            size.write_text(str(int(before) + missing()))
            undo.callback(size.write_text, before)
        if not pool.exists() or missing() > 0:
            pytest.skip(f"the host has no {DIMM // HUGE_PAGE} free huge pages; add them to {size}")
        yield


@with_bystanders
def test_memory_on_the_hosts_huge_pages_works(lab, host_huge_pages, spent_g3):
    dimm = plug_memory(lab, "memory-backend-memfd", share=True, hugetlb=True, hugetlbsize=HUGE_PAGE)
    stream_in(lab, dimm).finish()


@with_bystanders
def test_hot_plugged_memory_that_is_not_shared_is_named(lab, programs, spent_g3):
    peer, _ = Stream(lab, "g2", "g3")
    plug_memory(lab, "memory-backend-ram")
    result = lab.run("g3", f"{programs}/traffic 1 14 50 1 pinned", check=False)
    assert result.returncode == 1 and "Bad address" in result.stderr, str(result)
    messages = lab.run("g3", "dmesg").stdout
    assert "give every memory backend share=on" in messages and "has failed" not in messages
    assert re.search("g3: guest memory at 0x1[0-9a-f]{8} is not shared", lab.daemon_log())
    # The older program may fail too, when it registers memory, but never with wrong data.
    assert peer.report()["bytes_wrong"] == 0


@with_bystanders
def test_memory_above_4_gib_behind_an_iommu_works(lab):
    lab.restart("g3", "-machine", "max-ram-below-4g=256M", "-device", "intel-iommu")
    group = "/sys/class/infiniband/vrdma0/device/iommu_group"
    assert lab.run("g3", f"cat {group}/type").stdout.startswith("DMA")
    stream = Stream(lab, "g2", "g3")
    assert stream.sides[1].physical_range()[1] >= 4 * GIB
    stream.finish()
    # The kernel's users hand over addresses in another way than programs do.
    with nvme(lab) as io:
        assert "failed" not in io.stdout


NVME_TARGET = """set -e
modprobe nvmet-rdma
cd /sys/kernel/config/nvmet
[ ! -e ports/1 ] || exit 0
truncate -s 4M /tmp/disk
mkdir subsystems/disk subsystems/disk/namespaces/1 ports/1
echo 1 >subsystems/disk/attr_allow_any_host
(cd subsystems/disk/namespaces/1; echo 1 >buffered_io; echo /tmp/disk >device_path; echo 1 >enable)
cd ports/1
echo rdma >addr_trtype; echo ipv4 >addr_adrfam
echo 198.18.1.3 >addr_traddr; echo 4420 >addr_trsvcid
ln -s ../../subsystems/disk subsystems/
"""

NVME_HOST = """set -e
modprobe nvme-rdma
echo transport=rdma,traddr=198.18.1.3,trsvcid=4420,nqn=disk,reconnect_delay=1,ctrl_loss_tmo=1 \\
    >/dev/nvme-fabrics
until [ -e /dev/nvme0n1 ]; do sleep 0.1; done
while head -c 1M /dev/urandom >/tmp/written &&
    dd if=/tmp/written of=/dev/nvme0n1 bs=128k oflag=direct conv=nocreat status=none &&
    dd if=/dev/nvme0n1 of=/tmp/read bs=128k count=8 iflag=direct status=none
do
    cmp /tmp/written /tmp/read
    echo verified
done
echo I/O failed
"""


@contextlib.contextmanager
def nvme(lab):
    """g3 writes and verifies a disk in g2, without a pause, until its I/O fails."""
    lab.run("g2", NVME_TARGET)
    with lab.start("g3", NVME_HOST) as io:
        yield io.wait_for("verified")
        assert io.returncode in (None, 0), str(io)
    if not traffic.has_ended(lab, "g3"):
        controller = "/sys/class/nvme/nvme0"
        lab.run("g3", f"[ ! -e {controller} ] || echo 1 >{controller}/delete_controller")


def test_a_daemon_that_is_stopped_briefly_loses_nothing(lab):
    stream = Stream(lab, "g0", "g1")
    with nvme(lab) as io:
        # Long enough for a heartbeat to wait, and for the QPs' retries to run out if they ran.
        with frozen(lab, "daemon"):
            time.sleep(2)
        verified = io.stdout.count("verified")
        wait_until(lambda: io.stdout.count("verified") > verified + 1, "more I/O")
        assert "failed" not in io.stdout
    stream.finish()


def test_a_lab_that_is_stopped_for_half_a_minute_goes_on(lab):
    stream = Stream(lab, "g0", "g1")
    logged = {guest: len(lab.console(guest)) for guest in lab.guests}
    # Only a busy processor is taken for locked up.
    for guest in lab.guests:
        lab.start(guest, "echo busy; exec cat /dev/zero >/dev/null").wait_for("busy")
    # Some guests stop before the daemon and go on after it, and some the other way round.
    with contextlib.ExitStack() as stack:
        for target in "g0", "g2", "daemon", "g1", "g3":
            stack.enter_context(frozen(lab, target))
        time.sleep(30)
    stream.finish()
    for guest, start in logged.items():
        lab.run(guest, "true")
        assert not re.search("stall|lockup|blocked for|has failed", lab.console(guest)[start:])


def shown(lab):
    """The guests' states, and whether their ports are active."""
    guests = json.loads(lab.vrdma("status", "--json").stdout)["guests"]
    return {(guest["state"], port["active"]) for guest in guests for port in guest["ports"]}


def test_a_daemon_that_is_stopped_for_long_fails_the_devices_cleanly(lab):
    stream = Stream(lab, "g0", "g1")
    complaints = {guest: lab.console(guest).count("doesn't answer") for guest in lab.guests}
    with nvme(lab) as io:
        with frozen(lab, "daemon"):
            wait_until(
                lambda: all(
                    lab.console(g).count("doesn't answer") > n for g, n in complaints.items()
                ),
                "the drivers to give up",
            )
        for side in stream:
            side.process.wait_for(DEVICE_FATAL)
            side.finish()
        io.wait_for("I/O failed")
    wait_until(lambda: shown(lab) == {("failed", False)}, "the daemon to learn of it")
    assert lab.vrdma("why").stdout.count("its driver gave up waiting") == len(lab.guests)
    for guest in lab.guests:
        traffic.reload_driver(lab, guest)
    lab.run("g2", "rm -r /sys/kernel/config/nvmet/ports/1/subsystems/disk")
    lab.run("g2", "cd /sys/kernel/config/nvmet && ln -s $PWD/subsystems/disk ports/1/subsystems/")
    check_works(lab)


def test_guests_outlive_the_daemon_and_get_the_device_back(lab):
    stream = Stream(lab, "g0", "g1")
    with nvme(lab) as io:
        kill(lab, "daemon")
        deadline = time.monotonic() + 10
        for side in stream:
            side.process.wait_for(DEVICE_FATAL, timeout=deadline - time.monotonic())
            side.finish()
        io.wait_for("I/O failed")

        # The target and the host go down with whatever they still hold.
        for guest in "g2", "g3":
            lab.run(guest, "poweroff", check=False)
            wait_until(lambda guest=guest: traffic.has_ended(lab, guest), f"{guest} to power off")
            assert "reboot: Power down" in lab.console(guest)

    lab.restart("daemon")
    for guest in "g0", "g1":
        traffic.unplug(lab, guest)
        traffic.plug(lab, guest)
    Stream(lab, "g0", "g1").finish()
