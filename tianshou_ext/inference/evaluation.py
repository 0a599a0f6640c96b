"""Scoring a policy on seeded episodes."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from tianshou.utils.torch_utils import policy_within_training_step

from tianshou_ext.algorithms.base.policy import BasePolicy
from tianshou_ext.engine import seeding
from tianshou_ext.engine.process import torch_threads
from tianshou_ext.envs.make import EnvSource, takes_keywords
from tianshou_ext.envs.results import unpack_steps
from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.plan.environment import interface_of, open_envs
from tianshou_ext.plan.plan import Plan
from tianshou_ext.replay.buffers import check_finite
from tianshou_ext.spaces.masks import info_masks
from tianshou_ext.spaces.observations import stacker
from tianshou_ext.store.folder import Run, saved_plan
from tianshou_ext.store.policy_file import SavedPolicy
from tianshou_ext.tree import take

MAX_ENVS = 5
DURING_TRAINING, AFTER_TRAINING = 2**31, 2**31 + 1
"""Streams of episode seeds. The training envs use the streams from 0 up."""


@dataclass(frozen=True)
class Evaluation:
    """One entry per episode. For several agents, `returns` is their mean."""

    returns: np.ndarray
    lengths: np.ndarray
    agent_returns: dict[str, np.ndarray]

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std())


def scored_agents(plan: Plan, agents: list[str]) -> list[str]:
    """The agents whose mean return is the run's score."""
    choice = plan.run.scored
    if choice == "mean":
        return agents
    if chosen := [choice] if choice in agents else [agent for agent in agents if agent.startswith(choice)]:
        return chosen
    raise unknown("score", choice, ["mean", *agents], f"The agents are {', '.join(agents)}.")


def score_of(result: Evaluation, plan: Plan) -> float:
    agents = scored_agents(plan, list(result.agent_returns))
    return float(np.mean([result.agent_returns[agent] for agent in agents])) if agents else result.mean


def play(
    policy: BasePolicy,
    envs: Sequence[gym.Env],
    agents: list[str],
    episodes: int,
    seed: tuple[int, int],
    max_steps: int,
    on_step: Callable[[], None] = lambda: None,
) -> Evaluation:
    """Each episode has its own seed, from `seed` = (number, stream), so the result is repeatable."""
    stack = stacker(envs[0].observation_space)
    returns, lengths = np.zeros(episodes), np.zeros(episodes, int)
    agent_returns = np.zeros((episodes, len(agents)))
    seeds = (np.random.SeedSequence(seed).generate_state(episodes) >> 1).tolist()
    policy.eval_rng = seeding.generator(seed[0], seeding.EVALUATING)
    with policy_within_training_step(policy, False):
        for first in range(0, episodes, len(envs)):
            playing: np.ndarray = np.arange(first, min(first + len(envs), episodes))
            starts = [envs[episode - first].reset(seed=seeds[episode]) for episode in playing]
            obs, infos, state = stack([obs for obs, _ in starts]), [info for _, info in starts], None
            while len(playing):
                on_step()
                check_finite(obs, "In evaluation, the observation obs", playing - first, lengths[playing[0]])
                decision = policy.decide(obs, info_masks(infos, policy.mask_size), state)
                actions = zip(playing, policy.map_action(decision.act), strict=True)
                steps = [envs[episode - first].step(action) for episode, action in actions]
                obs, reward, terminated, truncated, infos = unpack_steps(stack, steps)
                returns[playing] += reward
                lengths[playing] += 1
                check_finite(reward, "In evaluation, the reward", playing - first, lengths[playing[0]])
                if agents:
                    agent_returns[playing] = [info["agent_returns"] for info in infos]
                go_on = np.flatnonzero(~(terminated | truncated) & (lengths[playing] < max_steps))
                playing, obs, state = playing[go_on], take(obs, go_on), take(decision.state, go_on)
                infos = [infos[row] for row in go_on]
    return Evaluation(returns, lengths, dict(zip(agents, agent_returns.T, strict=True)))


def replay_run(
    path: str | os.PathLike,
    episodes: int,
    seed: int,
    best: bool,
    env: EnvSource | None,
    watch: Callable[[gym.Env], None] | None = None,
) -> Evaluation:
    """Play a saved policy. With `watch`, one rendering env plays, and is shown to it before each step."""
    if episodes < 1 or seed < 0:
        raise UsageError(f"episodes must be at least 1 and seed at least 0, not {episodes} and {seed}.")
    plan, saved = saved_plan(Run(path), env), SavedPolicy.read(path, best)
    with contextlib.ExitStack() as stack, torch_threads(1):
        drawing = {"render_mode": "rgb_array"}
        if not (watch and takes_keywords(plan.env, **plan.run.env_kwargs | drawing)):
            drawing = {}
        envs = open_envs(stack, plan, 1 if watch else min(episodes, MAX_ENVS), **drawing)
        saved.interface.check_same(interface_of(plan, envs[0]))
        stream, agents = (seed, AFTER_TRAINING), saved.interface.agents
        on_step = (lambda: watch(envs[0])) if watch else (lambda: None)
        return play(saved.policy, envs, agents, episodes, stream, plan.run.eval_max_steps, on_step)


def evaluate(
    path: str | os.PathLike,
    *,
    episodes: int = 100,
    seed: int = 0,
    best: bool = False,
    env: EnvSource | None = None,
) -> Evaluation:
    """Score a run's final or best policy on episodes that neither trained nor selected it."""
    return replay_run(path, episodes, seed, best, env)
