"""Recording the tensor operations of a step, and replaying them in torch's C++ interpreter.

On small networks most of an eager step is Python and autograd's bookkeeping, and a replay has neither. It runs the
same kernels, unfused, so it needs no compiler and is ready in a tenth of a second.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tianshou_ext.engine.compiling.compiler import Call, FlatStep, Prepared, aside, check_agreement

_TENSOR = torch._C.TensorType.get()
_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
"""In the order of the numbers that stand for them in a graph."""


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph: Any = torch._C.Graph()
        self.arguments: list[Tensor] = []
        self._values: dict[int, tuple[Tensor, Any]] = {}
        """By a tensor's id. The tensor is kept, so that no other gets that id."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping it would import it, which takes seconds."""
        return False

    def value(self, part: Any, kind: Any = _TENSOR) -> Any:
        """The graph's value for an argument. A tensor that no operation gave, such as a weight, becomes an input."""
        if isinstance(part, Tensor):
            if id(part) not in self._values:
                self.arguments.append(part)
                self._values[id(part)] = part, self.graph.addInput()
            return self._values[id(part)][1]
        if isinstance(part, list | tuple) and not (part and all(isinstance(item, int) for item in part)):
            made = self._node("prim::ListConstruct", [self.value(item) for item in part], 1).output()
            return made.setType(kind.getElementType() if isinstance(kind, torch._C.OptionalType) else kind)
        if isinstance(part, torch.memory_format):
            part = _FORMATS.index(part)
        return self.graph.insertConstant(list(part) if isinstance(part, tuple) else part)

    def _node(self, name: str, inputs: list[Any], outputs: int) -> Any:
        return self.graph.insertNode(self.graph.create(name, inputs, outputs))

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is torch.ops.aten.lift_fresh.default:  # A literal, which the step may go on to change.
            func = torch.ops.aten.lift_fresh_copy.default
        result = func(*args, **(kwargs or {}))
        schema = func._schema
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | (kwargs or {})
        inputs = [self.value(given.get(each.name, each.default_value), each.type) for each in schema.arguments]
        outputs = self._node(schema.name, inputs, len(schema.returns)).outputs()
        parts = [result] if len(schema.returns) == 1 else result or ()
        for part, output, declared in zip(parts, outputs, schema.returns, strict=True):
            output.setType(declared.type)
            if isinstance(part, list | tuple):
                for item, value in zip(
                    part, self._node("prim::ListUnpack", [output], len(part)).outputs(), strict=True
                ):
                    self._values[id(item)] = item, value
            elif isinstance(part, Tensor):
                self._values[id(part)] = part, output
            elif part is not None:
                raise ValueError(f"the step reads a tensor's value, in {schema.name}")
        return result


def taped(step: FlatStep, state: list[Tensor], examples: list[Tensor]) -> Prepared:
    """Forward, backward and optimizer as one call. `state` is all that the step may change."""
    inputs = [x.clone() for x in examples]
    learns = torch.is_grad_enabled()
    with aside(state), _Recorder() as recorder:
        for tensor in inputs:
            recorder.value(tensor)
        outputs = step(inputs)
    graph = recorder.graph
    for tensor in outputs:
        graph.registerOutput(recorder.value(tensor))
    graph.makeMultiOutputIntoTuple()
    function = torch._C._create_function_from_graph("step", graph)
    held = [x.detach() for x in recorder.arguments[len(inputs) :]]

    def call(arguments: list[Tensor]) -> tuple[Tensor, ...]:
        with (
            torch.set_grad_enabled(learns),  # Only then does an LSTM keep what its backward pass needs.
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch.jit.optimized_execution(False),  # Or the rounding would change after some calls.
        ):
            return function(*arguments)

    def bind(tensors: list[Tensor]) -> Call:
        return functools.partial(call, [*tensors, *held])

    check_agreement(lambda: step(inputs), bind(inputs), state)
    return bind
