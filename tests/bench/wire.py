"""1 MiB WRITEs between two daemons over VXLAN on veth, and iperf3's TCP on the same path."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "guest/support"))

from pytest_vrdma import Process, vrdma  # noqa: E402

from harness import VRDMA  # noqa: E402
from hosts import ADDRESSES, two_hosts  # noqa: E402

LOSS = "packet=any,probability=0.01,action=drop"
# The MTU of the veth pair, and the first daemon's options.
CASES = {"jumbo": (9000, []), "lossy": (9000, ["--fault", LOSS]), "fragmented": (1500, [])}


def tcp(hosts):
    words = ["iperf3", "--server", "--one-off", "--forceflush", "--bind", ADDRESSES[1]]
    with Process([*hosts.prefix(1), *words]) as server:
        server.wait_for("listening")
        client = Process([*hosts.prefix(0), "iperf3", "--json", "--time=2", "-c", ADDRESSES[1]])
        return json.loads(client.wait().stdout)["end"]["sum_received"]["bits_per_second"] / 2**23


def writes(hosts, options):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        sockets = [f"{folder}/{name}.sock" for name in "ab"]
        for host, socket in enumerate(sockets):
            words = [VRDMA, "serve", "--socket-path", socket, "--uplink", hosts.uplink(host)]
            daemon = Process([*hosts.prefix(host), *words, *(options if host == 0 else [])])
            stack.enter_context(daemon).wait_for("listening")
        return float(vrdma("bench", "--between", *sockets).stdout.split()[0])


def measure(runs):
    """By case, the MiB/s of each run: ours, and iperf3's. They take turns."""
    results = {}
    for name, (mtu, options) in CASES.items():
        with two_hosts(mtu) as hosts:
            turns = [(writes(hosts, options), tcp(hosts)) for _ in range(runs)]
        results[name] = list(zip(*turns, strict=True))
    return results


if __name__ == "__main__":
    for case, (ours, theirs) in measure(3).items():
        print(case, *map(round, ours), "MiB/s; iperf3", *map(round, theirs))
