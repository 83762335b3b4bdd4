"""A lab that is up. Its guests are called "g0", "g1", ..."""

import contextlib
import itertools
import json
import os
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from . import qmp
from .process import TIMEOUT, Process, program, vrdma, wait_until

# For what may have to build the image, or to boot.
LAB_TIMEOUT = 1200.0

Json = dict[str, Any]

_lab_numbers = itertools.count()


def lab_name() -> str:
    """A name that no other lab on this host has."""
    return f"test-{os.getpid()}-{next(_lab_numbers)}"


class Lab:
    # Those that the plug-in checks after each test, and reports on when one fails.
    watched: ClassVar[list["Lab"]] = []
    # The plug-in's last look at a lab that a test has started for itself, and whether that failed.
    on_leaving: ClassVar[list[Callable[["Lab", bool], None]]] = []

    def __init__(self, name: str) -> None:
        self.name = name
        self._refresh()
        self.dir = Path(self.info["dir"])
        # What `capture` has written since the plug-in last looked.
        self.captures: list[Path] = []
        self._faults_seen = dict.fromkeys(["lab", *self.guests], 0)

    @classmethod
    @contextlib.contextmanager
    def up(cls, *args: object, **options: object) -> Iterator[Self]:
        """Starts a lab for a `with` block: `Lab.up("--verbose", guests=4, package=["qperf"])`.

        Keywords become options of `vrdma lab up`. A list repeats its option, and True is a flag.
        """
        for key, value in options.items():
            flag = f"--{key.replace('_', '-')}"
            if isinstance(value, bool):
                args += (flag,) * value
            elif isinstance(value, list | tuple):
                args += tuple(f"{flag}={each}" for each in value)
            elif value is not None:
                args += (f"{flag}={value}",)
        name = lab_name()
        vrdma("lab", "up", "--name", name, *args, timeout=LAB_TIMEOUT)
        try:
            with cls(name).watch() as lab:
                yield lab
        finally:
            vrdma("lab", "down", "--name", name, timeout=LAB_TIMEOUT)

    @contextlib.contextmanager
    def watch(self) -> Iterator[Self]:
        Lab.watched.append(self)
        has_failed = True
        try:
            yield self
            self.check()
            has_failed = False
        finally:
            Lab.watched.remove(self)
            if Lab.on_leaving:
                Lab.on_leaving[-1](self, has_failed)
            elif has_failed:
                print(self.log_tails())

    def _lab(self, command: str, *args: object) -> Process:
        __tracebackhide__ = True
        return vrdma("lab", command, "--name", self.name, *args, timeout=LAB_TIMEOUT)

    def _refresh(self) -> None:
        self.info: Json = json.loads(self._lab("info", "--json").stdout)
        self.guests: dict[str, Json] = {guest["name"]: guest for guest in self.info["guests"]}

    def start(self, guest: str, command: str, *options: str, **popen: Any) -> Process:
        """Starts a shell command. `options` are those of `vrdma lab exec`."""
        argv = [program(), "lab", "exec", "--name", self.name, *options, guest]
        return Process([*argv, "--", "sh", "-c", command], f"[{guest}] {command}", **popen)

    def run(
        self,
        guest: str,
        command: str,
        timeout: float = TIMEOUT,
        check: bool = True,
        input: str | None = None,
    ) -> Process:
        """Runs a shell command, which with `check` must end with status 0."""
        __tracebackhide__ = True
        return self.start(guest, command).wait(timeout, check, input)

    def serve(
        self, guest: str, command: str, port: int | None = None, timeout: float = TIMEOUT
    ) -> Process:
        """Starts a server, and returns once it listens, on TCP or with rdma_cm.

        Give `port` if the guest has other listeners than sshd, or the server opens several.
        """
        __tracebackhide__ = True
        server = self.start(guest, command)
        words = ["--name", self.name, f"--timeout={timeout}", f"{guest}:{port}" if port else guest]
        with Process([program(), "lab", "wait-listen", *words]) as probe:
            # A server that goes into the background ends with 0.
            with contextlib.suppress(AssertionError):
                wait_until(
                    lambda: probe.returncode is not None or server.returncode, command, timeout
                )
            if probe.returncode != 0:
                server.kill()
                raise AssertionError(f"{probe.stderr}never listened: {server}")
        return server

    def client_server(
        self,
        server: str,
        client: str,
        guests: Sequence[str] | None = None,
        port: int | None = None,
        timeout: float = TIMEOUT,
        check: bool = True,
    ) -> tuple[Process, Process]:
        """Runs `server` in the first guest and, once it listens, `client` in the second."""
        __tracebackhide__ = True
        guests = guests or list(self.guests)
        with self.serve(guests[0], server, port, timeout) as serving:
            try:
                result = self.run(guests[1], client, timeout, check)
            except AssertionError as failure:
                raise AssertionError(f"{failure}\n=== its server: {serving}") from None
            return serving.wait(timeout, check), result

    def vrdma(self, *args: object, timeout: float = TIMEOUT, check: bool = True) -> Process:
        """Runs a control command, such as `chaos 7`, against this lab's daemon."""
        __tracebackhide__ = True
        return vrdma(*args, *self._control(), timeout=timeout, check=check)

    def _control(self) -> list[str]:
        if not self.info["daemon"]:
            raise ValueError("a lab with Soft-RoCE has no daemon")
        return ["--control", self.info["daemon"]["control_socket"]]

    def status(self) -> Json:
        """As `vrdma status --json` has it."""
        return dict(json.loads(self.vrdma("status", "--json").stdout))

    def why(self) -> list[Json]:
        """The findings of `vrdma why --json`: what has failed, and then what is stuck."""
        why = json.loads(self.vrdma("why", "--json").stdout)
        return [*why["recent"], *why["stuck"]]

    @contextlib.contextmanager
    def link_down(self, guest: str, port: int = 1) -> Iterator[None]:
        """Pulls a port's cable for a `with` block."""
        self.vrdma("link", f"{guest}:{port}", "down")
        try:
            yield
        finally:
            self.vrdma("link", f"{guest}:{port}", "up", check=False)

    @contextlib.contextmanager
    def fault(self, rule: str, must_fire: bool | None = None) -> Iterator[None]:
        """Puts a rule in force for a `with` block. It must fire, unless it is left to chance."""
        __tracebackhide__ = True
        number = int(self.vrdma("fault", "add", rule).stdout)
        try:
            yield
            fault = next(each for each in self.status()["faults"] if each["id"] == number)
            if must_fire is None:
                must_fire = not fault["left_to_chance"]
            if must_fire and not fault["fired"]:
                raise AssertionError(f"{rule} never fired; it matched {fault['matched']}")
        finally:
            self.vrdma("fault", "clear", number, check=False)

    @contextlib.contextmanager
    def capture(self, *options: str) -> Iterator[Path]:
        """Captures during a `with` block, with the options of `vrdma capture`. Yields the file."""
        handle, name = tempfile.mkstemp(".pcapng", f"vrdma-{self.name}-")
        os.close(handle)
        self.captures.append(Path(name))
        with Process([program(), "capture", "-w", name, *options, *self._control()]) as writer:
            writer.wait_for("capturing")
            try:
                yield Path(name)
            finally:
                writer.popen.send_signal(signal.SIGINT)
                writer.wait()

    @contextlib.contextmanager
    def paused(self, guest: str) -> Iterator[None]:
        """Stops a guest's processors and its adapter for a `with` block."""
        self._lab("pause", guest)
        try:
            yield
        finally:
            self._lab("resume", guest)

    def kill(self, guest: str) -> None:
        """Ends a guest as a power cut would."""
        self._lab("kill", guest)

    def restart(self, target: str, *qemu_args: str) -> None:
        """Kills a guest or "daemon", if it still runs, and starts it anew."""
        self._lab("restart", target, *(f"--qemu-arg={word}" for word in qemu_args))
        self._refresh()

    def reboot(self, guest: str, hard: bool = False) -> None:
        """Reboots a guest, or with `hard` resets it, and waits until it is set up again."""
        with self.start(guest, "echo up; " + ("sleep inf" if hard else "reboot")) as witness:
            witness.wait_for("up")
            if hard:
                self.qmp(guest, "system_reset")
            witness.wait_for("was reset")
        self.run(guest, "true", timeout=LAB_TIMEOUT)

    def reset(self) -> None:
        """Brings back the processes, rules and links of the start, and empties `why`."""
        self._refresh()
        daemon = self.info["daemon"]
        is_new = bool(daemon and daemon["ended"])
        if is_new:
            self.restart("daemon")
        devices = self.status()["guests"] if daemon else []
        for name, guest in self.guests.items():
            states = {each["state"] for each in devices if each["name"].split(".")[0] == name}
            # A new daemon has no guests, and those with Soft-RoCE have lost their cable.
            is_cut_off = not states if guest["vhost_socket"] else is_new
            if guest["ended"] or "failed" in states or is_cut_off:
                self.restart(name)
            elif guest["paused"] or "paused" in states:
                self._lab("resume", name)
        if daemon:
            self.vrdma("reset")
            self._await_ports()

    def _await_ports(self) -> None:
        """A guest hears of a link's new state a moment after the daemon."""
        waits = []
        for device in self.status()["guests"]:
            guest, _, index = device["name"].partition(".")
            folder = f"/sys/class/infiniband/vrdma{index or 0}/ports"
            active = [
                f"{folder}/{port['port']}/state" for port in device["ports"] if port["active"]
            ]
            loop = f"while grep -q DOWN {' '.join(active)} /dev/null; do sleep 0.05; done"
            # IPoIB has to join its group again, unless the test has left its interface down.
            for port in device["ports"]:
                if port["active"] and "infiniband" in port:
                    carrier = f"/sys/class/net/vrdma{index or 0}p{port['port']}/carrier"
                    loop += f"; timeout 30 sh -c 'while grep -qs 0 {carrier}; do sleep 0.05; done'"
            waits.append(self.start(guest, loop + "; true", "--outside"))
        for wait in waits:
            wait.wait()

    def qmp(
        self,
        guest: str,
        command: str,
        until: Callable[[Json], bool] | None = None,
        **arguments: object,
    ) -> Any:
        """Runs a QMP command and returns its result, with `until` once an event satisfies that."""
        return qmp.execute(self.guests[guest]["qmp_socket"], command, arguments, until)

    def daemon_log(self) -> str:
        daemon = self.info["daemon"]
        return Path(daemon["log"]).read_text(errors="replace") if daemon else ""

    def console(self, guest: str) -> str:
        return Path(self.guests[guest]["console_log"]).read_text(errors="replace")

    def log_tails(self) -> str:
        """The ends of the daemon's log and of the consoles."""
        logs = {"daemon": self.daemon_log()} | {name: self.console(name) for name in self.guests}
        tails = ((name, text.splitlines()[-60:]) for name, text in logs.items())
        return "\n".join(f"[{name}] {line}" for name, lines in tails for line in lines)

    def check(self) -> None:
        """Fails on a kernel's oops or warning, a crash, or a misuse, since the last check."""
        __tracebackhide__ = True
        info = json.loads(self._lab("info", "--json").stdout)
        guests = {guest["name"]: guest["kernel_faults"] for guest in info["guests"]}
        new = []
        for name, faults in ({"lab": info["crashes"]} | guests).items():
            new += [f"{name}: {fault}" for fault in faults[self._faults_seen[name] :]]
            self._faults_seen[name] = len(faults)
        words = info["daemon"]["command_line"] if info["daemon"] else []
        may_sanitize = any(word.startswith(("--sanitize", "--config")) for word in words)
        if may_sanitize and not info["daemon"]["ended"]:
            new += [finding["text"] for finding in self.misuses()]
        if new:
            raise AssertionError("\n".join(new))

    def misuses(self) -> list[Json]:
        """Takes the sanitizer's findings, which then fail neither the test nor the lab."""
        return list(json.loads(self.vrdma("why", "--json", "--take-misuses").stdout)["recent"])
