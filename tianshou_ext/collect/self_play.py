"""Self-play: the other seats are played by the current policy, or by one of its earlier selves."""

import contextlib
import copy
from collections.abc import Iterator, Sequence

import numpy as np
from tianshou.utils.torch_utils import torch_train_mode

from tianshou_ext.collect.acting import ArrayPolicy
from tianshou_ext.collect.other_seats import OtherSeats
from tianshou_ext.collect.stepping import Starts, Stepper, restart_rows
from tianshou_ext.engine import seeding
from tianshou_ext.envs.generators import States
from tianshou_ext.envs.results import Steps
from tianshou_ext.envs.several.seats import RIVAL, SEAT
from tianshou_ext.settings.declared import Values
from tianshou_ext.spaces.masks import info_masks
from tianshou_ext.tree import Fields, Info, State, Tree, stack, take, tree_map

_CURRENT = -1
_CURRENT_SHARE = 0.5
_CURRENT_SHARE_ALL_SEATS = 0.8
"""Of the games. Where every seat is learnt from, one against the current policy gives twice the rows."""
_RANDOM_MOVES = 0.05
"""Of a rival's moves. They lead the learner into positions that its own habits would never reach."""


class SelfPlay(Stepper):
    """Shows the collector only the learner's turns. Rivals that share a policy move as one batch."""

    def __init__(
        self,
        inner: Stepper,
        policy: ArrayPolicy,
        seed: int,
        pool_size: int,
        snapshot_every: int,
        others: OtherSeats | None = None,
    ) -> None:
        self.inner = inner
        self.policy = policy
        self.count = inner.count
        self.others = others
        self.pool: list[ArrayPolicy] = []
        self._pool_size = pool_size
        self._snapshot_every = snapshot_every
        self._rng = seeding.generator(seed, seeding.RIVALS)
        self._steps = 0
        self._snapshots = 0
        self._rivals = [_CURRENT] * self.count
        self._moves: list[list[np.ndarray]] = [[] for _ in range(self.count)]
        """The rivals' moves in each episode so far, which a replay repeats."""
        self._memories: list[Fields] = [{} for _ in range(self.count)]
        self._script: list[np.ndarray] = []
        self._replaying = False

    def reset(self, ids: Sequence[int], kwargs: Sequence[Values]) -> Starts:
        share = _CURRENT_SHARE_ALL_SEATS if self.others else _CURRENT_SHARE
        for env in ids:
            current = not self.pool or self._rng.random() < share
            self._rivals[env] = _CURRENT if current else int(self._rng.integers(len(self.pool)))
            self._moves[env] = []
            self._memories[env] = {}
            if self.others:
                self.others.ended(env, {})
        return self._opened(ids, self.inner.reset(ids, kwargs))

    def _opened(self, ids: Sequence[int], starts: Starts) -> Starts:
        flags = np.zeros((2, len(ids)), bool)
        obs, _, _, _, infos = self._answered(ids, (starts[0], np.zeros(len(ids)), flags[0], flags[1], starts[1]))
        return obs, infos

    def step(self, ids: Sequence[int], actions: np.ndarray) -> Steps:
        if not self._replaying:
            self._steps += len(ids)
            if self._pool_size and self._steps >= self._snapshot_every:
                self._remember(self._snapshots % self._pool_size, self.policy.state_dict())
                self._steps = 0
                self._snapshots = self._snapshots + 1
        steps = self._answered(ids, self.inner.step(ids, actions))
        if self.others and not self._replaying:
            for row in np.flatnonzero(steps[2] | steps[3]).tolist():
                self.others.ended(ids[row], steps[4][row])
        return steps

    def _remember(self, slot: int, weights: State) -> None:
        if slot >= len(self.pool):
            self.pool.append(copy.deepcopy(self.policy))
            self.pool[-1].is_within_training_step = True  # Also when it is restored, so that it draws the same.
        self.pool[min(slot, len(self.pool) - 1)].load_state_dict(weights)

    def _answered(self, ids: Sequence[int], steps: Steps) -> Steps:
        obs, reward, terminated, truncated, infos = steps
        while rows := [row for row, info in enumerate(infos) if RIVAL in info]:
            envs = [ids[row] for row in rows]
            moves = (
                [self._script.pop(0)]
                if self._replaying
                else self._choose(envs, take(obs, rows), [infos[r] for r in rows])
            )
            seen, reward[rows], terminated[rows], truncated[rows], told = self.inner.step(envs, np.array(moves))
            restart_rows(obs, infos, None, rows, (seen, told))
        return steps

    def _choose(self, envs: list[int], obs: Tree, infos: list[Info]) -> list[np.ndarray]:
        moves: dict[int, np.ndarray] = {}
        for rival in sorted({self._rivals[env] for env in envs}):
            policy = self.policy if rival == _CURRENT else self.pool[rival]
            rows = [row for row, env in enumerate(envs) if self._rivals[env] == rival]
            seats = [(self._memories[envs[row]], infos[row][SEAT]) for row in rows]
            known = [memories.get(seat) for memories, seat in seats]
            blank = next((tree_map(np.zeros_like, state) for state in known if state is not None), None)
            state = blank and stack([state or blank for state in known])
            seen = take(obs, rows)
            told = [infos[row] for row in rows]
            with torch_train_mode(policy, False) if policy.mode_matters else contextlib.nullcontext():
                decision = policy.decide(seen, info_masks(told, policy.mask_size), state, self._rng)
            act = decision.act
            at_random = self._rng.random(len(rows)) < _RANDOM_MOVES
            others = self.others if rival == _CURRENT else None
            if at_random.any() and not (others and others.on_policy):
                act[at_random] = policy.random_actions(decision)[at_random]
            if others:
                others.moved([envs[row] for row in rows], seen, told, act, decision.record)
            for i, (row, (memories, seat), move) in enumerate(zip(rows, seats, policy.map_action(act), strict=True)):
                moves[row] = move
                memories[seat] = tree_map(np.asarray, take(decision.state, i))
                self._moves[envs[row]].append(move)
        return [moves[row] for row in range(len(envs))]

    def generators(self, env: int) -> States:
        return self.inner.generators(env)

    @contextlib.contextmanager
    def replaying(self, env: int, seeding: Values, generators: States | None) -> Iterator[Starts]:
        self._script = list(self._moves[env])
        self._replaying = True
        try:
            with self.inner.replaying(env, seeding, generators) as starts:
                yield self._opened([env], starts)
        finally:
            self._replaying = False

    def state_dict(self) -> State:
        state = {name: getattr(self, f"_{name}") for name in _SAVED}
        state["moves"] = list(map(np.array, self._moves))
        state |= {"waiting": self.others.waiting} if self.others else {}
        return state | {"rng": seeding.generator_state(self._rng), "pool": [rival.state_dict() for rival in self.pool]}

    def load_state_dict(self, state: State) -> None:
        vars(self).update({f"_{name}": state[name] for name in _SAVED}, _moves=list(map(list, state["moves"])))
        seeding.restore_generator(self._rng, state["rng"])
        if self.others:
            self.others.waiting = state["waiting"]
        for slot, weights in enumerate(state["pool"]):
            self._remember(slot, weights)


_SAVED = ("steps", "snapshots", "rivals", "memories")
