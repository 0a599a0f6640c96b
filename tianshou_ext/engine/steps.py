"""Running steps eagerly, from a tape, compiled, or as a CUDA graph.

A step is a method that takes a tree of fixed-shape tensors and returns a dict of detached ones. All that it changes
must be a parameter or a buffer of the module that owns it, or be listed in the runner's `changes`.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_ext.engine.bursts import Feed, FlatStep, Packed, Pattern, StepFn, joined, packed
from tianshou_ext.engine.compiling.compiler import Call, Prepared, compiled, has_compiler
from tianshou_ext.engine.compiling.graphs import captured
from tianshou_ext.engine.compiling.purity import side_effect
from tianshou_ext.engine.device import CPU, on_host, prepare, send
from tianshou_ext.engine.optimizer import Optimizer
from tianshou_ext.engine.precision import Precision, products_in
from tianshou_ext.errors import warn_once
from tianshou_ext.tree import Fields, leaves, tree_map

LONGEST_UNROLLING = 24
LONGEST_BURST = 64
"""More updates than this are cut into several bursts, which bounds a graph and its inputs."""
_MOST_LAUNCHES = 32
"""Each holds memory. Once there are so many, a burst of another pattern runs update by update."""


class _Program(NamedTuple):
    flat: FlatStep
    bind: Prepared


class _Launch(NamedTuple):
    """A whole burst as one call. It gives the outputs of `flats`, in that order."""

    feed: Feed
    call: Call
    flats: list[FlatStep]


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
        self.defers = False
        """While set, a step on the CPU runs from its tape and is not built."""
        self.prepared: dict[Hashable, _Program | None] = {}
        """The builds, or on CUDA the steps that go into graphs. None where one failed."""
        self.tapes: dict[Hashable, _Program | None] = {}
        """What runs while a step is not built. None where it cannot be recorded."""
        self.reads: Any = None
        """What the steps read besides their inputs and the owner's tensors."""
        self.changes: list[Tensor] = []
        self._launches: dict[Hashable, _Launch | None] = {}
        self._device: torch.device | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return (
            StepRunner,
            (None, self.compile, self.float64),
            {name: vars(self)[name] for name in ("owner", "unrolls", "precision")},
        )

    def forget(self) -> None:
        """Drop all that was prepared. Call when a tensor that the steps read is replaced."""
        for kept in (self.prepared, self.tapes, self._launches, self.changes):
            kept.clear()
        self.reads = None
        self._device = None

    def stay_eager(self, reason: str) -> None:
        if self.compile:
            self.compile = False
            _warn(reason)

    @property
    def device(self) -> torch.device:
        if self._device is None:
            self._device = next((p.device for p in self.owner.parameters()), CPU)
        return self._device

    def narrowed(self, batch: Fields) -> Fields:
        """Its arrays or tensors in the dtypes that the steps take."""
        return {
            name: tree_map(functools.partial(prepare, wide=name in self.float64), part) for name, part in batch.items()
        }

    def tensors(self, batch: Fields) -> Fields:
        return send(self.narrowed(batch), self.device)

    def predicting(self) -> contextlib.AbstractContextManager[object]:
        """For running the networks outside a step: no gradient, and plain float32."""
        return _predicting_on_cuda() if self.device.type == "cuda" else torch.no_grad()

    def infer(self, step: StepFn, batch: Fields, eager: bool = False) -> dict[str, np.ndarray]:
        """Run a step that needs no gradient, and bring its outputs to the host."""
        if self.compile and not eager:
            key: list[Hashable] = [self.defers, step]
            parts = _flatten(batch, key, [])
            if (launch := self._launches.get(name := tuple(key))) is None and name not in self._launches:
                with self.predicting():
                    launch = self._launches[name] = self._launch(((step,),), {}, batch, packs=False)
            if launch is not None:
                launch.feed.fill(parts)
                return dict(zip(launch.flats[0].shapes, map(on_host, launch.call()), strict=True))
        with self.predicting():
            return {name: x.numpy(force=True) for name, x in step(self.tensors(batch)).items()}

    def burst(self, pattern: Pattern, each: Fields, shared: Fields) -> list[Packed]:
        """Run the steps of several updates. Update i gets slice i of `each`, and all of `shared`."""
        if self.compile:
            key: list[Hashable] = [self.defers, pattern]
            parts = _flatten(shared, key, _flatten(each, key, []))
            if (launch := self._launches.get(name := tuple(key))) is None and name not in self._launches:
                if len(self._launches) >= _MOST_LAUNCHES and len(pattern) > 1:
                    singly = (((steps,), _slice(each, slice(i, i + 1)), shared) for i, steps in enumerate(pattern))
                    return [outputs for arguments in singly for outputs in self.burst(*arguments)]
                launch = self._launches[name] = self._launch(pattern, each, shared, packs=True)
            if launch is not None:
                launch.feed.fill(parts)
                return [Packed(flat.shapes, values) for flat, values in zip(launch.flats, launch.call(), strict=True)]
        sent = send({"each": self.narrowed(each), "shared": self.narrowed(shared)}, self.device)
        with products_in(self.precision, self.device.type == "cuda"):
            batches = (_slice(sent["each"], i) | sent["shared"] for i in range(len(pattern)))
            return [packed(step(batch)) for batch, steps in zip(batches, pattern, strict=True) for step in steps]

    def _launch(self, pattern: Pattern, each: Fields, shared: Fields, packs: bool) -> _Launch | None:
        """None if these steps must run eagerly."""
        first = self.narrowed(_slice(each, (0, ...)) | shared)
        feed = Feed(leaves(first), len(pattern), self.device)
        feed.fill(leaves(each) + leaves(shared))
        structure = tree_map(lambda _: None, first)
        state = [*self.owner.parameters(), *self.owner.buffers(), *self.changes]
        programs: dict[StepFn, _Program] = {}
        with products_in(self.precision, self.device.type == "cuda"):
            for step in dict.fromkeys(step for steps in pattern for step in steps):
                key: list[Hashable] = [step.__name__]
                _flatten(first, key, [])
                if not (program := self._program(tuple(key), FlatStep(step, structure, packs), state, feed.inputs[0])):
                    return None
                programs[step] = program
            order = [(step, inputs) for steps, inputs in zip(pattern, feed.inputs, strict=True) for step in steps]
            call = _in_turn([(step, programs[step].bind(inputs)) for step, inputs in order])
            try:
                return _Launch(
                    feed, call if self.device == CPU else captured(call, state), [own.flat for own in programs.values()]
                )
            except Exception as error:
                self.compile = False
                _warn("capturing a CUDA graph failed", error)
                return None

    def _program(self, key: Hashable, flat: FlatStep, state: list[Tensor], inputs: list[Tensor]) -> _Program | None:
        """The fastest form of a step that is to be had now."""
        if key not in self.prepared and key not in self.tapes and (obstacle := self._obstacle(flat, state, inputs)):
            self.stay_eager(obstacle)
            return None
        if self.device != CPU:  # Capturing a graph takes too little time to put off.
            return self.prepared.setdefault(key, _Program(flat, lambda tensors: functools.partial(flat, tensors)))
        if not self.defers and key not in self.prepared:
            self.prepared[key] = None
            if reason := self._unbuildable():
                _warn(reason)
            else:
                with _warning_of("compiling failed"):
                    self.prepared[key] = _Program(flat, compiled(flat, state, inputs))
        if not self.prepared.get(key) and key not in self.tapes:
            self.tapes[key] = None
            with _warning_of("recording a step failed"):  # If the step is at fault, running it eagerly shows where.
                # Imported here, since it needs TorchScript, which a later torch may lack.
                from tianshou_ext.engine.compiling.tape import taped

                self.tapes[key] = _Program(flat, taped(flat, state, inputs))
        return self.prepared.get(key) or self.tapes[key]

    def _unbuildable(self) -> str:
        if self.unrolls > LONGEST_UNROLLING:
            return f"sequences of over {LONGEST_UNROLLING} steps would take many minutes to compile"
        return "" if has_compiler() else "no C++ compiler was found"

    def _obstacle(self, flat: FlatStep, state: list[Tensor], inputs: list[Tensor]) -> str:
        if any(isinstance(module, Optimizer) and not module.fused for module in self.owner.modules()):
            return "only Adam and AdamW can be compiled"
        effect = side_effect(lambda: flat(inputs), self.owner, state)
        return effect and f"a network of yours {effect} as it runs, which compiling would freeze"


