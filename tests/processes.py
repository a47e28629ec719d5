"""Running curvoco in processes of its own."""

import contextlib
import os
import socket
import subprocess
import sys
import time

CURVOCO = [sys.executable, "-m", "curvoco"]


@contextlib.contextmanager
def started(command, **environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        list(map(str, command)), env=os.environ | environment, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(holds, process):
    deadline = time.monotonic() + 200
    while not holds():
        assert process.poll() is None, f"it ended first: {process.communicate()}"
        assert time.monotonic() < deadline
        time.sleep(0.005)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def latest_save(folder):
    return max((int(path.stem) for path in folder.glob("process-0/*.npz")), default=0)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
