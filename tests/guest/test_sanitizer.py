"""The sanitizer catches each wrong program of programs/misuse.c, and none that is right."""

import os
import re

import pytest
import test_infiniband as infiniband
import test_kernel_users as kernel_users
import test_stacks as stacks
from pytest_vrdma import LAB_TIMEOUT, vrdma, wait_until

import manual
from harness import CHECKOUT, build, cases_in, pair_packages
from stock import with_stock

SOURCE = (CHECKOUT / "tests/guest/programs/misuse.c").read_text().splitlines()
ON_REQUEST = {"leak", "overlapping-writes"}
WR_ID = 0x77


def marked(start):
    """The line with the comment that starts so, and the rest of that."""
    pattern = re.compile(rf"/\* {start}(.*) \*/")
    return next((n, it[1]) for n, line in enumerate(SOURCE, 1) if (it := pattern.search(line)))


KINDS = {case: marked(f"{case}: ")[1].split(",")[0] for case in cases_in("misuse")}


@pytest.fixture(scope="module")
def lab(start_lab):
    """The kinds that need asking for count only for a copy of the program with another name."""
    suppress = [f"kind={kind},program=misuse" for kind in ON_REQUEST]
    options = {"sanitize_also": list(ON_REQUEST), "suppress": suppress}
    with start_lab(guests=1, devices=2, **options) as lab:
        yield lab


@pytest.fixture(scope="module")
def sanitized(start_lab):
    """Like `pair`. The plug-in fails a test after which it has a finding."""
    with start_lab(ports=2, packages=pair_packages(), sanitize=True) as lab:
        yield lab


def run(lab, command, hangs=False):
    """Returns the program's output and its findings."""
    with lab.start("g0", command) as program:
        if hangs:
            wait_until(lambda: lab.status()["misuses"], "a finding")
        else:
            program.wait()
        return program.stdout, lab.misuses()


def command(lab, programs, case):
    if KINDS[case] not in ON_REQUEST:
        return f"{programs}/misuse {case}"
    lab.run("g0", f"cp {programs}/misuse /tmp/optional")
    return f"/tmp/optional {case}"


def of_its_kind(case, findings):
    return [it for it in findings if it["misuse"]["kind"] != "leak" or KINDS[case] == "leak"]


@pytest.mark.parametrize("case", KINDS)
def test_a_wrong_program_is_caught_in_every_run(lab, programs, case):
    line, comment = marked(f"{case}: ")
    for _ in range(3):
        wrong = f"WRONG=1 {command(lab, programs, case)}"
        output, findings = run(lab, wrong, hangs=case == "unacknowledged")
        findings = of_its_kind(case, findings)
        [finding] = [it for it in findings if "1 PD" not in it["text"]]
        misuse = finding["misuse"]
        assert (finding["guest"], misuse["kind"]) == ("g0", KINDS[case])
        assert finding["program"]["name"] in wrong and finding["program"]["pid"] > 1
        assert misuse["address"] == (int(output) if output else None)
        if "without a request" not in comment:
            assert misuse["wr_id"] == WR_ID and finding["qp"] > 1
        if not SOURCE[line - 1].startswith("CASE"):
            assert misuse["place"].endswith(f"/misuse.c:{line}")
        if "region" in case:
            registered, _ = marked("registered" + " again" * (case == "moved_region"))
            assert misuse["registered"].endswith(f"/misuse.c:{registered}")


@pytest.mark.parametrize("case", KINDS)
def test_its_twin_is_not(lab, programs, case):
    assert of_its_kind(case, run(lab, command(lab, programs, case))[1]) == []


@pytest.mark.parametrize("case", cases_in("proper_use"))
def test_nor_is_a_correct_program_that_looks_like_one(lab, programs, case):
    _, findings = run(lab, f"{programs}/proper_use {case}")
    assert [it["text"] for it in findings if it["misuse"]["kind"] != "leak"] == []


