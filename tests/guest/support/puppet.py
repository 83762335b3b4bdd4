"""Verbs in a guest, called from the host. programs/puppet.c is the other end."""

import ipaddress
import select
import subprocess
from collections import deque
from enum import IntEnum
from typing import NamedTuple

from pytest_vrdma import TIMEOUT, wait_until

from harness import VRDMA

GRH_BYTES = 40


class Type(IntEnum):
    RC = 2
    UC = 3
    UD = 4
    RAW = 8


class Status(IntEnum):
    SUCCESS = 0
    LOC_LEN_ERR = 1
    LOC_QP_OP_ERR = 2
    RETRY_EXC_ERR = 12


class Cause(IntEnum):
    """A completion's `vendor_err`."""

    NONE = 0
    MESSAGE_TOO_LONG = 22
    PORT_DOWN = 26
    NO_SOURCE_GID = 27
    NO_ROUTE = 28
    NO_DESTINATION_GID = 29
    WRONG_PEER = 33
    OFFLOAD = 41
    PKEY = 49
    UPLINK_SILENT = 53


class Event(IntEnum):
    PATH_MIG = 6
    PORT_ACTIVE = 9
    PORT_ERR = 10
    LID_CHANGE = 11
    CLIENT_REREGISTER = 17
    GID_CHANGE = 18


class Gid(NamedTuple):
    port: int
    index: int
    address: ipaddress.IPv6Address
    version: int
    interface: str


class Completion(NamedTuple):
    status: int
    cause: int
    opcode: int
    flags: int
    data: bytes


class Puppet:
    """A program that has one device open. It uses no processor between calls."""

    def __init__(self, lab, programs, guest, device="vrdma0"):
        self.guest, self.device = guest, device
        command = ["env", f"VRDMA_DEVICE={device}", f"{programs}/puppet"]
        self._popen = subprocess.Popen(
            [VRDMA, "lab", "exec", "--name", lab.name, guest, "--", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def close(self):
        try:
            self._popen.communicate(timeout=TIMEOUT)
        finally:
            self._popen.kill()

    def call(self, command, *arguments):
        words = [f"x{each.hex()}" if isinstance(each, bytes) else str(each) for each in arguments]
        print(command, *words, file=self._popen.stdin, flush=True)
        answered = select.select([self._popen.stdout], [], [], TIMEOUT)[0]
        answer = answered and self._popen.stdout.readline()
        assert answer, f"{self.guest}: `{command}` failed; see the standard error"
        return answer.split()

    def gids(self):
        return [
            Gid(int(port), int(index), ipaddress.IPv6Address(address), int(version), interface)
            for port, index, address, version, interface in (
                entry.split(",") for entry in self.call("gids")
            )
        ]

    def find_gid(self, port=1, version=2, network="::ffff:198.18.0.0/112", interface=None):
        """By default, the port's RoCE v2 GID for the address that the lab gave it."""
        wanted = (port, version, interface or f"{self.device}p{port}")
        for gid in self.gids():
            if (gid.port, gid.version, gid.interface) == wanted:
                if gid.address in ipaddress.IPv6Network(network):
                    return gid
        return None

    def gid(self, *args, **named):
        """The kernel adds a GID a little after the address."""
        return wait_until(lambda: self.find_gid(*args, **named), f"the GID {args} {named}")

    def qp(self, kind, gid=None):
        return Qp(self, kind, gid or self.gid())

    def expect_event(self, event, port):
        self.call("port_event", event, port)


class Qp:
    """A QP on the port of `gid`, which is the source of what it sends."""

    def __init__(self, puppet, kind, gid):
        self.puppet, self.kind, self.gid = puppet, kind, gid
        self._index, self.number = puppet.call("create", kind, gid.port)
        self._sends, self._receives = deque(), deque()
        if kind in (Type.UD, Type.RAW):
            self.call("start")

    def call(self, command, *arguments):
        return self.puppet.call(command, self._index, *arguments)

    def aim(self, peer):
        if self.kind != Type.RAW:
            self.call("aim", self.gid.port, self.gid.index, peer.gid.address, peer.number)
        if self.kind in (Type.RC, Type.UC):
            self.call("start")

    def post_receives(self, count):
        self.call("receive", count)

    def _drain(self):
        words = self.call("drain")
        for at in range(0, len(words), 6):
            is_send, *numbers = map(int, words[at : at + 5])
            completion = Completion(*numbers, bytes.fromhex(words[at + 5][1:]))
            (self._sends if is_send else self._receives).append(completion)

    def sends(self):
        """Takes the send completions that have come so far."""
        self._drain()
        return [self._sends.popleft() for _ in range(len(self._sends))]

    def receives(self):
        """Takes the receives so far. A message is among them once its send has completed."""
        self._drain()
        taken = [self._receives.popleft() for _ in range(len(self._receives))]
        assert all(each.status == Status.SUCCESS for each in taken), taken
        return taken

    def messages(self):
        """The bytes of `receives`, without a datagram's network header."""
        return [each.data[GRH_BYTES * (self.kind == Type.UD) :] for each in self.receives()]

    def finish_send(self, status=Status.SUCCESS, cause=Cause.NONE):
        [completion] = wait_until(self.sends, "a send completion")
        assert (completion.status, completion.cause) == (status, cause)
        return completion

    def send(self, data, status=Status.SUCCESS, cause=Cause.NONE, flags=0):
        self.call("post_send", bytes(data), flags)
        return self.finish_send(status, cause)


def connect(a, b):
    a.aim(b)
    b.aim(a)
    return a, b


def check_delivery(sender, receiver):
    message = f"from {sender.gid} to {receiver.gid}".encode()
    receiver.post_receives(1)
    sender.send(message)
    assert receiver.messages() == [message]


def check_both_ways(a, b):
    check_delivery(a, b)
    check_delivery(b, a)
