"""What a run does while its policy plays worse than its copy of the expert did.

An off-policy algorithm keeps a floor under its weight of imitation. PPO has none, and goes back to its best actor.
"""

import copy

import numpy as np

from tianshou_ext.algorithms.base.policy import BasePolicy
from tianshou_ext.inference.intervals import mean_interval
from tianshou_ext.training.periodic.run_state import RunState

_LEAST = 0.03
_MOST = 0.3
_TIGHTER = 3.0
_LOOSER = 0.7


def is_below_the_copy(state: RunState, scores: np.ndarray) -> bool:
    """All evaluations play the same episodes."""
    lead = np.array([now - then for now, then in zip(scores, state.copy_scores or (), strict=False)])
    return bool(len(lead)) and (mean_interval(lead, 0.8)[1] if np.ptp(lead) else lead[0]) < 0


def move_floor(state: RunState, below: bool) -> None:
    if below:
        state.imitation_floor = min(max(_TIGHTER * state.imitation_floor, _LEAST), _MOST)
    elif state.imitation_floor > _LEAST / 10:
        state.imitation_floor *= _LOOSER
    else:
        state.imitation_floor = 0.0


def keep_or_go_back(state: RunState, policy: BasePolicy, is_best: bool, below: bool) -> None:
    """The critic keeps what it has learnt, and the noise goes on, so the next try differs from the last."""
    if is_best:
        state.champion = copy.deepcopy(policy.state_dict())
    elif below and state.champion is not None:
        now = policy.state_dict(keep_vars=True)
        for name, _ in policy.named_parameters():
            now[name].data.copy_(state.champion[name])
