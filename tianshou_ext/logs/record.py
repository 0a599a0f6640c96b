"""Logs in memory: rows in time order, in stretches within which each row follows from the one before."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from gymnasium import Space, spaces

from tianshou_ext.settings.references import SelfNamed
from tianshou_ext.spaces.by_column import Layout, with_labels
from tianshou_ext.tree import Fields, Raw

_BY_ROW = ("observations", "actions", "rewards", "costs", "episode", "step", "goes_on", "terminated")


@dataclass(frozen=True, eq=False, repr=False)
class Logs(SelfNamed):
    """What `read_logs` gives. Print it to see how the table was understood."""

    observation_space: spaces.Dict
    action_space: spaces.Dict
    reward_name: str
    cost_names: list[str]
    observations: np.ndarray
    """[row, column], like `actions` and `costs`. A choice is its index."""
    actions: np.ndarray
    rewards: np.ndarray
    costs: np.ndarray
    episode: np.ndarray
    step: np.ndarray
    """Within the episode, counting the rows that are missing."""
    goes_on: np.ndarray
    """Whether the next row shows what followed."""
    terminated: np.ndarray
    """Whether the episode ended there, before its full length."""
    episode_length: int
    gaps: int
    """Places where time is missing within an episode."""
    incomplete_rows: int
    """Those that had an empty cell, and were left out."""

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def episodes(self) -> int:
        return len(np.unique(self.episode))

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr([*self.observation_space, *self.action_space, *self.cost_names]).encode())
        for name in _BY_ROW:
            digest.update(getattr(self, name).tobytes())
        return digest.hexdigest()[:8]

    @property
    def reference(self) -> str:
        return f"<logs {self.fingerprint}>"

    def __repr__(self) -> str:
        def described(space: spaces.Dict, values: np.ndarray) -> str:
            return "; ".join(
                f"{name}, one of {part.labels}"
                if hasattr(part, "labels")
                else f"{name}, {own.min():g} to {own.max():g}"
                for (name, part), own in zip(space.items(), values.T, strict=True)
            )

        return (
            f"Logs of {len(self):,} rows in {self.episodes:,} episodes of up to {self.episode_length:,} steps, "
            f"of which {self.terminated.sum():,} ended early. They are split at {self.gaps:,} gaps in time, "
            f"and at {self.incomplete_rows:,} rows with an empty cell.\n"
            f"Observations: {described(self.observation_space, self.observations)}.\n"
            f"Actions: {described(self.action_space, self.actions)}."
        )

    def of_episodes(self, episodes: np.ndarray) -> "Logs":
        kept = np.isin(self.episode, episodes)
        return dataclasses.replace(self, **{name: getattr(self, name)[kept] for name in _BY_ROW})

    def stretches(self) -> list[slice]:
        ends = (np.flatnonzero(~self.goes_on) + 1).tolist()
        return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]

    def mean_return(self) -> float:
        """Of an episode. Each step counts by the chance of reaching it (Kaplan and Meier 1958), so gaps do no harm."""
        rows = np.bincount(self.step).clip(1)
        reached = np.cumprod(np.r_[1, 1 - np.bincount(self.step, self.terminated) / rows])[:-1]
        return float(reached @ (np.bincount(self.step, self.rewards) / rows))

    def demonstrations(self, observation_space: Space, action_space: Space, deadline: int | None) -> Iterator[Fields]:
        """In an env's spaces. A stretch's last row only shows what followed, unless nothing after it counts."""
        seen = _converter(self.observation_space, observation_space, "observation")
        taken = _converter(self.action_space, action_space, "action")
        for rows in self.stretches():
            last = rows.stop - 1
            is_over = self.terminated[last] or self.step[last] + 1 == deadline
            steps = np.arange(rows.start, rows.stop if is_over else last)
            if len(steps):
                yield {
                    "observations": list(map(seen, self.observations[np.r_[steps, last]].tolist())),
                    "actions": list(map(taken, self.actions[steps].tolist())),
                    "rewards": self.rewards[steps],
                    "terminations": (steps == last) & is_over,
                    "truncations": np.zeros(len(steps), bool),
                    "infos": dict(zip(self.cost_names, self.costs[steps].T, strict=True)),
                }


def _converter(columns: spaces.Dict, own: Space, name: str) -> Callable[[list[float]], Raw]:
    layout = Layout(columns, own, name)
    return lambda row: layout.from_columns(with_labels(columns, dict(zip(columns, row, strict=True))))
