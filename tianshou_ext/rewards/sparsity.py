"""Telling whether an env's rewards give a learner anything to follow.

A wage that never changes does not, nor does a cost of effort, which follows from the action alone. An event is a reward
that those do not explain, or an early end that stops a wage. The env is sparse while few episodes have one.
"""

import numpy as np

from tianshou_ext.tree import State, tree_map

_EPISODES = 4
_FEWEST_ROWS = 250
_MOST_ROWS = 4000
"""It decides after so many episodes and the fewest rows, or after the most rows."""
_DENSE_ROWS = 0.05
_RARE = 0.25
_USUAL = 0.6
_REMEMBERED = 30
"""Shares of the episodes with an event: up to which the env is sparse, and from which it is no longer."""
WATCHING, SPARSE, DENSE = range(3)


def new_watch() -> State:
    return {"mode": WATCHING, "seen": {}, "open": {}, "rate": 0.0, "longest": 0}


def need(watch: State) -> float:
    """For a bonus, from 0 to 1."""
    return float(np.interp(watch["rate"], (0, _USUAL), (1, 0))) * (watch["mode"] == SPARSE)


def watch_steps(watch: State, fresh: dict[str, State]) -> None:
    """Each ring's new steps have `act`, `rewards` by agent, `done` and `terminated`."""
    if watch["mode"] == SPARSE:
        for eventful in _episodes(watch, fresh):
            watch["rate"] += (eventful - watch["rate"]) / _REMEMBERED
        watch["mode"] = DENSE if watch["rate"] >= _USUAL else SPARSE
        return
    for sub_buffer, new in fresh.items():
        old = watch["seen"].get(sub_buffer)
        watch["seen"][sub_buffer] = new if old is None else tree_map(lambda *both: np.concatenate(both), old, new)
    steps = tree_map(lambda *parts: np.concatenate(parts), *watch["seen"].values())
    count = len(steps["done"])
    if count < _FEWEST_ROWS or count < watch.get("next", 0):
        return
    watch["next"] = 1.2 * count
    watch["effort"] = _fit_effort(steps)
    if _unexplained(watch, steps).mean() > _DENSE_ROWS:
        watch |= {"mode": DENSE, "seen": {}}
    elif steps["done"].sum() >= _EPISODES or count >= _MOST_ROWS:
        watch["longest"] = max(
            int(np.diff(np.flatnonzero(np.r_[True, own["done"], True])).max()) for own in watch["seen"].values()
        )
        events = _episodes(watch, watch["seen"])
        watch["rate"] = sum(events) / max(len(events), 1)
        watch |= {"mode": SPARSE if watch["rate"] <= _RARE else DENSE, "seen": {}}


def _efforts(act: np.ndarray) -> np.ndarray:
    return np.hstack([np.ones((len(act), 1)), act, abs(act), act**2, np.linalg.norm(act, axis=1, keepdims=True)])


def _fit_effort(steps: State) -> State:
    """To the usual rewards. An action that earns something is a thing to follow, so then only a wage is fitted."""
    rewards = steps["rewards"]
    low, high = np.quantile(rewards, [_DENSE_ROWS / 2, 1 - _DENSE_ROWS / 2], axis=0, method="nearest")
    usual = ((rewards >= low) & (rewards <= high)).all(1) & ~steps["done"]
    efforts = _efforts(steps["act"][usual])
    weights = np.zeros((efforts.shape[1], rewards.shape[1]))
    if (low < high).any() and (high <= 0).all() and len(efforts) > 2 * len(weights):
        return {"weights": np.linalg.lstsq(efforts, rewards[usual], rcond=None)[0], "slack": 1e-3 * (high - low)}
    weights[0] = high
    return {"weights": weights, "slack": 0 * high}


def _unexplained(watch: State, steps: State) -> np.ndarray:
    effort = watch["effort"]
    return (abs(steps["rewards"] - _efforts(steps["act"]) @ effort["weights"]) > effort["slack"]).any(1)


def _episodes(watch: State, fresh: dict[str, State]) -> list[bool]:
    """Whether each episode that ended had an event."""
    ended = []
    for sub_buffer, steps in fresh.items():
        length, eventful = watch["open"].get(sub_buffer, (0, False))
        stops_step_reward = steps["terminated"] & steps["rewards"].any(1)
        for odd, stops, done in zip(
            *(part.tolist() for part in (_unexplained(watch, steps), stops_step_reward, steps["done"])), strict=True
        ):
            length += 1
            watch["longest"] = max(watch["longest"], length)
            eventful = eventful or odd or (stops and length < watch["longest"])
            if done:
                ended.append(eventful)
                length = 0
                eventful = False
        watch["open"][sub_buffer] = [length, eventful]
    return ended
