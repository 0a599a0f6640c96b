"""One seed, several independent generators."""

import contextlib
import json
from collections.abc import Iterator

import numpy as np
import torch

from tianshou_ext.engine.global_rng import LOCK
from tianshou_ext.errors import UsageError

ACTING, EVALUATING, LEARNING, RIVALS = range(4)


def resolve_seed(seed: int | None) -> int:
    """Without a seed, take one from torch's generator, so that `torch.manual_seed` decides."""
    if seed is None:
        return int(torch.randint(2**31, ()))
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise UsageError(f"seed must be a whole number of at least 0, not {seed!r}.")
    return int(seed)


def generator(seed: int, purpose: int) -> np.random.Generator:
    return np.random.default_rng([purpose, seed])


def generator_state(rng: np.random.Generator) -> str:
    return json.dumps(rng.bit_generator.state)


def restore_generator(rng: np.random.Generator, state: str) -> None:
    rng.bit_generator.state = json.loads(state)


@contextlib.contextmanager
def seeded_init(seed: int) -> Iterator[None]:
    """Networks built inside get weights from `seed`, and torch's generator is left as it was."""
    with LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
