"""Compiling a step for the CPU into a shared library, which is kept on disk for later runs."""

import contextlib
import functools
import hashlib
import importlib
import os
import platform
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import platformdirs
import torch
from torch import Tensor

from tianshou_ext.engine.global_rng import LOCK
from tianshou_ext.engine.optimizer import decompositions
from tianshou_ext.settings.declared import Values

FlatStep = Callable[[list[Tensor]], dict[str, Tensor]]
Prepared = Callable[[list[np.ndarray]], dict[str, Tensor]]
_OPTIONS: Values = {"size_asserts": False, "aot_inductor.compile_wrapper_opt_level": "O0"}


_SUFFIX = ".pyd" if sys.platform == "win32" else ".so"
_THIN, _SMALL_PRODUCT = 8, 2**16


def _thin_product(a: Tensor, b: Tensor) -> Tensor:
    """A call to BLAS costs more than a small, thin product, which as a plain sum also fuses with its neighbours."""
    if min(*a.shape, b.shape[1]) > _THIN or a.numel() * b.shape[1] > _SMALL_PRODUCT:
        return NotImplemented
    return (a.unsqueeze(2) * b).sum(1)


def _thin_affine(bias: Tensor, a: Tensor, b: Tensor, **factors: float) -> Tensor:
    product = NotImplemented if factors else _thin_product(a, b)
    return product if product is NotImplemented else product + bias


@contextlib.contextmanager
def undone(state: list[Tensor]) -> Iterator[None]:
    """Tracing and warming up really run the step. This takes their effect back."""
    saved = [tensor.detach().clone() for tensor in state]
    try:
        with torch.random.fork_rng(devices=[state[0].device] if state[0].is_cuda else []):
            yield
    finally:
        for tensor, value in zip(state, saved, strict=True):
            tensor.detach().copy_(value)


def compiled(step: FlatStep, state: list[Tensor], examples: list[np.ndarray]) -> Prepared:
    """Forward, backward and optimizer as one call. `state` is all that the step may change."""
    inputs = [torch.tensor(array) for array in examples]
    with LOCK, undone(state), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About torch's own internals.
        graph, used, names = _trace(step, state, inputs)
        arguments = [*used, *inputs]
        library = _library(graph, arguments)
    call, views = torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1).run, [x.numpy() for x in inputs]

    def run(arrays: list[np.ndarray]) -> dict[str, Tensor]:
        for view, array in zip(views, arrays, strict=True):
            view[...] = array
        return dict(zip(names, call(arguments), strict=True))

    return run


def _trace(
    step: FlatStep, state: list[Tensor], inputs: list[Tensor]
) -> tuple[torch.fx.GraphModule, list[Tensor], list[str]]:
    """The graph, the tensors that it takes before the inputs, and its outputs' names.

    torch.compile's own tracer would break the graph at the backward pass, and check guards per call.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    names: list[str] = []

    def flat(*tensors: Tensor) -> list[Tensor]:
        outputs = step(list(tensors[len(state) :]))  # It reaches `state` through its module.
        names[:] = outputs
        return list(outputs.values())

    table: dict = decompositions() | {
        torch.ops.aten.mm.default: _thin_product,
        torch.ops.aten.addmm.default: _thin_affine,
    }
    with torch.backends.mkldnn.flags(enabled=False):  # An LSTM is then unrolled into steps that can be fused.
        graph = make_fx(flat, decomposition_table=table)(*state, *inputs)
    graph.graph.eliminate_dead_code()
    _keep_contiguous(graph.graph)
    used = []
    for node, tensor in zip(graph.graph.find_nodes(op="placeholder"), state, strict=False):
        if node.users:
            used.append(tensor.detach())
        else:
            graph.graph.erase_node(node)
    # A tensor from outside `state`, such as a critic's weight while acting, would be frozen into the library.
    for node in graph.graph.find_nodes(op="get_attr"):
        used.insert(0, getattr(graph, str(node.target)).detach())
        with graph.graph.inserting_before():
            node.replace_all_uses_with(graph.graph.placeholder(f"outside_{len(used)}"))
        graph.graph.erase_node(node)
    for node in graph.graph.nodes:
        node.meta.clear()  # The backend infers shapes again, and rejects this tracer's.
    graph.graph.set_codegen(torch.fx.CodeGen())
    return torch.fx.GraphModule({}, graph.graph), used, names


def _keep_contiguous(graph: torch.fx.Graph) -> None:
    """The traced views of a contiguous convolution would fail if the backend made it channels-last."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default):
        if node.meta["val"].is_contiguous():
            users = list(node.users)
            with graph.inserting_after(node):
                pinned = graph.call_function(torch.ops.aten.contiguous.default, (node,))
            for user in users:
                user.replace_input_with(node, pinned)


@functools.cache
def _machine() -> str:
    """A library is built for one torch and one instruction set."""
    features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return repr((torch.__version__, torch.__file__, platform.platform(), platform.python_version(), features))


def _key(graph: torch.fx.GraphModule, arguments: list[Tensor]) -> str:
    """Every setting and every line of code that shapes the step shows in its graph."""
    layout = [(x.shape, x.stride(), x.dtype) for x in arguments]
    described = repr((graph.code, layout, _OPTIONS, torch.get_num_threads(), _machine()))
    return hashlib.sha256(described.encode()).hexdigest()[:32]


def _library(graph: torch.fx.GraphModule, arguments: list[Tensor]) -> Path:
    """The file is named after its own checksum too, since loading a damaged one would crash the process."""
    key = _key(graph, arguments)
    folder = Path(os.environ.get("TIANSHOU_EXT_CACHE") or platformdirs.user_cache_dir("tianshou_ext"))
    for file in folder.glob(f"{key}-*{_SUFFIX}"):
        if file.stem.endswith(_checksum(file)):
            return file
    from torch import _inductor

    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.TemporaryDirectory(dir=folder) as scratch, torch.no_grad():
        built = Path(scratch, f"step{_SUFFIX}")
        _inductor.aot_compile(graph, tuple(arguments), options=_OPTIONS | {"aot_inductor.output_path": str(built)})
        return built.replace(folder / f"{key}-{_checksum(built)}{_SUFFIX}")


def _checksum(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def has_compiler() -> bool:
    return any(map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]))
