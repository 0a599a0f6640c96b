"""Replaying a step as a CUDA graph."""

import contextlib
import gc
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tianshou_ext.engine.compiling.compiler import FlatStep, Prepared, undone
from tianshou_ext.engine.device import Staging, unpack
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


def captured(step: FlatStep, state: list[Tensor], examples: list[np.ndarray]) -> Prepared:
    """Record the step's kernels once, reading from a fixed block that each batch is copied into."""
    device = state[0].device
    staging = Staging(examples)
    with CUDA_TURN, torch.cuda.device(device):  # Torch allows one capture at a time in a process.
        block = torch.empty(staging.size, dtype=torch.uint8, device=device)
        staging.send(examples, block)
        inputs = unpack(block, examples)
        side = torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        with undone(state):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):  # Libraries allocate their workspaces in the first calls.
                    step(inputs)
            torch.cuda.current_stream().wait_stream(side)
        # Other threads may replay their own graphs meanwhile.
        with _undisturbed(), torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            outputs = step(inputs)

    def run(arrays: list[np.ndarray]) -> dict[str, Tensor]:
        staging.send(arrays, block)
        graph.replay()
        return {name: tensor.clone() for name, tensor in outputs.items()}

    return run