def _in_turn(calls: Sequence[tuple[StepFn, Call]]) -> Call:
    """One call that makes all these, and gives each step's packed outputs end to end."""
    if len(calls) == 1:
        return calls[0][1]

    def call() -> list[Tensor]:
        outputs: dict[StepFn, list[Tensor]] = {}
        for step, one in calls:
            outputs.setdefault(step, []).extend(one())
        return [joined(own) for own in outputs.values()]

    return call


@contextlib.contextmanager
def _predicting_on_cuda() -> Iterator[None]:
    with torch.no_grad(), products_in("float32", cuda=True):
        yield


def _slice(each: Fields, index: object) -> Fields:
    return tree_map(lambda x: x[index], each)


def _flatten(tree: Fields, key: list[Hashable], parts: list[Any]) -> list[Any]:
    """Adds the tree's layout to `key` and its leaves to `parts`, which it returns."""
    for name, part in tree.items():
        if type(part) is dict:
            key.append(name)
            _flatten(part, key, parts)
        else:
            key += (name, part.shape, part.dtype)
            parts.append(part)
    return parts


@contextlib.contextmanager
def _warning_of(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _warn(failure, error)


def _warn(reason: str, error: Exception | None = None) -> None:
    details = "" if error is None else f" ({type(error).__name__}: {str(error).strip()[:300]})"
    warn_once(f"compile is on, but {reason}", f"{details}. The run goes on, more slowly.")
