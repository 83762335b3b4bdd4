"""Draws the figures of measure.py: bandwidth and latency by message size."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as pyplot

from measure import LABELS, SIZES, host_by_size
from perftest import GIB

STYLES = {
    "vrdma": dict(label="vrdma, perftest in guests", color="#0072b2", marker="o"),
    "stock": dict(label="vrdma with the stock provider", color="#56b4e9", marker="D"),
    "rxe": dict(label="Soft-RoCE, perftest in guests", color="#d55e00", marker="s"),
    "siw": dict(label="siw, perftest in guests", color="#cc79a7", marker="v"),
    "host": dict(label="vrdma without a VM", color="#009e73", marker="^"),
    "limit": dict(color="#555555", linestyle="--"),
}


def draw(axes, figures, scale=lambda size: 1, **style):
    """One line through the medians, with a band from the least to the greatest sample."""
    median, least, most = (
        [figures[size][part] * scale(size) for size in SIZES] for part in ("median", "min", "max")
    )
    axes.plot(SIZES, median, **style)
    axes.fill_between(SIZES, least, most, color=style["color"], alpha=0.15, linewidth=0)


def main(source, target):
    results = json.loads(Path(source).read_text())
    daemon, memcpy = host_by_size(results["host"])
    (round_trip,) = (
        row["baseline"]["median"]
        for row in results["host"]["results"]
        if row["against"] == "a cache line's round trip"
    )
    figure, (bandwidth, latency) = pyplot.subplots(1, 2, figsize=(10, 4.2), layout="constrained")

    draw(bandwidth, memcpy, label="limit: memcpy, and a cache line's round trip", **STYLES["limit"])
    draw(bandwidth, daemon, **STYLES["host"])
    limit = [round_trip + size / GIB / memcpy[size]["median"] * 1e6 for size in SIZES]
    latency.plot(SIZES, limit, **STYLES["limit"])
    for device, programs in results["guests"]["alone"].items():
        rates, times = (
            {int(size): figures[kind] for size, figures in programs[name].items()}
            for name, kind in (("ib_write_bw", "rate"), ("ib_read_lat", "mean"))
        )
        draw(bandwidth, rates, lambda size: size / GIB, **STYLES[device])
        draw(latency, times, **STYLES[device])

    for axes, title in (bandwidth, "WRITE bandwidth, GiB/s"), (latency, "mean READ latency, µs"):
        axes.set(title=title, xscale="log", yscale="log", xlabel="message size")
        axes.set_xticks(SIZES, LABELS.values())
        axes.minorticks_off()
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    lines, labels = bandwidth.get_legend_handles_labels()
    figure.legend(lines, labels, loc="outside lower center", ncols=3, fontsize="small")
    figure.savefig(target, dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
