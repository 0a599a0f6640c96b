"""Process-wide state that a run sets while it lasts, and puts back afterwards."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

import torch

_ECHO_SECONDS = 0.2


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def flushed_denormals() -> Iterator[None]:
    """Flush denormal floats to 0. Adam's moments for dead neurons decay into them, and they are many times slower."""
    before = (torch.tensor(1e-30) * 1e-10).item() == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(before)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects SIGINT and SIGTERM so the run can save first. The same signal again stops at once."""
    received: list[int] = []
    times: dict[int, float] = {}

    def handle(number: int, frame: object) -> None:
        # One request to stop can arrive twice: sent to the process group, and passed on by a parent.
        if time.monotonic() - times.setdefault(number, time.monotonic()) > _ECHO_SECONDS:
            raise interruption(number)
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Where there is nothing to save, SIGTERM still lets envs and workers be closed."""

    def handle(number: int, frame: object) -> None:
        raise interruption(number)

    ours = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextlib.contextmanager
def own_sigterm_handler() -> Iterator[None]:
    """Undoes the handler that a library installs in here. Ray's would outlive Ray, and exit with 15 in place of 143."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if before is not None and signal.getsignal(signal.SIGTERM) != before:
            signal.signal(signal.SIGTERM, before)


def interruption(number: int) -> BaseException:
    """What a deferred signal would have done."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
