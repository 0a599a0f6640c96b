"""Running a step function eagerly, from a tape, compiled, or as a CUDA graph.

A step is a method that takes a tree of fixed-shape tensors and returns a dict of detached ones.
All that it changes must be a parameter or a buffer of the module that owns it.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_ext.engine.compiling.compiler import FlatStep, Prepared, compiled, has_compiler
from tianshou_ext.engine.compiling.graphs import captured
from tianshou_ext.engine.compiling.purity import side_effect
from tianshou_ext.engine.device import prepare, send
from tianshou_ext.engine.optimizer import Optimizer
from tianshou_ext.engine.precision import Precision, products_in
from tianshou_ext.errors import warn_once
from tianshou_ext.tree import Fields, Tree, leaves, rebuild, tree_map

StepFn = Callable[[Any], dict[str, Tensor]]
"""It takes the tensors of a batch, in the batch type of its algorithm."""
LONGEST_UNROLLING = 24


class StepRunner:
    """Runs the steps of one module, and keeps one compiled form per step and input shape."""

    def __init__(self, owner: nn.Module, compile: bool = False, float64: tuple[str, ...] = ()) -> None:
        """The fields of a batch that `float64` names keep that precision. Other floats become float32."""
        self.owner = owner
        self.compile = compile
        self.float64 = float64
        self.unrolls = 0
        """How many steps an RNN is unrolled for in a training sequence."""
        self.precision: Precision = "float32"
        self.prepared: dict[Hashable, Prepared] = {}
        self.tapes: dict[Hashable, Prepared | None] = {}
        """What runs while a step is not built. None where it cannot be recorded."""
        self.defers = False
        """While set, a step on the CPU runs from its tape and is not built."""
        self._failed: set[Hashable] = set()
        self._device: torch.device | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return (
            StepRunner,
            (None, self.compile, self.float64),
            {name: vars(self)[name] for name in ("owner", "unrolls", "precision")},
        )

    def forget(self) -> None:
        """Drop the compiled steps and the tapes. Call when the owner's tensors are replaced."""
        self.prepared.clear()
        self.tapes.clear()
        self._failed.clear()
        self._device = None

    def stay_eager(self, reason: str) -> None:
        if self.compile:
            self.compile = False
            _warn(reason)

    @property
    def device(self) -> torch.device:
        if self._device is None:
            self._device = next((p.device for p in self.owner.parameters()), torch.device("cpu"))
        return self._device

    def _converted(self, batch: Fields, convert: Callable[[np.ndarray, bool], Tree]) -> Fields:
        def tree(part: Tree, wide: bool) -> Tree:
            return (
                {k: tree(v, wide) for k, v in part.items()}
                if isinstance(part, dict)
                else convert(cast(np.ndarray, part), wide)
            )

        return {name: tree(part, name in self.float64) for name, part in batch.items()}

    def tensors(self, batch: Fields) -> Fields:
        if self.device.type == "cpu":
            return self._converted(batch, lambda array, wide: torch.from_numpy(prepare(array, wide)))
        arrays = self._converted(batch, prepare)
        return rebuild(arrays, send(leaves(arrays), self.device))

    def __call__(self, step: StepFn, batch: Fields) -> dict[str, Tensor]:
        if self.compile and (result := self._ready(step, batch)) is not None:
            return result
        with products_in(self.precision, self.device.type == "cuda"):
            if self.compile:
                self._prepare(step, batch)
            if self.compile and (result := self._ready(step, batch)) is not None:
                return result
            return step(self.tensors(batch))

    def _ready(self, step: StepFn, batch: Fields) -> dict[str, Tensor] | None:
        """The step's outputs, if it has been prepared for such a batch."""
        key, arrays = _flattened(step, batch)
        if (run := self.prepared.get(key)) is None and (self.defers or key in self._failed):
            run = self.tapes.get(key)
        return None if run is None else run(arrays)

    def predicting(self) -> contextlib.AbstractContextManager[object]:
        """For running the networks outside a step: no gradient, and plain float32."""
        return _predicting_on_cuda() if self.device.type == "cuda" else torch.no_grad()

    def infer(self, step: StepFn, batch: Fields, eager: bool = False) -> dict[str, np.ndarray]:
        """Run a step that needs no gradient, and bring its outputs to the host."""
        result = None if eager or not self.compile else self._ready(step, batch)
        if result is None:
            with self.predicting():
                result = step(self.tensors(batch)) if eager else self(step, batch)
        return {name: tensor.numpy(force=True) for name, tensor in result.items()}

    def _prepare(self, step: StepFn, batch: Fields) -> None:
        key = _flattened(step, batch)[0]
        cuda = self.device.type == "cuda"
        deferred = self.defers and not cuda  # Capturing a graph takes too little time to put off.
        if key in self._failed or (deferred and key in self.tapes):
            return
        structure = tree_map(lambda _: None, batch)
        state = [*self.owner.parameters(), *self.owner.buffers()]
        if obstacle := self._obstacle(step, batch, state):
            self.stay_eager(obstacle)
            return
        job = lambda inputs: step(rebuild(structure, inputs)), state, leaves(self._converted(batch, prepare))
        if not deferred:
            self._build(key, job)
        if not (cuda or key in self.prepared or key in self.tapes):
            self.tapes[key] = None
            try:
                # Imported here, since it needs TorchScript, which a later torch may lack.
                from tianshou_ext.engine.compiling.tape import taped

                self.tapes[key] = taped(*job)
            except Exception as error:  # If the step itself is at fault, running it eagerly shows where.
                _warn("recording a step failed", error)

    def _build(self, key: Hashable, job: tuple[FlatStep, list[Tensor], list[np.ndarray]]) -> None:
        cuda = self.device.type == "cuda"
        if not cuda and (reason := self._unbuildable()):
            _warn(reason)
        else:
            try:
                self.prepared[key] = (captured if cuda else compiled)(*job)
                return
            except Exception as error:
                _warn("capturing a CUDA graph failed" if cuda else "compiling failed", error)
        self._failed.add(key)

    def _unbuildable(self) -> str:
        if self.unrolls > LONGEST_UNROLLING:
            return f"sequences of over {LONGEST_UNROLLING} steps would take many minutes to compile"
        return "" if has_compiler() else "no C++ compiler was found"

    def _obstacle(self, step: StepFn, batch: Fields, state: list[Tensor]) -> str:
        if any(isinstance(module, Optimizer) and not module.fused for module in self.owner.modules()):
            return "only Adam and AdamW can be compiled"
        effect = side_effect(lambda: step(self.tensors(batch)), self.owner, state)
        return effect and f"a network of yours {effect} as it runs, which compiling would freeze"


@contextlib.contextmanager
def _predicting_on_cuda() -> Iterator[None]:
    with torch.no_grad(), products_in("float32", cuda=True):
        yield


def _flattened(step: StepFn, batch: Fields) -> tuple[Hashable, list[np.ndarray]]:
    key: list[Hashable] = [step.__name__]
    arrays: list[np.ndarray] = []
    _flatten(batch, key, arrays)
    return tuple(key), arrays


def _flatten(tree: Fields, key: list[Hashable], arrays: list[np.ndarray]) -> None:
    for name, part in tree.items():
        if isinstance(part, dict):
            key.append(name)
            _flatten(part, key, arrays)
        else:
            key += (name, part.shape, part.dtype)
            arrays.append(part)


def _warn(reason: str, error: Exception | None = None) -> None:
    details = "" if error is None else f" ({type(error).__name__}: {str(error).strip()[:300]})"
    warn_once(f"compile is on, but {reason}", f"{details}. The run goes on, more slowly.")
