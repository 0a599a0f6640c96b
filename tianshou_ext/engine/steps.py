"""Running a step function eagerly, compiled, or as a CUDA graph.

A step is a method that takes a tree of fixed-shape tensors and returns a dict of detached ones.
All that it changes must be a parameter or a buffer of the module that owns it.
"""

import contextlib
import functools
import os
import shutil
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_ext.engine.device import pack, prepare, send, unpack
from tianshou_ext.engine.optimizer import DECOMPOSITIONS, Optimizer
from tianshou_ext.settings import Values
from tianshou_ext.tree import Tree, leaves, named_leaves, rebuild, tree_map

StepFn = Callable[[Tree], dict[str, Tensor]]
_Prepared = Callable[[list[np.ndarray]], dict[str, Tensor]]
_INDUCTOR_OPTIONS: Values = {"cpp_wrapper": True, "size_asserts": False}
_warned: set[str] = set()
_wide = functools.partial(prepare, wide=True)


class StepRunner:
    """Runs the steps of one module, and keeps one compiled form per step and input shape."""

    def __init__(self, owner: nn.Module, compile: bool = False, wide_obs: bool = False) -> None:
        """With `wide_obs`, float64 arrays under a key that has "obs" in it keep their precision."""
        self.owner, self.compile, self.wide_obs = owner, compile, wide_obs
        self.prepared: dict[Hashable, _Prepared] = {}
        self._device: torch.device | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return StepRunner, (None, self.compile, self.wide_obs), {"owner": self.owner}

    def forget(self) -> None:
        """Call when the owner's tensors are replaced."""
        self.prepared.clear()
        self._device = None

    @property
    def device(self) -> torch.device:
        if self._device is None:
            self._device = next((p.device for p in self.owner.parameters()), torch.device("cpu"))
        return self._device

    def _arrays(self, batch: dict[str, Tree]) -> dict[str, Tree]:
        return {
            name: tree_map(_wide if self.wide_obs and "obs" in name else prepare, part) for name, part in batch.items()
        }

    def tensors(self, batch: dict[str, Tree]) -> dict[str, Tree]:
        arrays = self._arrays(batch)
        if self.device.type == "cpu":
            return tree_map(torch.from_numpy, arrays)
        return rebuild(arrays, send(leaves(arrays), self.device))

    def __call__(self, step: StepFn, batch: dict[str, Tree]) -> dict[str, Tensor]:
        if not self.compile:
            return step(self.tensors(batch))
        named = list(named_leaves(self._arrays(batch), step.__name__))
        key, arrays = tuple([(path, a.shape, a.dtype) for path, a in named]), [array for _, array in named]
        if key not in self.prepared:
            if not self._can_compile():
                self.compile = False
                return self(step, batch)
            structure = tree_map(lambda _: None, batch)
            build = _capture if self.device.type == "cuda" else _compile
            state = [*self.owner.parameters(), *self.owner.buffers()]
            self.prepared[key] = build(lambda inputs: step(rebuild(structure, inputs)), state, arrays)
        return self.prepared[key](arrays)

    def _can_compile(self) -> bool:
        modules = list(self.owner.modules())
        if any(isinstance(module, Optimizer) and not module.fused for module in modules):
            return _stay_eager("only Adam and AdamW can be compiled")
        if self.device.type == "cuda":
            return True
        if any(isinstance(module, nn.RNNBase) for module in modules):
            return _stay_eager("recurrent networks cannot be compiled on CPU")
        compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
        return any(map(shutil.which, compilers)) or _stay_eager("no C++ compiler was found")


def _stay_eager(reason: str) -> bool:
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"compile is on, but {reason}. Running eagerly.", stacklevel=2)
    return False


@contextlib.contextmanager
def _undone(state: list[Tensor]) -> Iterator[None]:
    """Tracing and warming up really run the step. This takes their effect back."""
    saved = [tensor.detach().clone() for tensor in state]
    try:
        yield
    finally:
        for tensor, value in zip(state, saved, strict=True):
            tensor.detach().copy_(value)


def _compile(
    step: Callable[[list[Tensor]], dict[str, Tensor]], state: list[Tensor], arrays: list[np.ndarray]
) -> _Prepared:
    """Trace forward, backward and optimizer into one graph, and give it to torch.compile's backend.

    torch.compile's own tracer would break the graph at the backward pass, and check guards per call.
    """
    from torch import _inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    names: list[str] = []

    def flat(*tensors: Tensor) -> list[Tensor]:
        outputs = step(list(tensors[len(state) :]))  # It reaches `state` through its module.
        names[:] = outputs
        return list(outputs.values())

    inputs = [torch.tensor(array) for array in arrays]
    with _undone(state):
        graph = make_fx(flat, decomposition_table=DECOMPOSITIONS)(*state, *inputs)
    graph.graph.eliminate_dead_code()
    used = []
    for node, tensor in zip(graph.graph.find_nodes(op="placeholder"), state, strict=False):
        if node.users:
            used.append(tensor.detach())
        else:
            graph.graph.erase_node(node)
    for node in graph.graph.nodes:
        node.meta.clear()  # The backend infers shapes again, and rejects this tracer's.
    graph.graph.set_codegen(torch.fx.CodeGen())
    graph.recompile()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About torch's own internals.
        compiled: Any = _inductor.compile(graph, [*used, *inputs], _INDUCTOR_OPTIONS)

    def run(arrays: list[np.ndarray]) -> dict[str, Tensor]:
        return dict(zip(names, compiled(*used, *map(torch.from_numpy, arrays)), strict=True))

    return run


def _capture(
    step: Callable[[list[Tensor]], dict[str, Tensor]], state: list[Tensor], arrays: list[np.ndarray]
) -> _Prepared:
    """Record the step's kernels once, reading from a fixed block that each batch is copied into."""
    device = state[0].device
    with torch.cuda.device(device):
        block = pack(arrays, pin=True).to(device)
        inputs, side, graph = unpack(block, arrays), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with _undone(state):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):  # Libraries allocate their workspaces in the first calls.
                    step(inputs)
            torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph, stream=side):
            outputs = step(inputs)

    def run(arrays: list[np.ndarray]) -> dict[str, Tensor]:
        block.copy_(pack(arrays, pin=True), non_blocking=True)
        graph.replay()
        return {name: tensor.clone() for name, tensor in outputs.items()}

    return run
