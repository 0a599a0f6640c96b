"""Whether the observation shows an episode's time limit. If it does, the limit ends the task.

Bootstrapping through such a limit would use the value of a state that is never trained, and the agent would save for a
day that does not come (Pardo et al. 2018). A clock that repeats, such as the hour over two days, shows none.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tianshou_ext.collect.episodes import Episode


@dataclass(frozen=True)
class Observed:
    episode: Episode
    fields: np.ndarray
    """[step, field]: each observation that was acted on, and then the last."""


def shows_deadline(played: Sequence[Observed], limit: int | None, bounds: np.ndarray) -> bool:
    """`limit` is the time limit if it is known, and `bounds` is [2, field]."""
    ended = [own for own in played if not own.episode.cut]
    timed = [own for own in ended if own.episode.truncated]
    if len(ended) > 1 and len({own.episode.length for own in ended}) == 1:
        timed = ended
    if len(timed) > 1:
        return _tells_the_last_step(timed, played) or _runs_to_one_value(timed)
    if len(played) < 2:
        return False
    first, rate = _clocks(played)
    if timed or limit is None:
        return bool(timed and rate.any())
    # Random play never reached the limit, so follow each clock there. A countdown ends at 0, and a share at 1.
    ends = np.vstack([bounds, np.zeros_like(first), np.ones_like(first), np.full_like(first, limit)])
    return bool(((np.abs(first + limit * rate - ends) <= 1.01 * np.abs(rate)).any(0) & (rate != 0)).any())


def _tells_the_last_step(timed: Sequence[Observed], played: Sequence[Observed]) -> bool:
    """Whether the fields that all these episodes share, counted back from their ends, single out the last step."""
    shortest = min(len(own.fields) for own in timed)
    aligned = np.array([own.fields[-shortest:-1] for own in timed])
    shared = (aligned == aligned[0]).all((0, 1))
    others = np.concatenate([own.fields[:-2] for own in played])[:, shared]
    return not np.isclose(others, aligned[0, -1, shared], rtol=1e-12, atol=1e-9).all(1).any()


def _runs_to_one_value(timed: Sequence[Observed]) -> bool:
    """Whether a field moves one way to the same end in all, as the share of the time does where lengths differ."""
    moves = np.concatenate([np.diff(own.fields, axis=0) for own in timed])
    ends = np.array([own.fields[-1] for own in timed])
    return bool((((moves > 0).all(0) | (moves < 0).all(0)) & (ends == ends[0]).all(0)).any())


def _clocks(played: Sequence[Observed]) -> tuple[np.ndarray, np.ndarray]:
    """Each field's first value, and its change per step if that is the same at all steps of all episodes, or else 0."""
    firsts = np.array([own.fields[0] for own in played])
    # A team's last observation lacks the agents who have left.
    courses = [own.fields[:-1] if own.episode.terminated else own.fields for own in played]
    longest = max(courses, key=len)
    rate = (longest[-1] - longest[0]) / max(len(longest) - 1, 1)
    moves = np.concatenate([np.diff(course, axis=0) for course in courses])
    steady = (np.abs(moves - rate) <= 0.01 * np.abs(rate)).all(0) & (firsts == firsts[0]).all(0)
    return firsts[0], np.where(steady & (len(moves) > 2), rate, 0.0)
