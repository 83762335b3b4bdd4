"""Runs rdma-core's own tests, in a guest. Prints a line of JSON for each as soon as it ends.

Arguments, if any, select the tests whose names contain one of them. The tests draw sizes and
flags at random, from the seed in the variable SEED.
"""

import gc
import gzip
import importlib
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
import unittest
from pathlib import Path

INSTALLED = Path("/usr/share/doc/rdma-core/tests")
OTHER_HARDWARE = ("test_mlx5", "test_efa", "test_cuda")


def unpack(package):
    """Debian ships the larger files gzipped."""
    package.mkdir()
    for file in INSTALLED.glob("*.py*"):
        if not file.name.startswith(OTHER_HARDWARE):
            data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
            (package / file.name.removesuffix(".gz")).write_bytes(data)


def default_gid(device):
    """Naming a GID spares every test a slow search of them all."""
    port = Path("/sys/class/infiniband", device, "ports/1")
    if "InfiniBand" in (port / "link_layer").read_text():
        return "0"
    return next(
        gid.name
        for gid in port.glob("gids/*")
        if ":ffff:" in gid.read_text() and "v2" in (port / "gid_attrs/types" / gid.name).read_text()
    )


def flatten(suite):
    for member in suite:
        yield from flatten(member) if isinstance(member, unittest.TestSuite) else [member]


def run(test):
    random.seed(os.environ.get("SEED", "1") + test.id())
    result, start = unittest.TestResult(), time.monotonic()
    test.run(result)
    outcome, details = "passed", []
    if not result.wasSuccessful():
        outcome, details = "failed", result.errors + result.failures
    elif result.skipped:
        outcome, details = "skipped", result.skipped
    return {
        "name": test.id().removeprefix("tests."),
        "outcome": outcome,
        "detail": "\n".join(text for _, text in details),
        "seconds": round(time.monotonic() - start, 1),
    }


def main():
    # After a skipped test the collector frees pyverbs' objects in an order that crashes it.
    gc.disable()
    # The tests hand their children what can't be pickled, and Python 3.14 no longer forks.
    multiprocessing.set_start_method("fork")
    device = os.environ["VRDMA_DEVICE"]
    wanted, sys.argv[1:] = sys.argv[1:] or [""], ["--dev", device, "--gid", default_gid(device)]
    with tempfile.TemporaryDirectory() as folder:
        unpack(Path(folder, "tests"))
        sys.path[:1] = [folder, f"{folder}/tests"]
        importlib.import_module("args_parser").parser.parse_args()
        suite = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module("tests"))
        for test in list(flatten(suite)):
            if any(part in test.id() for part in wanted):
                print(json.dumps(run(test)), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
