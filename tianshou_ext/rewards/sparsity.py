"""Detecting sparse rewards. A constant reward, or a pure action penalty, counts as sparse.

An event is a reward that those two do not explain, or an early termination that stops a nonzero step reward. The env is
sparse while few episodes have one.
"""

import numpy as np

from tianshou_ext.tree import State, tree_map

# It decides once it has so many episodes and the minimum of rows, or at the maximum of rows.
_EPISODES = 4
_MIN_ROWS = 250
_MAX_ROWS = 4000
_DENSE_ROWS = 0.05
# Shares of the episodes with an event: up to which the env is sparse, and from which it turns dense.
_SPARSE_RATE = 0.25
_DENSE_RATE = 0.6
_REMEMBERED_EPISODES = 30
WATCHING, SPARSE, DENSE = range(3)


def new_watch() -> State:
    return {"mode": WATCHING, "seen": {}, "open": {}, "rate": 0.0, "longest": 0}


def need(watch: State) -> float:
    """How much the env needs an exploration bonus, from 0 to 1."""
    return float(np.interp(watch["rate"], (0, _DENSE_RATE), (1, 0))) if watch["mode"] == SPARSE else 0.0


def watch_steps(watch: State, fresh: dict[str, State]) -> None:
    """Update `watch` with each sub-buffer's new steps: `act`, `rewards` by agent, `done` and `terminated`."""
    if watch["mode"] == SPARSE:
        for eventful in _episodes(watch, fresh):
            watch["rate"] += (eventful - watch["rate"]) / _REMEMBERED_EPISODES
        watch["mode"] = DENSE if watch["rate"] >= _DENSE_RATE else SPARSE
        return
    for sub_buffer, new in fresh.items():
        old = watch["seen"].get(sub_buffer)
        watch["seen"][sub_buffer] = new if old is None else tree_map(lambda *both: np.concatenate(both), old, new)
    steps = tree_map(lambda *parts: np.concatenate(parts), *watch["seen"].values())
    count = len(steps["done"])
    if count < _MIN_ROWS or count < watch.get("next", 0):
        return
    watch["next"] = 1.2 * count
    watch["effort"] = _fit_action_penalty(steps)
    if _unexplained(watch, steps).mean() > _DENSE_ROWS:
        watch |= {"mode": DENSE, "seen": {}}
    elif steps["done"].sum() >= _EPISODES or count >= _MAX_ROWS:
        watch["longest"] = max(
            int(np.diff(np.flatnonzero(np.r_[True, own["done"], True])).max()) for own in watch["seen"].values()
        )
        events = _episodes(watch, watch["seen"])
        watch["rate"] = sum(events) / max(len(events), 1)
        watch |= {"mode": SPARSE if watch["rate"] <= _SPARSE_RATE else DENSE, "seen": {}}


def _action_features(act: np.ndarray) -> np.ndarray:
    return np.hstack([np.ones((len(act), 1)), act, abs(act), act**2, np.linalg.norm(act, axis=1, keepdims=True)])


def _fit_action_penalty(steps: State) -> State:
    """Regress the usual rewards on the action. If some are positive, that is a signal: only a constant is fitted."""
    rewards = steps["rewards"]
    low, high = np.quantile(rewards, [_DENSE_ROWS / 2, 1 - _DENSE_ROWS / 2], axis=0, method="nearest")
    usual = ((rewards >= low) & (rewards <= high)).all(1) & ~steps["done"]
    features = _action_features(steps["act"][usual])
    weights = np.zeros((features.shape[1], rewards.shape[1]))
    if (low < high).any() and (high <= 0).all() and len(features) > 2 * len(weights):
        return {"weights": np.linalg.lstsq(features, rewards[usual], rcond=None)[0], "slack": 1e-3 * (high - low)}
    weights[0] = high
    return {"weights": weights, "slack": 0 * high}


def _unexplained(watch: State, steps: State) -> np.ndarray:
    penalty = watch["effort"]
    return (abs(steps["rewards"] - _action_features(steps["act"]) @ penalty["weights"]) > penalty["slack"]).any(1)


def _episodes(watch: State, fresh: dict[str, State]) -> list[bool]:
    """Whether each episode that ended had an event."""
    ended = []
    for sub_buffer, steps in fresh.items():
        length, eventful = watch["open"].get(sub_buffer, (0, False))
        stops_step_reward = steps["terminated"] & steps["rewards"].any(1)
        flags = (_unexplained(watch, steps).tolist(), stops_step_reward.tolist(), steps["done"].tolist())
        for odd, stops, done in zip(*flags, strict=True):
            length += 1
            watch["longest"] = max(watch["longest"], length)
            eventful = eventful or odd or (stops and length < watch["longest"])
            if done:
                ended.append(eventful)
                length = 0
                eventful = False
        watch["open"][sub_buffer] = [length, eventful]
    return ended
