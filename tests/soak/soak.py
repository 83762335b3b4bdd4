"""Verified traffic between all pairs of four guests, which suffer faults at random from a seed.

`make soak` runs it. The seed decides the faults, their order, the messages, and each stream's link
layer, providers and paging, but not timing. The second half of the time runs with `--wire`.
"""

import argparse
import collections
import itertools
import random
import signal
import time

import traffic
from harness import build, start_lab
from traffic import FLUSHED, RETRY_EXCEEDED, Stream

GUESTS = ["g0", "g1", "g2", "g3"]
LINK_LAYERS = ["ethernet", "infiniband"]
LONGEST_PAUSE = 3
# Linux takes the memory from a program that dies before it takes the QPs.
MEMORY_GONE = {"remote access error", "remote operation error"}
# An ACK time-out of 4.3 s, so that a QP outlasts any pause here, even on a busy host.
ACK_TIMEOUT = 20


class Soak:
    def __init__(self, lab, seed, pause_ms):
        self.lab, self.random, self.pause_ms = lab, random.Random(seed), pause_ms
        self.streams = {}
        self.totals = collections.Counter()
        self.faults = collections.Counter()
        self.kinds = collections.Counter()

    def connect(self):
        for pair in itertools.combinations(GUESTS, 2):
            if pair not in self.streams:
                options = {"ack_timeout": ACK_TIMEOUT, "pause_ms": self.pause_ms}
                options["port"] = port = self.random.randint(1, len(LINK_LAYERS))
                kinds = [self.random.sample(["stock", "paged", None, None], 2) for _ in pair]
                self.kinds.update([LINK_LAYERS[port - 1], *filter(None, sum(kinds, []))])
                self.streams[pair] = Stream(
                    self.lab, *pair, seeds=self.random, kinds=kinds, **options
                )

    def retire(self, pair, victim=None):
        """Ends a stream. Its other side may have noticed that `victim` is gone, and nothing else."""
        sides = sorted(self.streams[pair], key=lambda side: side.guest == victim)
        allowed = {RETRY_EXCEEDED, FLUSHED}
        if sides[-1].guest == victim and "paged" in sides[-1].kinds:
            allowed |= MEMORY_GONE
        for side in sides:
            if side.guest != victim:
                report = side.report()
                assert set(report["statuses"]) <= allowed, report
                assert not report["events"], report
                side.finish()
            else:
                side.process.wait(check=False)
                assert side.last_report()["bytes_wrong"] == 0, str(side.process)
        self.count(self.streams.pop(pair))

    def count(self, stream):
        for side in stream:
            report = side.last_report()
            self.totals.update({key: report[key] for key in ("operations", "bytes", "bytes_wrong")})

    def pairs_of(self, guest):
        return [pair for pair in self.streams if guest in pair]

    # Each fault returns the streams that it has broken.

    def pause(self, guest):
        with traffic.paused(self.lab, guest):
            time.sleep(self.random.uniform(0, LONGEST_PAUSE))
        return []

    def kill_program(self, guest):
        pair = self.random.choice(sorted(self.pairs_of(guest)))
        self.streams[pair].sides[pair.index(guest)].kill()
        return [pair]

    def reset(self, guest):
        self.lab.reboot(guest, hard=True)
        return self.pairs_of(guest)

    def reboot(self, guest):
        self.lab.reboot(guest)
        return self.pairs_of(guest)

    def kill_qemu(self, guest):
        self.lab.restart(guest)
        return self.pairs_of(guest)

    def reload_driver(self, guest):
        traffic.reload_driver(self.lab, guest)
        return self.pairs_of(guest)

    def replug(self, guest):
        traffic.unplug(self.lab, guest)
        traffic.plug(self.lab, guest)
        return self.pairs_of(guest)

    WEIGHTS = {
        pause: 6,
        kill_program: 3,
        reset: 2,
        kill_qemu: 2,
        reboot: 1,
        reload_driver: 1,
        replug: 1,
    }

    def run(self, seconds):
        start = time.monotonic()
        self.connect()
        while time.monotonic() < start + seconds:
            time.sleep(self.random.uniform(0, 2))
            [fault] = self.random.choices(list(self.WEIGHTS), list(self.WEIGHTS.values()))
            guest = self.random.choice(GUESTS)
            print(f"{time.monotonic() - start:6.0f} s  {fault.__name__} {guest}", flush=True)
            for pair in fault(self, guest):
                self.retire(pair, guest)
            for stream in self.streams.values():
                stream.check_flows(rounds=1)
            self.connect()
            self.lab.check()
            self.faults[fault.__name__] += 1
        for pair in list(self.streams):
            self.streams[pair].check_flows()
            self.retire(pair)

    def summarize(self):
        for stream in self.streams.values():
            self.count(stream)
        kinds = ", ".join(f"{count} {name}" for name, count in self.faults.most_common())
        print(f"streams, sides   {dict(self.kinds)}")
        print(f"operations       {self.totals['operations']:,} ({self.totals['bytes']:,} bytes)")
        print(f"faults survived  {self.faults.total()} ({kinds})")
        print(f"bytes wrong      {self.totals['bytes_wrong']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 31))
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--pause-ms", type=float, default=50, help="from round to round")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    print(f"seed {options.seed}", flush=True)
    build("make -s -C tests/guest/programs ../../../target/guest-programs/traffic")
    machines = {"guests": len(GUESTS), "memory": "384M", "cpus": 2, "ports": len(LINK_LAYERS)}
    for wire in False, True:
        print("with --wire" if wire else "without --wire", flush=True)
        with start_lab(**machines, link_layer=",".join(LINK_LAYERS), wire=wire) as lab:
            soak = Soak(lab, options.seed + wire, options.pause_ms)
            try:
                soak.run(30 * options.minutes)
            finally:
                soak.summarize()


if __name__ == "__main__":
    main()
