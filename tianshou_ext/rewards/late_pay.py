"""Paying each step its share of a reward that comes only at the episode's end (after Ren et al. 2022).

A ridge regression on features of the step is fitted so that its sums over the episodes match their returns.
"""

import numpy as np
from gymnasium import Space, spaces

from tianshou_ext.replay.rows import STARTS, Read, Rows
from tianshou_ext.rewards.reader import Reader
from tianshou_ext.spaces.masks import mask_size, network_space
from tianshou_ext.spaces.structured import option_counts
from tianshou_ext.tree import leaves, tree_map

_EPISODES_TO_TELL, _SHORTEST, _MOST_ROWS_TO_TELL = 12, 16, 50_000
MOST_FIELDS = 256
_MOST_PAIRED, _BENDS, _CLIP = 24, 64, 10.0
_REFIT_GROWTH = 1.05
_PENALTIES = np.logspace(-9, 1, 21)
WATCHING, SHARING, OFF = range(3)


class LatePay(Reader):
    """Watches the first episodes, and leaves the rewards alone unless they are long and all paid at their end."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        super().__init__(mode=WATCHING, wage=None, seen={}, episodes=0, fitted=0)
        self._spaces, self._mask_size = network_space(observation_space, action_space), mask_size(action_space)
        self._choices = [] if isinstance(action_space, spaces.Box) else option_counts(action_space)

    def __call__(self, rows: Rows, index: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        if self.kept["mode"] != SHARING:
            return rewards
        return (self._features(self._steps(rows, index.reshape(-1))) @ self.kept["weights"]).reshape(rewards.shape)

    def catch_up(self, rows: Rows, given: Read) -> bool:
        """Says whether the rewards have just changed their meaning."""
        kept = self.kept
        if (mode := kept["mode"]) == OFF:
            return False
        for ring, index in self.fresh(rows):
            start = rows.optional("policy", "start")
            starts = np.zeros(len(index), bool) if start is None else start[index] == STARTS
            rewards, done = given(rows, index).reshape(len(index), -1), rows.columns["done"][index]
            if mode == WATCHING and not self._could_be_late(rewards[~done]):
                return self._give_up()
            new = {"steps": self._steps(rows, index), "rewards": rewards, "starts": starts}
            if mode == SHARING:
                self._add(ring, **new)
            else:
                old = kept["seen"].get(str(ring))
                kept["seen"][str(ring)] = new if old is None else tree_map(lambda *both: np.concatenate(both), old, new)
        if mode == WATCHING:
            self._decide()
        if kept["mode"] == SHARING and kept["episodes"] >= _REFIT_GROWTH * kept["fitted"]:
            kept["weights"], kept["fitted"] = (
                ridge(kept["xx"], kept["xy"], kept["yy"], kept["episodes"]),
                kept["episodes"],
            )
            kept["weights"][0] += kept["wage"]
        return mode == WATCHING and kept["mode"] == SHARING

    def _could_be_late(self, early: np.ndarray) -> bool:
        """Before its end, an episode may pay a fixed wage."""
        if len(early) and self.kept["wage"] is None:
            self.kept["wage"] = early[0].copy()
        return bool((early == self.kept["wage"]).all())

    def _give_up(self) -> bool:
        self.kept |= {"mode": OFF, "seen": {}}
        return False

    def _decide(self) -> None:
        """A win or a loss is no sum of parts, and is left to the critic. A sum takes many different values."""
        kept, seen = self.kept, list(self.kept["seen"].values())
        count, paid = (
            sum(len(part["steps"]) for part in seen),
            [part["rewards"][part["steps"][:, -1] > 0] for part in seen],
        )
        if sum(map(len, paid)) < _EPISODES_TO_TELL:
            if count > _MOST_ROWS_TO_TELL:
                self._give_up()
            return
        times = np.unique(np.concatenate(paid), axis=0, return_counts=True)[1]
        if count < _SHORTEST * times.sum() or len(times) < 4 or 2 * times.max() > times.sum():
            self._give_up()
            return
        steps = np.concatenate([part["steps"][:, :-1] for part in seen])
        spread, rng = steps.std(0), np.random.default_rng(0)
        kept |= {"mode": SHARING, "mean": steps.mean(0), "per_spread": 1 / np.where(spread > 0, spread, np.inf)}
        kept["bends"] = rng.standard_normal((steps.shape[1], _BENDS)) / steps.shape[1] ** 0.5
        width, agents = self._features(seen[0]["steps"][:1]).shape[1], len(kept["wage"])
        kept |= {"xx": np.zeros((width, width)), "xy": np.zeros((width, agents)), "yy": np.zeros(agents), "open": {}}
        for ring, part in kept["seen"].items():
            self._add(int(ring), **part)
        kept["seen"] = {}

    def _add(self, ring: int, steps: np.ndarray, rewards: np.ndarray, starts: np.ndarray) -> None:
        """Each ring keeps the sums of its open episode. One that is reset without ending is dropped."""
        kept, done = self.kept, steps[:, -1] > 0
        both, width = np.hstack([self._features(steps), rewards - kept["wage"]]), len(kept["xx"])
        firsts = np.flatnonzero(starts | np.r_[True, done[:-1]])
        sums = np.add.reduceat(both, firsts)
        sums[0] += 0 if starts[0] else kept["open"].get(str(ring), 0)
        ended = done[np.r_[firsts[1:], len(done)] - 1]
        kept["open"][str(ring)] = sums[-1] * ~ended[-1]
        if ended.any():
            x, y = sums[ended, :width], sums[ended, width:]
            kept |= {"xx": kept["xx"] + x.T @ x, "xy": kept["xy"] + x.T @ y, "yy": kept["yy"] + (y * y).sum(0)}
            kept["episodes"] += len(x)

    def _steps(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        """A row per step: the observation, its change, the action, and whether the episode ended."""
        before, after = (self._flat(rows, key, index) for key in ("obs", "obs_next"))
        act = rows.columns["act"][index].reshape(len(index), -1)
        act = _one_hot(act, self._choices) if self._choices else act.clip(-1, 1)
        return np.hstack([before, after - before, act, rows.columns["done"][index, None]])

    def _flat(self, rows: Rows, key: str, index: np.ndarray) -> np.ndarray:
        def flat(space: Space, values: np.ndarray) -> np.ndarray:
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                return _one_hot((values - space.start).reshape(len(index), -1), option_counts(space))
            return values.reshape(len(index), -1).astype(np.float64)

        return np.hstack(leaves(tree_map(flat, self._spaces, rows.inputs(key, index, self._mask_size)[0])))

    def _features(self, steps: np.ndarray) -> np.ndarray:
        """A constant, the fields, their positive parts, products of pairs, random bends, and the last state."""
        z = ((steps[:, :-1] - self.kept["mean"]) * self.kept["per_spread"]).clip(-_CLIP, _CLIP)
        first, second = np.triu_indices(z.shape[1] if z.shape[1] <= _MOST_PAIRED else 0)
        rest = [np.maximum(z, 0), z[:, first] * z[:, second] / 2, np.maximum(z @ self.kept["bends"], 0)]
        # The factors are a prior: most of a reward is linear in what it is made of.
        return np.hstack([np.full((len(z), 1), 1.0), z, 0.3 * np.hstack(rest), steps[:, -1:], steps[:, -1:] * z])


def _one_hot(indices: np.ndarray, counts: list[int]) -> np.ndarray:
    return np.hstack([indices[:, i, None] == np.arange(count) for i, count in enumerate(counts)]).astype(np.float64)


def ridge(xx: np.ndarray, xy: np.ndarray, yy: np.ndarray, count: int) -> np.ndarray:
    """Weights from the sums of products of `count` examples. Generalised cross-validation picks the penalty."""
    strengths, axes = np.linalg.eigh(xx)
    strengths, along = strengths.clip(0)[:, None], axes.T @ xy
    penalties = (_PENALTIES * strengths.mean())[:, None, None]
    errors = yy - (along**2 * (strengths + 2 * penalties) / (strengths + penalties) ** 2).sum(1)
    unused = count - 1.4 * (strengths / (strengths + penalties)).sum(1)  # Above 1, as is usual against overfitting.
    best = np.where(unused > 0, errors.clip(0) / unused**2, np.inf).argmin(0)
    return axes @ (along / (strengths + penalties[best, 0, 0]))
