"""Runs programs/traffic.c between two guests, and does to a guest what a lab does to it."""

import contextlib
import json
import os
import random
import re
import signal
from pathlib import Path

from pytest_vrdma import wait_until

from stock import with_stock

PROGRAMS = "/share/target/guest-programs"

RETRY_EXCEEDED = "transport retry counter exceeded"
FLUSHED = "Work Request Flushed Error"
DEVICE_FATAL = "local catastrophic error"


def introduce(first, second):
    """Connects two programs that call meet()."""
    for speaker, listener in (first, second), (second, first):
        speaker.wait_for("address ")
        line = wait_until(lambda s=speaker: re.search(r"address (.*\n)", s.stdout), "the address")
        listener.send(line[1])
    for process in first, second:
        process.wait_for("connected")


class Side:
    """One program. Its QP gives up after 8 times 4.096 us * 2**ack_timeout without an answer."""

    def __init__(self, lab, guest, seed, ack_timeout=14, pause_ms=50, port=1, kinds=()):
        """`kinds` may have `paged`, and `stock` for that provider."""
        self.lab, self.guest, self.kinds = lab, guest, kinds
        memory = "paged" if "paged" in kinds else "pinned"
        command = f"{PROGRAMS}/traffic {seed} {ack_timeout} {pause_ms} {port} {memory}"
        command = with_stock(command) if "stock" in kinds else command
        self.process = lab.start(guest, f"echo pid $$; exec {command}")

    def _reports(self):
        return re.findall(r"^\{.*\}\n", self.process.stdout, re.M)

    def last_report(self):
        """What it last said, even if it has died. It speaks at once of a wrong byte."""
        return json.loads(self._reports()[-1])

    def report(self):
        """Has `operations`, `bytes`, `bytes_wrong`, and lists of failed `statuses` and `events`."""
        seen = len(self._reports())
        assert self.process.returncode is None, f"has ended: {self.process}"
        self.process.send("report\n")
        wait_until(
            lambda: len(self._reports()) > seen or self.process.returncode is not None,
            f"a report from {self.process.label}",
        )
        assert len(self._reports()) > seen, f"has ended: {self.process}"
        report = self.last_report()
        assert report["bytes_wrong"] == 0, f"{self.guest}: {report}"
        return report

    def sound_report(self):
        report = self.report()
        assert not report["statuses"] + report["events"], f"{self.guest}: {report}"
        return report

    def physical_range(self):
        """The lowest and the highest guest-physical page of its buffers."""
        return tuple(map(int, re.search(r"pages (\d+) (\d+)", self.process.stdout).groups()))

    def kill(self):
        pid = re.search(r"pid (\d+)", self.process.stdout)[1]
        self.lab.run(self.guest, f"kill -9 {pid}")
        assert self.process.wait(check=False).returncode == 128 + signal.SIGKILL

    def finish(self):
        """Has it destroy its objects, which must succeed whatever has happened, and exit."""
        self.process.wait()
        assert self.last_report()["bytes_wrong"] == 0, str(self.process)

    def check_gives_up(self):
        """Its request runs out of retries, and then the rest and its receives are flushed."""

        def statuses():
            statuses = self.report()["statuses"]
            return len(statuses) > 4 and statuses

        first, *rest = wait_until(statuses, f"{self.guest} to give up")
        assert (first, set(rest)) == (RETRY_EXCEEDED, {FLUSHED})


class Stream:
    """Traffic in both directions between two guests, which flows when this returns."""

    def __init__(self, lab, first, second, go=True, seeds=random, kinds=((), ()), **options):
        self.sides = [
            Side(lab, name, seeds.getrandbits(31), kinds=own, **options)
            for name, own in zip((first, second), kinds, strict=True)
        ]
        introduce(*(side.process for side in self.sides))
        if go:
            self.go()
            self.check_flows()

    def __iter__(self):
        return iter(self.sides)

    def go(self):
        for side in self:
            side.process.send("go\n")

    def check_flows(self, rounds=3):
        """Nothing has gone wrong so far, and both sides complete more rounds."""
        goals = [side.sound_report()["operations"] + 4 * rounds for side in self]
        for side, goal in zip(self, goals, strict=True):
            wait_until(
                lambda side=side, goal=goal: side.sound_report()["operations"] >= goal,
                f"traffic from {side.guest}",
            )

    def finish(self):
        self.check_flows()
        for side in self:
            side.finish()


@contextlib.contextmanager
def paused(lab, guest):
    lab.qmp(guest, "stop")
    try:
        yield
    finally:
        lab.qmp(guest, "cont")


@contextlib.contextmanager
def frozen(lab, target):
    """Stops a guest's QEMU, or the daemon, with SIGSTOP."""
    pid = lab.pid(target)
    os.kill(pid, signal.SIGSTOP)
    try:
        states = Path(f"/proc/{pid}/task").glob("*/stat")
        for state in states:
            wait_until(lambda state=state: has_stopped(state), f"{target} to stop")
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def has_stopped(stat):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return ") T " in stat.read_text()
    return True


def has_ended(lab, target):
    return not Path(f"/proc/{lab.pid(target)}").exists()


def kill(lab, target):
    os.kill(lab.pid(target), signal.SIGKILL)
    wait_until(lambda: has_ended(lab, target), f"{target} to end")


def reload_driver(lab, guest):
    lab.run(guest, "rmmod vrdma && modprobe vrdma && lab-network")


def unplug(lab, guest, device="vrdma0", chardev="rdma0"):
    def deleted(event):
        return event["event"] == "DEVICE_DELETED" and event["data"].get("device") == device

    lab.qmp(guest, "device_del", until=deleted, id=device)
    lab.qmp(guest, "chardev-remove", id=chardev)


def add_socket_device(lab, guest, path, chardev, **device):
    address = {"type": "unix", "data": {"path": str(path)}}
    backend = {"type": "socket", "data": {"addr": address, "server": False}}
    lab.qmp(guest, "chardev-add", id=chardev, backend=backend)
    lab.qmp(guest, "device_add", driver="vhost-user-fs-pci", chardev=chardev, **device)


def plug(lab, guest):
    socket = lab.guests[guest]["vhost_socket"]
    add_socket_device(lab, guest, socket, "rdma0", id="vrdma0", bus="port0", tag="vrdma")
    lab.run(guest, "lab-network")
