"""`make bench`: `vrdma bench`, then perftest in guests on vrdma, Soft-RoCE and siw."""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "guest/support"))

from pytest_vrdma import LAB_TIMEOUT, vrdma  # noqa: E402

import perftest  # noqa: E402
import wire  # noqa: E402
from harness import build, start_lab  # noqa: E402
from perftest import MIB  # noqa: E402

KIB = 1 << 10
SIZES = [8, 512, 4 * KIB, 64 * KIB, MIB]
LATENCIES = [("ib_write_lat", 8), ("ib_send_lat", 8)]
CASES = (
    [("ib_write_bw", size) for size in SIZES]
    + [("ib_read_lat", size) for size in SIZES]
    + LATENCIES
    + [("ib_send_bw", 8)]
)
CROWDED_CASES = [("ib_write_bw", 8), ("ib_write_lat", 8)]
# Now and then ib_write_lat never ends on siw.
SIW_CASES = [case for case in CASES if case[0] != "ib_write_lat"]
SIW = "target/siw"

LABELS = dict(zip(SIZES, ["8 B", "512 B", "4 KiB", "64 KiB", "1 MiB"], strict=True))
# The unit of a rate, and what turns messages a second into that.
UNITS = {8: ("k/s", 1e-3), 64 * KIB: ("MiB/s", 1 / 16), MIB: ("MiB/s", 1.0)}
KINDS = {"rate": "", "mean": "mean", "p99": "99th percentile"}
LOADS = {"alone": "", "beside": "beside a busy process", "four": "four guests"}
PEERS = {"rxe": "Soft-RoCE", "siw": "siw"}


def spread(samples):
    return {"median": statistics.median(samples), "min": min(samples), "max": max(samples)}


def measure(labs, cases, runs):
    """The figures by device, program and size. The devices, each in its lab, take turns."""
    results = {device: {} for device in labs}
    for program, size in cases:
        turns = [
            [perftest.run(lab, device, program, size) for device, lab in labs.items()]
            for _ in range(runs)
        ]
        for device, samples in zip(labs, zip(*turns, strict=True), strict=True):
            figures = {name: spread([each[name] for each in samples]) for name in samples[0]}
            results[device].setdefault(program, {})[str(size)] = figures
            medians = {name: round(figure["median"], 1) for name, figure in figures.items()}
            print(f"{device}: {program}, {size} bytes: {medians}", file=sys.stderr)
    return results


def switch_to_siw(lab):
    for guest in lab.guests:
        lab.run(
            guest,
            "netdev=$(cat /sys/class/infiniband/rxe0/parent) && rdma link delete rxe0 && "
            f"modprobe -a ib_uverbs libcrc32c && insmod /share/{SIW}/siw.ko && "
            'rdma link add siw0 type siw netdev "$netdev"',
        )


def measure_guests(runs):
    """The figures of two guests alone, of two beside a busy process, of four, and with options."""
    alone, beside, four = {}, {}, {}
    build(f"tests/bench/siw.sh {SIW}")
    for device, others in ("vrdma", ["stock"]), ("rxe", []):
        with start_lab(device=device, cpus=1) as lab:
            alone |= measure(dict.fromkeys([device, *others], lab), CASES, runs)
            with perftest.busy_process():
                beside |= measure({device: lab}, CROWDED_CASES, runs)
            if device == "rxe":
                switch_to_siw(lab)
                alone |= measure({"siw": lab}, SIW_CASES, runs)
        with start_lab(device=device, cpus=1, guests=4) as lab:
            four |= measure({device: lab}, CROWDED_CASES, runs)
    return {"alone": alone, "beside": beside, "four": four, "options": measure_options(runs)}


def measure_options(runs):
    """Paged regions in turns with pinned ones, and a lab under the sanitizer with one that is not."""
    with start_lab(cpus=1) as plain, start_lab(cpus=1, sanitize=True) as sanitized:
        labs = {"vrdma": plain, "paged": plain, "sanitized": sanitized}
        return measure(labs, [("ib_write_bw", 64 * KIB)], runs)


def measure_start(runs):
    """The seconds of `lab run -- true` under emulation, from a snapshot and with a boot, in turns."""

    def seconds(*options):
        start = time.monotonic()
        vrdma("lab", "run", "--accel=tcg", *options, "--", "true", timeout=LAB_TIMEOUT)
        return time.monotonic() - start

    seconds()
    turns = [(seconds(), seconds("--no-snapshot")) for _ in range(runs)]
    return dict(zip(("snapshot", "boot"), map(spread, zip(*turns, strict=True)), strict=True))


def host_by_size(host):
    """The GiB/s of the daemon without a VM and of memcpy, each by message size."""
    rows = {row["name"]: row for row in host["results"]}
    rows = {size: rows[f"WRITE of {size} bytes"] for size in SIZES}
    return [{size: row[part] for size, row in rows.items()} for part in ("value", "baseline")]


