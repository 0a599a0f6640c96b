"""What a contest's episodes are worth as evidence, where the env replays a record."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tianshou_ext.judging.play.arena import Played
from tianshou_ext.judging.play.recurrence import distinct_rows, replays
from tianshou_ext.settings.own import RANDOM
from tianshou_ext.store.verdict_file import Finding

SEEN = "seen_in_training"
_ADVICE = (
    "An agent can learn a record by heart, so beating a rule on it proves nothing. Hold some data out, and give it as "
    "eval_env_kwargs or eval_env."
)


@dataclass(frozen=True)
class DataUse:
    seen: str = ""
    """A field whose values the first player was trained on, if there is one."""
    distinct: float = 1.0
    """What the episodes are worth, as a share of as many that do not overlap."""

    @property
    def finding(self) -> Finding | None:
        message = f"{self.seen} took the very values that it had in training, so the env replays a record. {_ADVICE}"
        return Finding(SEEN, message) if self.seen else None


def _series(played: Played, field: int) -> list[np.ndarray]:
    return [trace.fields[:, field] for trace in played.traces if len(trace.fields)]


def _is_unmoved(played: Mapping[str, Played], field: int) -> bool:
    """Whether all the players saw the same values in the same episodes, whatever they did."""
    first, *others = (_series(own, field) for own in played.values())
    pairs = [(a[: len(b)], b[: len(a)]) for other in others for a, b in zip(first, other, strict=False)]
    return bool(pairs) and all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)


def _replays_itself(series: list[np.ndarray]) -> bool:
    half = len(series) // 2
    return half > 0 and replays(np.concatenate(series[:half]), series[half:])


def data_use(played: Mapping[str, Played], names: list[str], known: np.ndarray | None, trained_here: bool) -> DataUse:
    """`known` is [row, field], from the first player's training. Without it, `trained_here` says if this is its env.

    A field that the player moves may recur because it acts as it did in training, as in a job shop. So the field must
    be one that no action moves, or else, where the env has chance, recur for the least able player too.
    """
    first = next(iter(played.values()))
    other = played.get(RANDOM, [*played.values()][-1])
    has_chance = not first.repeats
    distinct = 1.0
    for field, name in enumerate(names):
        if not ((ours := _series(first, field)) and (theirs := _series(other, field))):
            break
        if known is not None and replays(known[:, field], ours, has_chance):
            if _is_unmoved(played, field) or (has_chance and replays(known[:, field], theirs)):
                return DataUse(name)
        elif has_chance and _replays_itself(ours) and (_is_unmoved(played, field) or _replays_itself(theirs)):
            if known is None and trained_here:
                return DataUse(name)
            distinct = min(distinct, distinct_rows(ours) * len(ours) / len(first.episodes))
    return DataUse(distinct=distinct)


def finite_record(played: Played, names: list[str]) -> Finding | None:
    """For `check`. `played` are episodes of random play, each with actions of its own."""
    for field, name in enumerate(names):
        if _replays_itself(_series(played, field)):
            message = f"{name} took the very same values in different episodes, so the env replays a record. {_ADVICE}"
            return Finding(SEEN, message)
    return None
