"""Recording the tensor operations of a step, and replaying them in torch's C++ interpreter.

On small networks most of an eager step is Python and autograd's bookkeeping, and a replay has neither. It runs the
same kernels, unfused, so it needs no compiler and is ready in a tenth of a second.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tianshou_ext.engine.compiling.compiler import Call, FlatStep, Prepared, aside, check_agreement
from tianshou_ext.engine.compiling.products import faster_products

_TENSOR = torch._C.TensorType.get()
_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
"""In the order of the numbers that stand for them in a graph."""


class _Call(NamedTuple):
    func: Any
    arguments: list[Any]
    """One for each in its schema."""
    results: list[Any]


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._faster = faster_products(fuses=False)
        self.calls: list[_Call] = []
        """They keep their tensors, so that no other gets the same id or memory."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping it would import it, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is torch.ops.aten.lift_fresh.default:  # A literal, which the step may go on to change.
            func = torch.ops.aten.lift_fresh_copy.default
        if func in self._faster:
            with self:
                if (result := self._faster[func](*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        result = func(*args, **(kwargs or {}))
        schema = func._schema
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | (kwargs or {})
        results = [result] if len(schema.returns) == 1 else list(result or ())
        if not all(isinstance(part, Tensor | list | tuple | None) for part in results):
            raise ValueError(f"the step reads a tensor's value, in {schema.name}")
        self.calls.append(_Call(func, [given.get(each.name, each.default_value) for each in schema.arguments], results))
        return result


def _tensors(parts: Iterable[Any]) -> list[Tensor]:
    flat = (item for part in parts for item in (part if isinstance(part, list | tuple) else [part]))
    return [item for item in flat if isinstance(item, Tensor)]


def _written(call: _Call) -> list[Tensor]:
    declared = zip(call.func._schema.arguments, call.arguments, strict=True)
    return _tensors(part for each, part in declared if each.alias_info and each.alias_info.is_write)


def _is_pure(call: _Call) -> bool:
    """Batch norm changes its running statistics, though its schema does not say so."""
    draws = torch.Tag.nondeterministic_seeded in call.func.tags
    return bool(call.results) and not (_written(call) or draws or "batch_norm" in call.func.__name__)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _to_replay(calls: list[_Call], inputs: list[Tensor], outputs: list[Tensor]) -> list[_Call]:
    """Without the calls whose results are the same at every replay: views of the weights, and constants."""
    changed = {_memory(x) for call in calls for x in _written(call)} | set(map(_memory, outputs))
    varying = set(map(id, inputs))
    constant: set[int] = set()
    kept = []
    for call in calls:
        read = {id(x) for x in _tensors(call.arguments)}
        results = _tensors(call.results)
        if _is_pure(call) and read <= constant and changed.isdisjoint(map(_memory, results)):
            constant.update(map(id, results))
        elif not (call.func.is_view and varying.isdisjoint(read)):
            varying.update(id(x) for x in results if id(x) not in read)
            kept.append(call)
    return _needed(kept, outputs)


def _needed(calls: list[_Call], outputs: list[Tensor]) -> list[_Call]:
    """Without the calls that change nothing and whose results nothing reads."""
    wanted = set(map(id, outputs))
    kept = []
    for call in reversed(calls):
        if not _is_pure(call) or not wanted.isdisjoint(map(id, _tensors(call.results))):
            wanted.update(map(id, _tensors(call.arguments)))
            kept.append(call)
    return kept[::-1]


class _Graph:
    """In TorchScript's form."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self.graph: Any = torch._C.Graph()
        self._values = {id(x): self.graph.addInput() for x in inputs}

    def value(self, part: Any, kind: Any = _TENSOR) -> Any:
        """The graph's value for an argument. A tensor that no call gave, such as a weight, is held by reference."""
        if isinstance(part, Tensor):
            if id(part) not in self._values:
                self._values[id(part)] = self.graph.insertConstant(part.detach()).setType(_TENSOR)
            return self._values[id(part)]
        if isinstance(part, list | tuple) and not (part and all(isinstance(item, int) for item in part)):
            made = self._node("prim::ListConstruct", [self.value(item) for item in part], 1).output()
            return made.setType(kind.getElementType() if isinstance(kind, torch._C.OptionalType) else kind)
        if isinstance(part, torch.memory_format):
            part = _FORMATS.index(part)
        return self.graph.insertConstant(list(part) if isinstance(part, tuple) else part)

    def _node(self, name: str, inputs: list[Any], outputs: int) -> Any:
        return self.graph.insertNode(self.graph.create(name, inputs, outputs))

    def add(self, call: _Call) -> None:
        if call.func is torch.ops.aten.detach.default:  # A replay has no gradients to detach from.
            self._values[id(call.results[0])] = self.value(call.arguments[0])
            return
        schema = call.func._schema
        inputs = [self.value(part, each.type) for each, part in zip(schema.arguments, call.arguments, strict=True)]
        outputs = self._node(schema.name, inputs, len(schema.returns)).outputs()
        for part, output, declared in zip(call.results, outputs, schema.returns, strict=True):
            output.setType(declared.type)
            if isinstance(part, list | tuple):
                items = self._node("prim::ListUnpack", [output], len(part)).outputs()
                self._values |= zip(map(id, part), items, strict=True)
            elif part is not None:
                self._values[id(part)] = output


def taped(step: FlatStep, state: list[Tensor], examples: list[Tensor]) -> Prepared:
    """Forward, backward and optimizer as one call. `state` is all that the step may change."""
    inputs = [x.clone() for x in examples]
    learns = torch.is_grad_enabled()
    with aside(state), _Recorder() as recorder:
        outputs = step(inputs)
    recording = _Graph(inputs)
    for recorded in _to_replay(recorder.calls, inputs, outputs):
        recording.add(recorded)
    for tensor in outputs:
        recording.graph.registerOutput(recording.value(tensor))
    recording.graph.makeMultiOutputIntoTuple()
    function = torch._C._create_function_from_graph("step", recording.graph)

    def call(arguments: list[Tensor]) -> tuple[Tensor, ...]:
        """It sets torch's switches by hand, since their context managers take as long as a small network."""
        had_gradients = torch.is_grad_enabled()
        torch._C._set_grad_enabled(learns)  # Only then does an LSTM keep what its backward pass needs.
        optimized = torch._C._get_graph_executor_optimize(False)  # Or the rounding would change after some calls.
        try:
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return function(*arguments)
        finally:
            torch._C._set_graph_executor_optimize(optimized)
            torch._C._set_grad_enabled(had_gradients)

    def bind(tensors: list[Tensor]) -> Call:
        return functools.partial(call, tensors)

    check_agreement(lambda: step(inputs), bind(inputs), state)
    return bind