@pytest.mark.parametrize(
    "case", ["write_buffer", "read_buffer", "cached_region", "discarded_region", "region_of_a_send"]
)
def test_the_stock_provider_gets_findings_without_places(lab, programs, case):
    _, [finding] = run(lab, with_stock(f"env WRONG=1 {programs}/misuse {case}"))
    assert (finding["misuse"]["kind"], finding["misuse"]["place"]) == (KINDS[case], None)
    assert run(lab, with_stock(f"{programs}/misuse {case}"))[1] == []


@pytest.fixture(scope="module")
def kernel_case(lab):
    build("make -s -C tests/guest/module")
    lab.run("g0", "insmod /share/target/guest-module/verbs_test.ko")
    return lambda case: lab.run("g0", f"echo {case} >/sys/module/verbs_test/parameters/run")


@pytest.mark.parametrize(
    "case, kind",
    [
        ("buffer_works_without_a_dma_mapping", "dma-not-mapped"),
        ("region_works_without_a_dma_mapping", "dma-not-mapped"),
        ("buffer_works_after_it_was_unmapped", "dma-unmapped-early"),
        ("receive_is_unmapped_before_its_qp_is_stopped", "dma-unmapped-early"),
        ("unsignaled_buffer_works_after_it_was_unmapped", "dma-unmapped-early"),
    ],
)
def test_a_kernel_request_needs_its_dma_mapping(lab, kernel_case, case, kind):
    for _ in range(3):
        kernel_case(case)
        [finding] = wait_until(lab.misuses, "the driver's report")
        assert finding["misuse"]["kind"] == kind and finding["misuse"]["wr_id"] == WR_ID
        assert kind != "dma-not-mapped" or "[verbs_test]" in finding["misuse"]["place"]


@pytest.mark.parametrize(
    "case",
    [
        "buffer_is_unmapped_after_its_completion",
        "buffer_is_unmapped_after_the_peers_answer",
        "buffer_is_unmapped_after_its_qp_was_stopped",
        "receive_is_unmapped_after_its_qp_was_stopped",
        "receive_is_unmapped_before_its_qp_is_connected",
        "region_is_mapped_anew_after_invalidation",
        "reset_drops_completions_and_starts_over",
        "atomics_return_the_old_value",
    ],
)
def test_kernel_requests_with_their_mappings_pass(lab, kernel_case, case):
    kernel_case(case)
    # The driver reports in the background, so a finding that is sure to come marks the end.
    kernel_case("buffer_works_without_a_dma_mapping")
    [finding] = wait_until(lab.misuses, "the driver's report")
    assert finding["misuse"]["kind"] == "dma-not-mapped"


def test_paging_and_dmabuf_work_under_it(lab, programs):
    lab.run("g0", f"cp {programs}/paging /tmp/misuse")
    lab.run("g0", "/tmp/misuse a_dmabuf_is_written_and_read_from_any_offset")
    lab.run("g0", "/tmp/misuse a_region_is_registered_again_with_or_without_paging")
    assert lab.misuses() == []


@pytest.mark.parametrize("suppress, status", [([], 1), (["--suppress=send-buffer-changed"], 0)])
def test_lab_run_fails_unless_the_finding_is_suppressed(programs, suppress, status):
    words = ["lab", "run", "--guests=1", f"--share={CHECKOUT}", "--sanitize", *suppress, "--"]
    wrong = ["env", "WRONG=1", f"{programs}/misuse", "write_buffer"]
    result = vrdma(*words, *wrong, timeout=LAB_TIMEOUT, check=False)
    assert result.returncode == status
    assert ("[sanitizer] g0 QP" in result.stderr) == bool(status)


def test_a_guest_can_take_a_finding_that_it_expects(lab, programs):
    script = f"WRONG=1 {programs}/misuse write_buffer; vrdma why --take-misuses"
    assert "send-buffer-changed" in lab.run("g0", script).stdout
    assert lab.status()["misuses"] == 0


@pytest.mark.slow
def test_a_finding_outlasts_a_restart_of_the_daemon(programs):
    name = f"--name=restarted-{os.getpid()}"
    vrdma("lab", "up", name, "--guests=1", f"--share={CHECKOUT}", "--sanitize", timeout=LAB_TIMEOUT)
    try:
        vrdma(
            "lab", "exec", name, "--env=WRONG=1", "g0", "--", f"{programs}/misuse", "write_buffer"
        )
        vrdma("lab", "restart", name, "daemon")
    finally:
        result = vrdma("lab", "down", name, check=False)
    assert result.returncode == 1 and "send-buffer-changed" in result.stderr


