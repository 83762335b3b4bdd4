"""The manual's commands that belong to no other topic."""

import json
import os
import re
import shutil
import signal
import sys

import pytest
from pytest_vrdma import LAB_TIMEOUT, Process, vrdma, wait_until

import manual
from harness import CHECKOUT, build

MY_TEST = CHECKOUT / "docs/examples/my-test.c"


def test_the_demo_prints_what_the_readme_shows():
    def shape(text):
        return [re.sub(r"\s\d+\.\d+", " N", line).split() for line in text.splitlines()]

    recipe = Process(["make", "--dry-run", "--silent", "demo"], cwd=CHECKOUT).wait().stdout
    demo = recipe.splitlines()[-1].removeprefix("target/release/")
    result = manual.on_host(demo, cwd=CHECKOUT).wait(LAB_TIMEOUT)
    shown = re.search(r"```\n(\[g1\].*?)```", manual.PAGES["README"], re.S)[1]
    assert shape(result.stdout + result.stderr.splitlines()[-1]) == shape(shown)


def test_the_tutorial_shows_its_program_as_it_is():
    [excerpt] = manual.blocks("tutorial", "c")
    assert excerpt in MY_TEST.read_text()


def test_the_tutorial_prints_what_it_shows(tmp_path, runtime):
    def shape(text):
        return re.sub(r"QP \d+|pid \d+|0x\w+|^ +[\d.]+ s ago", "N", text, flags=re.M)

    shutil.copy(MY_TEST, tmp_path)
    private = {"XDG_RUNTIME_DIR": str(runtime)}
    steps = manual.transcript("tutorial")
    assert steps[-1] == ("vrdma lab down", "")
    try:
        for command, shown in steps:
            step = manual.on_host(f"exec 2>&1; {command}", cwd=tmp_path, env=private)
            # The image may still have to be built, and a slow boot reports its progress.
            output = re.sub(
                r"(?m)^lab: (?!default is up).*\n", "", step.wait(LAB_TIMEOUT, False).stdout
            )
            assert shape(output) == shape(shown), step
            assert step.returncode == (1 if re.match(r"\S+: slot", shown) else 0), step
    finally:
        vrdma("lab", "down", env=os.environ | private, check=False)


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(path):
        text = re.sub(r"^```.*?^```", "", path.read_text(), flags=re.M | re.S)
        headings = re.findall(r"^#+ (.*)", text, re.M)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    folders = ".", "docs", "guest-driver-notes", "qemu-configs"
    broken = []
    for page in (page for folder in folders for page in (CHECKOUT / folder).glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken


def test_every_make_target_that_the_manual_names_exists():
    named = set(re.findall(r"(?:^|`)make (\w[\w-]*)", "\n".join(manual.PAGES.values()), re.M))
    of_other_trees = {"install", "bzImage", "check"}
    defined = set(re.findall(r"^([\w-]+):", (CHECKOUT / "Makefile").read_text(), re.M))
    assert {"demo", "test"} <= named - of_other_trees <= defined


@pytest.fixture
def lab(pair):
    yield pair
    pair.vrdma("fault", "clear")


def test_the_fault_commands(lab):
    add, show, clear = (line for line in manual.lines("faults") if line.startswith("vrdma fault"))
    number = manual.on_host(add, lab).wait().stdout.strip()
    assert f"rule {number} ({add.split()[-1]})" in manual.on_host(show, lab).wait().stdout
    manual.on_host(clear, lab).wait()
    assert json.loads(lab.vrdma("status", "--json").stdout)["faults"] == []


def test_the_client_in_python_adds_a_rule(lab, tmp_path):
    (tmp_path / "control.sock").symlink_to(lab.info["daemon"]["control_socket"])
    [program] = manual.blocks("control", "python")
    number = Process([sys.executable, "-c", program], cwd=tmp_path).wait().stdout
    [rule] = json.loads(lab.vrdma("status", "--json").stdout)["faults"]
    assert rule["id"] == int(number)


@pytest.mark.parametrize(
    "line", [line for line in manual.lines("capture") if line.startswith("vrdma capture")]
)
def test_the_capture_commands(lab, tmp_path, line):
    def captures():
        return json.loads(lab.vrdma("status", "--json").stdout)["captures"]

    capture, _, reader = line.partition(" | ")
    writer = manual.on_host(f"exec {capture} >piped", lab, cwd=tmp_path).wait_for("capturing")
    lab.client_server("rping -s -C 1", "rping -c -C 1 -a g0")
    writer.popen.send_signal(signal.SIGINT)
    writer.wait()
    wait_until(lambda: captures() == 0, "the capture to end")
    packets = manual.on_host(f"{reader or 'tshark -r out.pcapng'} <piped", cwd=tmp_path).wait()
    # No connection management comes from the QP that one example names.
    assert ("ConnectRequest" in packets.stdout) == ("qp=" not in line)


LAB_COMMANDS = {
    page: found
    # test_recipes.py runs that page.
    for page in sorted(manual.PAGES.keys() - {"recipes"})
    if (
        found := [
            line.removeprefix("target/release/")
            for line in manual.lines(page)
            if re.match(r"\S*vrdma (doctor|lab (run|build|up))", line)
            # These name other hosts. test_uplinks.py runs them in network namespaces.
            and "--uplink" not in line
        ]
    )
}

# What the examples take for the reader's own.
FILES = {
    "Makefile": "all:\ncheck:\n\t./my-test\n",
    "hello.c": """#include <infiniband/verbs.h>
        int main(void) { return !*ibv_get_device_list(NULL); }""",
}


@pytest.mark.slow
@pytest.mark.parametrize("page", LAB_COMMANDS)
def test_every_command_that_starts_a_lab(page, tmp_path, runtime):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    shutil.copy(MY_TEST, tmp_path)
    build("gcc -o my-test my-test.c -libverbs", share=tmp_path)
    private = {"XDG_RUNTIME_DIR": str(runtime)}
    for line in LAB_COMMANDS[page]:
        script = f"{line}; vrdma lab down" if " lab up" in line else line
        folder = CHECKOUT if "tests/" in line else tmp_path
        result = manual.on_host(script, cwd=folder, env=private).wait(LAB_TIMEOUT, check=False)
        if "status=remote-access" in line:
            assert result.returncode == 1 and "fault rule 1 fired" in result.stderr, result
        else:
            assert result.returncode == 0, result