def judge(host, guests, start, uplink):
    """The targets for guests: each with its figure, its baseline and their ratio."""

    def row(name, unit, value, against, baseline, scale=1.0, **target):
        ratio = value["median"] / baseline["median"]
        met = target.get("at_least", 0) <= ratio <= target.get("at_most", ratio) if target else None
        value, baseline = ({k: v * scale for k, v in each.items()} for each in (value, baseline))
        return dict(name=name, unit=unit, against=against, target=target) | dict(
            value=value, baseline=baseline, ratio=ratio, met=met
        )

    def figure(device, program, size, kind="rate", load="alone"):
        return guests[load][device][program][str(size)][kind]

    def against(peer, program, size, kind="rate", load="alone", **target):
        unit, scale = UNITS[size] if kind == "rate" else ("us", 1.0)
        name = ", ".join(filter(None, [program, LABELS[size], KINDS[kind], LOADS[load]]))
        ours, theirs = (figure(device, program, size, kind, load) for device in ("vrdma", peer))
        return row(name, unit, ours, PEERS[peer], theirs, scale, **target)

    def over_vxlan(case, name, **target):
        ours, theirs = map(spread, uplink[case])
        return row(f"1 MiB WRITEs over VXLAN{name}", "MiB/s", ours, "iperf3", theirs, **target)

    def option(device, baseline, **target):
        ours, plain = (
            figure(each, "ib_write_bw", 64 * KIB, load="options") for each in (device, "vrdma")
        )
        unit, scale = UNITS[64 * KIB]
        return row(f"ib_write_bw, 64 KiB, {device}", unit, ours, baseline, plain, scale, **target)

    memcpy = {key: rate * KIB for key, rate in host_by_size(host)[1][MIB].items()}
    small, large = (figure("vrdma", "ib_write_bw", size) for size in (8, MIB))
    stock_small, stock_large = (figure("stock", "ib_write_bw", size) for size in (8, MIB))
    beside, sends = (
        figure("vrdma", "ib_write_bw", 8, load="beside"),
        figure("vrdma", "ib_send_bw", 8),
    )
    rxe_small = figure("rxe", "ib_write_bw", 8)
    return [
        *(
            against("rxe", *case, kind, at_most=bound)
            for case in LATENCIES
            for kind, bound in (("mean", 1 / 20), ("p99", 1 / 10))
        ),
        against("rxe", "ib_read_lat", 8, "mean", at_most=1 / 50),
        against("rxe", "ib_read_lat", 8, "p99"),
        row("ib_write_bw, 1 MiB", "MiB/s", large, "the host's memcpy", memcpy, at_least=0.85),
        against("rxe", "ib_write_bw", MIB, at_least=100),
        against("rxe", "ib_write_bw", 64 * KIB, at_least=200),
        against("rxe", "ib_write_bw", 8, at_least=100),
        row("ib_send_bw, 8 B", "k/s", sends, "ib_write_bw", small, 1e-3, at_least=0.5),
        row(
            f"ib_write_bw, 8 B, {LOADS['beside']}",
            "k/s",
            beside,
            "alone",
            small,
            1e-3,
            at_least=1 / 3,
        ),
        *(
            against("rxe", *case, load=load)
            for load in ("beside", "four")
            for case in [
                ("ib_write_bw", 8),
                ("ib_write_lat", 8, "mean"),
                ("ib_write_lat", 8, "p99"),
            ]
        ),
        *(against("siw", "ib_write_bw", size) for size in (MIB, 8)),
        *(against("siw", "ib_send_lat", 8, kind) for kind in ("mean", "p99")),
        row("stock provider, 1 MiB", "MiB/s", stock_large, "ours", large, at_least=0.9),
        row("stock provider, 8 B", "k/s", stock_small, "Soft-RoCE", rxe_small, 1e-3, at_least=30),
        option("paged", "pinned", at_least=0.9),
        option("sanitized", "without it", at_least=0.1),
        row("lab run -- true", "s", start["snapshot"], "a full boot", start["boot"], at_most=0.35),
        over_vxlan("jumbo", "", at_least=0.5),
        over_vxlan("lossy", ", 1 % of packets lost"),
        over_vxlan("fragmented", ", MTU 1500"),
    ]


def describe(figure):
    return "{median:.4g} ({min:.4g} to {max:.4g})".format(**figure).replace("e+0", "e")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="how often to run each perftest")
    parser.add_argument("--json", type=Path, required=True, help="where to write every figure")
    options = parser.parse_args()

    host = json.loads(vrdma("bench", "--json", timeout=LAB_TIMEOUT).stdout)
    guests = measure_guests(options.runs)
    targets = judge(host, guests, measure_start(options.runs), wire.measure(options.runs))
    document = {"format": 2, "host": host, "guests": guests, "targets": targets}
    options.json.write_text(json.dumps(document, indent=1) + "\n")

    for row in host["results"] + targets:
        ratio = row["ratio"] if isinstance(row["ratio"], float) else row["ratio"]["median"]
        verdict = {True: "met", False: "MISSED", None: ""}[row["met"]]
        print(
            f"{row['name']:<58} {describe(row['value']):>32} {row['unit']:<5} {ratio:8.3f} "
            f"{verdict:<6} of {row['against']}: {describe(row['baseline'])}"
        )


if __name__ == "__main__":
    main()
