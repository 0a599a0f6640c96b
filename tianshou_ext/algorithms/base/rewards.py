"""Building the reward pipeline that an algorithm's settings ask for."""

import dataclasses
from typing import cast

from gymnasium import Space

from tianshou_ext.algorithms.base.policy import BasePolicy, TeamPolicy
from tianshou_ext.algorithms.base.settings import GoalLearning, Learning
from tianshou_ext.envs.goals import ACHIEVED, DESIRED, INTERFACE, has_goals
from tianshou_ext.errors import UsageError
from tianshou_ext.rewards.hindsight import Hindsight
from tianshou_ext.rewards.novelty import Novelty
from tianshou_ext.rewards.outside.stage import OutsideNoise
from tianshou_ext.rewards.pipeline import RewardPipeline
from tianshou_ext.rewards.popart import PopArt
from tianshou_ext.rewards.return_decomposition import ReturnDecomposition


def make_reward_pipeline(policy: BasePolicy, settings: Learning) -> RewardPipeline:
    """The pipeline for these settings. PopArt is frozen for a user's critic, whose last layer it cannot correct."""
    if settings.novelty == "auto" and policy.observation_space is None:
        settings = dataclasses.replace(settings, novelty=0.0)
    for name in ("share_late_pay", "remove_outside_noise", "novelty"):
        if getattr(settings, name) and policy.observation_space is None:
            raise UsageError(f"{name} needs the policy's observation_space.")
    agents = (len(policy.team.agents),) if isinstance(policy, TeamPolicy) else ()
    spaces = (cast(Space, policy.observation_space), policy.action_space)
    relabelled = settings.hindsight if isinstance(settings, GoalLearning) else 0.0
    return RewardPipeline(
        PopArt(settings.gamma, agents, enabled=settings.return_scaling, frozen=not policy.has_built_in_critics),
        settings.reward_clip,
        ReturnDecomposition(*spaces) if settings.share_late_pay else None,
        Novelty(settings.novelty, settings.gamma, *spaces) if settings.novelty else None,
        make_hindsight(policy, relabelled, settings.gamma) if relabelled else None,
        OutsideNoise(*spaces, agents) if settings.remove_outside_noise else None,
    )


def make_hindsight(policy: BasePolicy, share: float, gamma: float) -> Hindsight:
    if policy.observation_space is not None and not has_goals(policy.observation_space):
        raise UsageError(f"hindsight needs an env with goals: {INTERFACE}.")
    if policy.normalizer is not None:  # A goal that never varies would read as 0, whatever replaced it.
        policy.normalizer.pooled = (ACHIEVED, DESIRED)
    return Hindsight(share, gamma)
