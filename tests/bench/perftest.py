"""Runs perftest between a lab's guests, and reads its figures."""

import contextlib
import subprocess

from stock import with_stock

MIB, GIB = 1 << 20, 1 << 30
# About how many messages and bytes a second each device moves, to give every run a like length.
PACE = {
    "vrdma": (2_000_000, 16 * GIB),
    "paged": (2_000_000, 16 * GIB),
    "sanitized": (400_000, 16 * GIB),
    "stock": (400_000, 16 * GIB),
    "rxe": (4000, 16 * MIB),
    "siw": (4000, 64 * MIB),
}
# Where perftest prints each figure.
RATE = {"rate": 4}
LATENCY = {"mean": 5, "p99": 7}


def command_of(device, program, size):
    messages, volume = PACE[device]
    count = min(messages, volume // size) // 2
    count = max(10, count if program.endswith("_bw") else min(count // 2, 5000))
    command = f"{program} -F -s {size} -n {count}"
    command += " --noPeak" * program.endswith("_bw")
    # perftest sends inline only on adapters that it knows, which leaves the software ones out.
    command += " -I 0" * ("send" in program or program == "ib_write_lat")
    command += " --odp" * (device == "paged")
    # iWARP connects only through rdma_cm.
    command += " -R" * (device == "siw")
    return with_stock(command) if device == "stock" else command


def figures_of(output, program, size):
    (row,) = (words for line in output.splitlines() if (words := line.split())[:1] == [str(size)])
    columns, scale = (RATE, 1e6) if program.endswith("_bw") else (LATENCY, 1)
    return {name: float(row[column]) * scale for name, column in columns.items()}


def run(lab, device, program, size):
    """The messages a second, or the latency in microseconds, of the slowest pair of guests."""
    command, guests = command_of(device, program, size), list(lab.guests)
    pairs = list(zip(guests[::2], guests[1::2], strict=True))
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(lab.serve(server, command)) for server, _ in pairs]
        clients = [
            stack.enter_context(lab.start(client, f"{command} {server}"))
            for server, client in pairs
        ]
        figures = [figures_of(client.wait().stdout, program, size) for client in clients]
        for server in servers:
            server.wait()
    worst = min if program.endswith("_bw") else max
    return {name: worst(each[name] for each in figures) for name in figures[0]}


@contextlib.contextmanager
def busy_process():
    """One more process on the host that never sleeps."""
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as process:
        try:
            yield
        finally:
            process.kill()
