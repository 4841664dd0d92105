"""Starting real servers, and waiting for them."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time

import pytest


def require(*names):
    if missing := [name for name in names if not shutil.which(name)]:
        pytest.skip(f"not on the PATH: {', '.join(missing)}")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def until(condition, what, seconds=400):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.5)
    return value


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


class Server:
    """A program in a process group of its own. `is_ready` may raise while it is not."""

    def __init__(self, command, folder, is_ready=lambda: True):
        self._command, self._folder, self._is_ready = list(map(str, command)), folder, is_ready
        self._log = folder / f"{os.path.basename(command[0])}.out"

    def start(self):
        with self._log.open("ab") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
            self._process = subprocess.Popen(self._command, cwd=self._folder, **options)
        try:
            until(self._answers, self._command[0])
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self):
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _answers(self):
        assert self._process.poll() is None, self._log.read_text()[-2000:]
        with contextlib.suppress(Exception):
            return self._is_ready()
        return False

    __enter__ = start

    def __exit__(self, *error):
        self.kill()