@pytest.mark.parametrize("example", ["ibv_rc_pingpong -g 3 -c", "ib_write_bw -F -n 100 -R"])
def test_the_manuals_examples_are_true_findings(sanitized, example):
    command = manual.command("sanitizer", example)
    sanitized.client_server(command, f"{command} g0")
    assert {it["misuse"]["kind"] for it in sanitized.misuses()} == {"receive-buffer-written"}


EXAMPLES = [
    *(f"ibv_{kind}_pingpong -g 3 -n 200" for kind in ("rc", "uc", "ud", "srq", "xsrq")),
    "ibv_rc_pingpong -g 3 -n 200 -e",
    *(f"ib_{op}_bw -F -n 300" for op in ("write", "read", "send", "atomic")),
    *(f"ib_{op}_lat -F -n 100 -s 4096" for op in ("write", "read", "send")),
    "ib_write_bw -F -n 300 -b -q 2",
    "ib_send_bw -F -n 300 -b --use-srq",
    "ib_send_lat -F -n 100 -e",
]


@pytest.mark.parametrize("command", EXAMPLES)
def test_no_false_alarm_on_examples_and_perftest(sanitized, command):
    sanitized.client_server(command, f"{command} g0")
    assert not (found := sanitized.misuses()), "\n".join(it["text"] for it in found)


@pytest.mark.parametrize(
    "server, client",
    [
        ("rping -s -V -C 20", "rping -c -V -C 20 -a g0"),
        ("rdma_server", "rdma_client -s g0"),
        ("ucmatose", "ucmatose -s g0"),
    ],
)
def test_no_false_alarm_on_rdma_cm(sanitized, server, client):
    sanitized.client_server(server, client)
    assert not (found := sanitized.misuses()), "\n".join(it["text"] for it in found)


STACKS = [
    (stacks.test_ucx_perftest, "tag_bw"),
    (stacks.test_open_mpi_over_ucx, "rc_verbs,ud_verbs"),
    (stacks.test_libfabric, "msg"),
    (stacks.test_libfabric, "rdm"),
    (stacks.test_libfabric, "dgram"),
    pytest.param(stacks.test_ucx_perftest, "put_bw", marks=pytest.mark.slow),
    pytest.param(stacks.test_ucx_perftest, "am_bw", marks=pytest.mark.slow),
    pytest.param(stacks.test_open_mpi_over_ucx, None, marks=pytest.mark.slow),
    pytest.param(stacks.test_open_mpi_over_ucx, "ud_verbs", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("stack, choice", STACKS)
def test_no_false_alarm_on_middleware(sanitized, stack, choice):
    stack(sanitized, choice)
    assert not (found := sanitized.misuses()), "\n".join(it["text"] for it in found)


def test_no_false_alarm_on_nvme(sanitized):
    target = kernel_users.recipe(sanitized, "start the NVMe target", "stop the NVMe target")
    with target, kernel_users.nvme_host(sanitized):
        kernel_users.verify(sanitized, "/dev/nvme0n1")
    assert not (found := sanitized.misuses()), "\n".join(it["text"] for it in found)


@pytest.mark.slow
@pytest.mark.parametrize("stack", [kernel_users.test_nfs, kernel_users.test_srp])
def test_no_false_alarm_on_other_storage(sanitized, stack):
    stack(sanitized)
    assert not (found := sanitized.misuses()), "\n".join(it["text"] for it in found)


@pytest.mark.slow
def test_no_false_alarm_on_management_datagrams_or_ipoib(start_lab):
    with start_lab(link_layer="infiniband", packages=pair_packages(), sanitize=True) as lab:
        for mode in "datagram", "connected":
            with infiniband.ipoib_mode(lab, mode):
                lab.run("g1", "ping -c 50 -i 0.01 -s 20000 g0")
        infiniband.test_nvme(lab)
        lab.run("g1", "rmmod ib_ipoib")
        assert not (found := lab.misuses()), "\n".join(it["text"] for it in found)
