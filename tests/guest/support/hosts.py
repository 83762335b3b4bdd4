"""Two hosts on this machine: network namespaces that a veth pair joins. It needs no root."""

import contextlib
import subprocess
from pathlib import Path

from pytest_vrdma import wait_until

ADDRESSES = ["192.0.2.1", "192.0.2.2"]


class Hosts:
    """Each has an interface `eth0` with its address."""

    def __init__(self, shell):
        self._shell = shell
        self.pids = [shell.pid, int(self.configure("unshare --net cat <&3 >/dev/null & echo $!"))]

    def configure(self, command, host=0):
        """Runs a shell command that may change a host's network. Returns its one line of output."""
        if host:
            command = f"nsenter --target {self.pids[host]} --net sh -ec '{command}'"
        self._shell.stdin.write(f"{command}\necho done\n")
        lines = []
        while (line := self._shell.stdout.readline()) != "done\n":
            assert line, f"failed: {command}"
            lines.append(line)
        return "".join(lines)

    def prefix(self, host):
        """The words that run a program on a host."""
        return [
            "nsenter",
            f"--target={self.pids[host]}",
            "--user",
            "--net",
            "--preserve-credentials",
        ]

    def uplink(self, host):
        return f"vxlan:{ADDRESSES[host]},{ADDRESSES[1 - host]}"

    def set_mtu(self, mtu):
        for host in 0, 1:
            self.configure(f"ip link set eth0 mtu {mtu}", host)


@contextlib.contextmanager
def two_hosts(mtu):
    # The second namespace lasts as long as a `cat` that reads a pipe, which closes when we end.
    words = ["unshare", "--user", "--map-current-user", "--keep-caps", "--net"]
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as life,
        subprocess.Popen(
            [*words, "sh", "-ec", f"exec 3</dev/fd/{life.stdout.fileno()}; exec sh -e"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[life.stdout.fileno()],
            text=True,
            bufsize=1,
        ) as shell,
    ):
        hosts = Hosts(shell)
        first, second = (Path(f"/proc/{pid}/ns/net") for pid in hosts.pids)
        wait_until(lambda: first.readlink() != second.readlink(), "the second namespace")
        hosts.configure(f"ip link add eth0 type veth peer eth0 netns {hosts.pids[1]}")
        for host, address in enumerate(ADDRESSES):
            hosts.configure(f"ip address add {address}/24 dev eth0; ip link set eth0 up", host)
        hosts.set_mtu(mtu)
        yield hosts
