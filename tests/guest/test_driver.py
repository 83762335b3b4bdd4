"""The driver on devices that each lack one capability, and in a guest that suspends."""

import json

import pytest
from pytest_vrdma import wait_until

CAPABILITIES = """uc srq xrc atomic flush atomic_write windows fast_reg multicast resize timestamp
    raw_packet tso path_migration odp dmabuf""".split()
FEATURES = {*CAPABILITIES, "rc", "ud", "local_inv", "send_with_inv", "srq_resize"}
DEPENDENTS = {"srq": {"xrc", "srq_resize"}, "resize": {"srq_resize"}}


@pytest.fixture(scope="module")
def lab(start_lab, tmp_path_factory):
    """vrdma0 has every capability, and vrdmaN lacks the Nth."""
    folder = tmp_path_factory.mktemp("driver")
    lines, devices = [f"sockets = {[f'{name}.sock' for name in CAPABILITIES]}"], []
    for name in CAPABILITIES:
        lines += [f"[guest.{name}]", f"disable = ['{name}']"]
        devices += ["-chardev", f"socket,id={name},path={folder}/{name}.sock"]
        devices += ["-device", f"vhost-user-fs-pci,chardev={name},tag=vrdma"]
    (folder / "vrdma.toml").write_text("\n".join(lines))
    with start_lab(guests=1, serve_arg=f"--config={folder}/vrdma.toml", qemu_arg=devices) as lab:
        yield lab


def states(lab):
    return {guest["state"] for guest in json.loads(lab.vrdma("status", "--json").stdout)["guests"]}


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_disabling_a_capability_takes_nothing_else_away(lab, programs, capability):
    script = f"""set -e
        cd /sys/class/infiniband
        export VRDMA_DEVICE=$(dirname $(grep -lx 'vrdma {capability}' */node_desc))
        ip address add 198.19.{CAPABILITIES.index(capability)}.1/24 dev ${{VRDMA_DEVICE}}p1
        ip link set ${{VRDMA_DEVICE}}p1 up
        until grep -qs ffff:c613 $VRDMA_DEVICE/ports/1/gids/?; do sleep 0.1; done
        {programs}/capabilities
    """
    result = lab.run("g0", script)
    missing = FEATURES - set(result.stdout.split())
    assert missing == {capability, *DEPENDENTS.get(capability, [])}, result.stderr


def test_the_pci_function_is_found_from_the_device_and_the_device_from_it(lab):
    script = """set -e
        cd /sys/class/infiniband/vrdma0/device
        function=/sys/bus/pci/devices/$(basename $(pwd -P))
        for entry in vendor device numa_node local_cpulist; do cmp $entry $function/$entry; done
        echo $(ls net) $(ls $function/infiniband) $(ls /sys/class/net/vrdma0p1/device/infiniband)
    """
    assert lab.run("g0", script).stdout == "vrdma0p1 vrdma0 vrdma0\n"


def test_a_suspend_fails_the_device_until_the_driver_is_reloaded(lab):
    script = """cd /sys/power && echo devices >pm_test && echo freeze >state
        grep -h DOWN /sys/class/infiniband/vrdma0/ports/1/state
        rmmod vrdma && modprobe vrdma; echo reloaded"""
    # The lab's own devices don't outlast the suspend, so only the console is left.
    lab.start("g0", f"setsid sh -c '{script}' >/dev/console 2>&1")
    wait_until(lambda: "reloaded" in lab.console("g0"), "the driver to be reloaded")
    assert "1: DOWN" in lab.console("g0") and "WARNING" not in lab.console("g0")
    assert "the guest was suspended" in lab.vrdma("why").stdout
    assert states(lab) == {"running"}
    lab.restart("g0")


@pytest.mark.slow
def test_a_halt_lets_go_of_the_device_where_the_virtio_core_would_not(start_lab):
    """A kexec takes the same way through the drivers."""
    with start_lab(guests=1, kernel="bookworm") as lab:
        lab.start("g0", "busybox halt -n -f")
        wait_until(lambda: states(lab) != {"running"}, "the driver to reset its device")
        lab.restart("g0")
