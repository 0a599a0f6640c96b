"""Replaying a burst of steps as a CUDA graph."""

import contextlib
import gc
from collections.abc import Iterator

import torch
from torch import Tensor

from tianshou_ext.engine.compiling.compiler import Call, undone
from tianshou_ext.engine.precision import CUDA_TURN


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Freeing an earlier run's graphs would invalidate a capture, and a failed one leaves its own stream current."""
    stream = torch.cuda.current_stream()
    collecting = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        torch.cuda.set_stream(stream)
        if collecting:
            gc.enable()


def captured(call: Call, state: list[Tensor]) -> Call:
    """Record the kernels of `call` once. It reads its inputs from fixed tensors, and changes only `state`."""
    with CUDA_TURN, torch.cuda.device(state[0].device):  # Torch allows one capture at a time in a process.
        side = torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        with undone(state):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):  # Libraries allocate their workspaces in the first calls.
                    call()
            torch.cuda.current_stream().wait_stream(side)
        # Other threads may replay their own graphs meanwhile.
        with _undisturbed(), torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            outputs = call()

    def replay() -> list[Tensor]:
        graph.replay()
        return [tensor.clone() for tensor in outputs]

    return replay
