"""Tracing a step into one graph, and running that as a shared library on the CPU."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tianshou_ext.engine.compiling import libraries
from tianshou_ext.engine.compiling.cache import compiler_path
from tianshou_ext.engine.compiling.products import faster_products
from tianshou_ext.engine.global_rng import LOCK
from tianshou_ext.engine.kernels import decompositions

FlatStep = Callable[[list[Tensor]], list[Tensor]]
Call = Callable[[], Sequence[Tensor]]
Prepared = Callable[[list[Tensor]], Call]
"""Binds a step to the tensors that it reads its inputs from."""


@contextlib.contextmanager
def undone(state: list[Tensor]) -> Iterator[None]:
    """Restore `state` and torch's generator on exit, since tracing and warming up really run the step."""
    saved = [tensor.detach().clone() for tensor in state]
    try:
        with torch.random.fork_rng(devices=[state[0].device] if state[0].is_cuda else []):
            yield
    finally:
        for tensor, value in zip(state, saved, strict=True):
            tensor.detach().copy_(value)


def compiled(step: FlatStep, state: list[Tensor], examples: list[Tensor]) -> Prepared:
    """Forward, backward and optimizer as one call. `state` is all that the step may change."""
    inputs = [x.clone() for x in examples]
    with aside(state):
        graph, used = _trace(step, state, inputs)
        library = libraries.library(graph, [*used, *inputs])
    run = torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1).run

    def bind(tensors: list[Tensor]) -> Call:
        return functools.partial(run, [*used, *tensors])

    # Inductor draws other random numbers than the eager kernels do.
    if not any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in graph.graph.nodes):
        check_agreement(lambda: step(inputs), bind(inputs), state)
    return bind


def check_agreement(eager: Call, fast: Call, state: list[Tensor]) -> None:
    """Raise unless `fast` does what `eager` does. It rests on torch's private names, whose meaning may change.

    Rounding can flip a choice between equals, or Adam's step for a gradient near 0, so a few tensors may differ.
    """
    before = [tensor.detach().clone() for tensor in state]

    def effects(call: Call) -> tuple[list[Tensor], list[Tensor]]:
        with aside(state):
            outputs = [output.detach().clone() for output in call()]
            return outputs, [now.detach().double() - old.double() for now, old in zip(state, before, strict=True)]

    def differs(expected: Tensor, found: Tensor, floor: float) -> bool:
        return bool((expected.double() - found.double()).norm() > 0.25 * expected.double().norm() + floor)

    outputs, changes = effects(eager)
    fast_outputs, fast_changes = effects(fast)
    moved = [differs(*pair, 0.0) for pair in zip(changes, fast_changes, strict=True) if pair[0].any() or pair[1].any()]
    values = [pair for pair in zip(outputs, fast_outputs, strict=True) if pair[0].is_floating_point()]
    if 4 * sum(moved) > len(moved) or any(differs(*pair, 1e-2) for pair in values):
        raise ValueError("its result is not that of the eager step")


@contextlib.contextmanager
def aside(state: list[Tensor]) -> Iterator[None]:
    with LOCK, undone(state), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About torch's own internals.
        yield


def _trace(step: FlatStep, state: list[Tensor], inputs: list[Tensor]) -> tuple[torch.fx.GraphModule, list[Tensor]]:
    """The graph, and the tensors that it takes before the inputs.

    torch.compile's own tracer would break the graph at the backward pass, and check guards per call.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    def flat(*tensors: Tensor) -> list[Tensor]:
        return step(list(tensors[len(state) :]))  # It reaches `state` through its module.

    table = decompositions() | faster_products(fuses=True)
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
    return torch.fx.GraphModule({}, graph.graph), used


def _keep_contiguous(graph: torch.fx.Graph) -> None:
    """The traced views of a contiguous convolution would fail if the backend made it channels-last."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default):
        if node.meta["val"].is_contiguous():
            users = list(node.users)
            with graph.inserting_after(node):
                pinned = graph.call_function(torch.ops.aten.contiguous.default, (node,))
            for user in users:
                user.replace_input_with(node, pinned)


def has_compiler() -> bool:
    return compiler_path() is not None
