"""What a failed test has to look at: `why` as a timeline, and core files."""

import os
import re
import signal

import pytest
from pytest_vrdma import LAB_TIMEOUT, vrdma, wait_until

import manual
from harness import build

SERVER, CLIENT = "exec rping -s", "echo $$; exec stdbuf -oL rping -c -v -a g0 >/tmp/pings"


@pytest.fixture(scope="module")
def own_lab(start_lab):
    with start_lab(ports=2) as lab:
        yield lab


@pytest.fixture
def lab(own_lab):
    own_lab.reset()
    return own_lab


def connect(lab):
    """Returns the client's process ID, once `status` shows it with its QP."""
    lab.serve("g0", SERVER)
    pid = int(lab.start("g1", CLIENT).wait_for("\n").stdout)
    wait_until(lambda: re.search(rf"RTS +rping, pid {pid} ", lab.vrdma("status").stdout), "the QP")
    return pid


def await_line(lab, pattern):
    wait_until(lambda: re.search(pattern, lab.vrdma("why").stdout), pattern)


def test_a_program_that_is_stopped_goes_on_and_dies(lab):
    pid = connect(lab)
    for name, what in (
        ("STOP", "was stopped"),
        ("CONT", "went on"),
        ("USR1", "was killed by SIGUSR1"),
    ):
        lab.run("g1", f"kill -{name} {pid}")
        await_line(lab, rf"g1: rping, pid {pid}, {what} with QP \d+ connected to g0 QP \d+")
    told = [each for each in lab.why() if each["kind"] == "program" and each["guest"] == "g1"]
    assert [each["cause"] for each in told] == ["PROGRAM_STOPPED"] * 2 + ["PROGRAM_ENDED"]


@pytest.mark.parametrize(
    "command", ["rping -c -a g0 -p 7174", "udaddy -s g0"], ids=["connection", "datagrams"]
)
def test_a_port_on_which_nobody_listens(lab, command):
    assert lab.run("g1", command, check=False).returncode != 0
    [finding] = [each for each in lab.why() if each["kind"] == "connection"]
    assert "a connection to port 7174 on g0 was refused: nobody listens there" in finding["text"]
    if "rping" in command:
        assert finding["program"]["name"] == "rping"


def test_a_pause_holds_a_guest_and_its_adapter(lab):
    with lab.paused("g1"):
        assert [guest["state"] for guest in lab.status()["guests"]] == ["running", "paused"]
        assert ", paused\n" in vrdma("lab", "info", "--name", lab.name).stdout
        assert lab.run("g0", "ping -c 1 -W 1 g1", check=False).returncode == 1
    lab.run("g0", "ip neighbour flush all; ping -c 1 g1")


def test_waiting_for_a_server_ends_with_the_cause(lab):
    lab.serve("g0", "rping -s -p 9900", port=9900)
    lab.run("g1", "vrdma lab wait-listen g0:22 && vrdma lab wait-listen g0:9900")
    for words, message in (
        ("g0:99 --timeout=1", "nothing listened on port 99 of g0 in 1 s"),
        ("g2:1", "its guests are g0, g1"),
        ("g0:0", "give a port from 1 to 65535"),
        ("g0 --name=other", "--name is no option in a guest"),
    ):
        assert message in lab.run("g1", f"vrdma lab wait-listen {words}", check=False).stderr


def test_the_monitors_commands_replace_the_device_as_they_stand(lab):
    socket = lab.guests["g1"]["vhost_socket"]
    before = lab.run("g1", "cat /sys/class/net/vrdma0p1/address").stdout

    def monitor(line):
        return lab.qmp("g1", "human-monitor-command", **{"command-line": line})

    first, *rest = manual.blocks("lifecycle", "qemu")
    assert monitor(first.strip()) == ""
    wait_until(lambda: "vrdma0" not in monitor("info qtree"), "the device to go")
    removal, *additions = "".join(rest).replace("/run/vrdma/guest.sock", socket).splitlines()
    # QEMU frees a device after an RCU grace period, and no event tells of that.
    wait_until(lambda: "is busy" not in monitor(removal), "the chardev to be free")
    for line in additions:
        assert monitor(line) == "", line
    assert lab.run("g1", "lab-network; cat /sys/class/net/vrdma0p1/address").stdout == before
    lab.client_server("rping -s -C 1", "rping -c -C 1 -a g0")


def test_a_qemu_that_dies(lab):
    connect(lab)
    os.kill(lab.pid("g1"), signal.SIGKILL)
    await_line(lab, "g1: its QEMU died")
    assert "g1: gone since" in lab.vrdma("status").stdout
    wait_until(
        lambda: "g1, ended (signal: 9" in vrdma("lab", "info", "--name", lab.name).stdout, "its end"
    )
    assert (
        "`vrdma lab restart g1`"
        in vrdma("lab", "pause", "--name", lab.name, "g1", check=False).stderr
    )


def test_a_run_survives_a_guest_that_it_kills_and_keeps_a_crash(tmp_path):
    (tmp_path / "crash.c").write_text(
        "void culprit(int *nowhere) { *nowhere = 1; }\nint main(void) { culprit(0); }\n"
    )
    build("gcc -g -o 'my crash' crash.c", share=tmp_path)
    script = """vrdma barrier up; vrdma lab kill g1; vrdma barrier late
        (ulimit -c 0; ./my*); ssh g0 'kill -ABRT $$'; ./my*"""
    jobs = ["--on", "g0", script, "--on", "g1", "vrdma barrier up; sleep inf"]
    words = ["lab", "run", "--artifacts=kept", *jobs]
    run = vrdma(*words, cwd=tmp_path, timeout=LAB_TIMEOUT, check=False)
    assert run.returncode == 128 + signal.SIGSEGV, run
    assert "g1 was killed" in run.stderr and "cannot be reached: g1 has stopped" in run.stderr
    [core], [backtrace] = (
        list(tmp_path.glob(f"kept/g0.my_crash.*.{end}")) for end in ("core", "txt")
    )
    assert f"a program crashed; see kept/{backtrace.name}" in run.stderr
    assert re.search(
        r"SIGSEGV\n.* culprit .*crash.c:1.* main .*crash.c:2", backtrace.read_text(), re.S
    )
    assert list(tmp_path.glob("kept/g0.bash.*.core"))
    assert core.stat().st_mode & 0o777 == 0o600
    assert "culprit" in build(f"eu-stack --core kept/{core.name} -e my*", share=tmp_path).stdout

    words = ["lab", "run", "--artifacts=kept", "--guests=1", "--", "vrdma", "lab", "kill", "g0"]
    run = vrdma(*words, cwd=tmp_path, timeout=LAB_TIMEOUT, check=False)
    assert run.returncode == 1 and "so none has passed" in run.stderr and not core.exists()
