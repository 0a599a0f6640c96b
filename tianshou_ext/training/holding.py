"""Holding a policy to its rule or logs again, for as long as it plays worse than their copy did."""

import numpy as np

from tianshou_ext.inference.intervals import mean_interval
from tianshou_ext.tree import State

_LEAST, _MOST, _TIGHTER, _LOOSER = 0.03, 0.3, 3.0, 0.7


def held(marks: State) -> float:
    """The weight below which imitation may not fade now, as a share of its first."""
    return marks.get("held", 0.0)


def note_scores(marks: State, scores: np.ndarray, is_copy: bool) -> None:
    """Of an evaluation. They all play the same episodes."""
    if is_copy:
        marks["copy_scores"] = scores.tolist()
    elif "copy_scores" in marks:
        lead = np.array([now - then for now, then in zip(scores, marks["copy_scores"], strict=False)])
        if mean_interval(lead, 0.8)[1] < 0:
            marks["held"] = min(max(_TIGHTER * held(marks), _LEAST), _MOST)
        else:
            marks["held"] = _LOOSER * held(marks) * (held(marks) > _LEAST / 10)
