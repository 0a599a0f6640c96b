"""A floor under the weight of imitation, for as long as the policy plays worse than its copy of the expert did."""

import numpy as np

from tianshou_ext.inference.intervals import mean_interval
from tianshou_ext.training.periodic.run_state import RunState

_LEAST = 0.03
_MOST = 0.3
_TIGHTER = 3.0
_LOOSER = 0.7


def note_scores(state: RunState, scores: np.ndarray, is_copy: bool) -> None:
    """Take in an evaluation's. All evaluations play the same episodes."""
    if is_copy:
        state.copy_scores = scores.tolist()
    elif state.copy_scores is not None:
        lead = np.array([now - then for now, then in zip(scores, state.copy_scores, strict=False)])
        if mean_interval(lead, 0.8)[1] < 0:
            state.imitation_floor = min(max(_TIGHTER * state.imitation_floor, _LEAST), _MOST)
        elif state.imitation_floor > _LEAST / 10:
            state.imitation_floor *= _LOOSER
        else:
            state.imitation_floor = 0.0
