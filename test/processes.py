"""Running a function in a forked child, which saves importing torch again."""

import contextlib
import multiprocessing
import os
import sys
import time
from pathlib import Path

import psutil


@contextlib.contextmanager
def child(function, log="child.log"):
    """The child leads its own process group, and writes its stderr to `log`."""

    def main():
        os.setpgid(0, 0)
        with open(log, "w", buffering=1) as sys.stderr:
            sys.exit(function())

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.join()


def finish(function):
    """(exit code, stderr)"""
    with child(function) as process:
        process.join(120)
    return process.exitcode, Path("child.log").read_text()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
