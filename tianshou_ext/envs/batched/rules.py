"""A rule for a whole simulator: from its observations, as it gives them, to the actions that it takes."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from tianshou_ext.envs.batched.env import BatchedEnv
from tianshou_ext.envs.players.player import within_bounds
from tianshou_ext.envs.players.rules import Rule, resets_of, takes_info
from tianshou_ext.errors import UsageError
from tianshou_ext.settings.references import call_problem
from tianshou_ext.spaces.infos import Infos, boxed
from tianshou_ext.spaces.observations import stacker, unbatched
from tianshou_ext.spaces.structured import is_structured, parts_of
from tianshou_ext.tree import Raw


class BatchedRule:
    """It always gets all the simulator's copies, as it would in use, so it may keep a state for each."""

    def __init__(self, rule: Rule, env: BatchedEnv, name: str, clipped: set[str]) -> None:
        self._rule = rule() if isinstance(rule, type) else rule
        self._takes_info = takes_info(self._rule)
        self._resets = resets_of(self._rule)
        reset = getattr(getattr(self._rule, "__self__", self._rule), "reset", None)
        self._reset_some: Callable[[Raw], object] | None = reset if reset and not call_problem(reset, ()) else None
        self._env = env
        self._name = name
        self._clipped = clipped

    def reset(self, ids: Sequence[int], seeds: Sequence[int | None]) -> None:
        """An evaluation counts only each copy's first episode."""
        everyone = len(ids) == self._env.num_envs
        if self._reset_some is not None:
            copies = np.arange(self._env.simulator.count) if everyone else self._env.rows[list(ids)]
            self._reset_some(self._env.simulator.as_its_own(copies))
        elif everyone:
            for reset in self._resets:
                reset()
        elif self._resets and not self._env.evaluates:
            raise UsageError(f"{self._name} has a reset(), which must take the indices of the copies that start anew.")

    def act(self, ids: np.ndarray, obs: Any, rewards: np.ndarray, infos: Infos) -> np.ndarray:
        simulator = self._env.simulator
        raw, info = simulator.raw
        with torch.no_grad():
            given = self._rule(copy.deepcopy(raw), *([info] if self._takes_info else []))
        space = simulator.action_space
        try:
            actions = self._legal(simulator.from_rule(given), space)
        except (TypeError, ValueError, LookupError) as error:
            raise UsageError(f"{self._name} must give an action in {space} for each copy: {error}") from None
        return boxed(unbatched(self._env.shown(actions), space, "action"))[ids]

    def _legal(self, actions: Raw, space: Any) -> Raw:
        if is_structured(space):
            parts = {key: self._legal(actions[key], part) for key, part in parts_of(space).items()}
            return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
        if np.shape(actions)[:1] != (self._env.simulator.count,):
            raise ValueError(f"it gave the shape {np.shape(actions)}.")
        array = np.asarray(stacker(space, "its action")(actions))
        return within_bounds(array, space, self._name, self._clipped) if isinstance(space, spaces.Box) else array
