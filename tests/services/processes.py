"""Starting, awaiting and stopping the processes of a test."""

import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

EXECPROOF = Path(sys.executable).with_name("execproof")


def free_ports(count):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def wait_until(condition, what, timeout=120, interval=0.1):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(interval)
    return value


class Process:
    """A program whose output goes to a file. It can be stopped and started again."""

    def __init__(self, command, log, env=None):
        self.command, self.log, self.env = [str(part) for part in command], log, env
        self.popen = None

    def start(self):
        with self.log.open("ab") as log:
            # In its own session, so that Ctrl-C reaches the command under test before its servers.
            self.popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.env,
                start_new_session=True,
            )
        return self

    @property
    def running(self):
        return self.popen is not None and self.popen.poll() is None

    def output(self):
        return self.log.read_text(errors="replace")

    def wait_until(self, condition, what, timeout=120):
        """Wait, but fail at once, with the program's last words, if it ends first."""

        def met():
            if not self.running:
                raise RuntimeError(f"{self.command[0]} ended before {what}:\n{self.output()[-4000:]}")
            return condition()

        return wait_until(met, what, timeout)

    def wait_for_port(self, port):
        def listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        self.wait_until(listening, f"port {port} opened")

    def kill(self):
        if self.popen:
            self.popen.kill()
            self.popen.wait()

    def terminate(self, timeout=60):
        """Send SIGTERM and return the exit code."""
        self.popen.terminate()
        try:
            return self.popen.wait(timeout)
        finally:
            self.kill()
