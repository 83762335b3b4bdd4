"""rdma-core's own suite, without the files for other hardware.

rdma_core_passes.txt names the tests that pass, so that a new skip is a failure too. Those in
rdma_core_needs_ours.txt are skipped with the stock provider.
"""

import json
from collections import Counter

import pytest
from pytest_vrdma import LAB_TIMEOUT

from harness import DATA
from stock import with_stock

SUITE_SIZE = 181
RUNNER = "python3 tests/guest/programs/rdma_core_runner.py"


def run_suite(lab, command):
    runner = lab.run("g0", command, timeout=LAB_TIMEOUT)
    return [json.loads(line) for line in runner.stdout.splitlines() if line.startswith("{")]


def names_in(file):
    return set((DATA / file).read_text().split())


@pytest.fixture(params=["off", pytest.param("1", marks=pytest.mark.slow)])
def chaos(request, solo):
    solo.vrdma("chaos", request.param)
    yield
    solo.vrdma("chaos", "off")


@pytest.mark.usefixtures("huge_pages", "chaos")
@pytest.mark.parametrize("provider", ["own", "stock"])
def test_the_suite_has_no_failure_and_no_new_skip(solo, provider):
    check_suite(solo, provider)


def test_the_suite_passes_the_same_tests_as_packets(start_lab):
    with start_lab(guests=1, ports=2, cpus=2, wire=True) as lab:
        lab.run("g0", "echo 8 >/proc/sys/vm/nr_hugepages")
        # It never fires, and counts the packets.
        with lab.fault("packet=any,nth=999999999,action=drop", must_fire=False):
            check_suite(lab, "own")
            assert lab.status()["faults"][0]["matched"] > 10_000


def check_suite(lab, provider):
    results = run_suite(lab, RUNNER if provider == "own" else with_stock(RUNNER))
    expected = names_in("rdma_core_passes.txt")
    if provider == "stock":
        expected -= names_in("rdma_core_needs_ours.txt")

    surprises = [
        f"{test['name']} {test['outcome']}: {test['detail']}"
        for test in results
        if test["outcome"] != ("passed" if test["name"] in expected else "skipped")
    ]
    assert not surprises, "\n".join(surprises)
    assert len(results) == SUITE_SIZE
    assert expected <= {test["name"] for test in results}


@pytest.mark.slow
def test_the_stock_provider_passes_all_that_soft_roce_passes(start_lab):
    def outcomes(**options):
        with start_lab(guests=1, **options) as lab:
            lab.run("g0", "echo 8 >/proc/sys/vm/nr_hugepages")
            return {test["name"]: test["outcome"] for test in run_suite(lab, RUNNER)}

    theirs, ours = outcomes(device="rxe"), outcomes(provider="stock")
    passed = [name for name, outcome in theirs.items() if outcome == "passed"]
    print(f"Soft-RoCE: {Counter(theirs.values())}; vrdma: {Counter(ours.values())}")
    assert len(theirs) == len(ours) == SUITE_SIZE and passed
    assert "failed" not in ours.values()
    assert [name for name in passed if ours[name] != "passed"] == []
