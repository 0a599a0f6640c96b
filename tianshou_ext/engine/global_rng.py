"""Python's, NumPy's and torch's global generators. The package draws nothing from them, but users' code may.

Each run has its own states, which it puts in place for its turn. So runs in parallel threads equal runs alone.
"""

import random
import threading
from typing import Self

import numpy as np
import torch

from tianshou_ext.tree import State

LOCK = threading.RLock()
"""Held by whoever has the turn."""
_runs: list["OwnGenerators"] = []
_states: dict["OwnGenerators | None", State] = {}
"""The saved states of all but the current owner. None stands for the code outside any run."""
_in_place: "OwnGenerators | None" = None


def global_rng_state() -> State:
    """The global generators' states. Every GPU's is read, for runs in other threads, which opens no context there."""
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    return state | ({"cuda": torch.cuda.get_rng_state_all()} if torch.cuda.is_initialized() else {})


def global_rng_text() -> str:
    """A fingerprint that stays equal as long as nothing draws from a global generator."""
    state = global_rng_state()
    return repr((state["python"], state["numpy"][1].tolist(), state["numpy"][2:], state["torch"].tolist()))


def seeded_state(seed: int) -> State:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    cuda = [torch.Generator(f"cuda:{gpu}").manual_seed(seed).get_state() for gpu in gpus]
    return ({"cuda": cuda} if cuda else {}) | {
        "python": random.Random(seed).getstate(),
        "numpy": np.random.RandomState(seed).get_state(),
        "torch": torch.Generator().manual_seed(seed).get_state(),
    }


def restore_global_rng(state: State) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])


def _put_in_place(owner: "OwnGenerators | None") -> None:
    global _in_place
    if owner is not _in_place:
        _states[_in_place] = global_rng_state()
        restore_global_rng(_states.pop(owner))
        _in_place = owner


class OwnGenerators:
    """A context with its own global generators. It starts with the turn, and yields it while no user code runs."""

    def __init__(self, seed: int) -> None:
        self.has_turn = False
        self._start = seeded_state(seed)

    def __enter__(self) -> Self:
        with LOCK:
            _runs.append(self)
            _states[self] = self._start
            self.take_turn()
        return self

    def take_turn(self) -> None:
        if not self.has_turn:
            LOCK.acquire()
            self.has_turn = True
            _put_in_place(self)

    def end_turn(self) -> None:
        if self.has_turn:
            self.has_turn = False
            LOCK.release()

    def state(self) -> State:
        with LOCK:
            return global_rng_state() if _in_place is self else _states[self]

    def __exit__(self, *_: object) -> None:
        with LOCK:
            self.end_turn()
            _runs.remove(self)
            if _in_place is self:  # A run that started this one from its own code goes on with its turn.
                _put_in_place(next((run for run in reversed(_runs) if run.has_turn), None))
            del _states[self]
