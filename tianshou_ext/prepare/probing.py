"""The probe: one stretch of random play, in one of the run's own copies of its env."""

import contextlib
import copy
import dataclasses
import math
import time
from typing import Any

import gymnasium as gym
import numpy as np

from tianshou_ext.algorithms.base.recipe import LONGEST_PROBE
from tianshou_ext.collect.episodes import Episode
from tianshou_ext.engine.global_rng import OwnGenerators, global_rng_text
from tianshou_ext.envs.results import checked_reset
from tianshou_ext.envs.several.parallel import AGENT_INFOS
from tianshou_ext.envs.several.seats import SeatEnv
from tianshou_ext.envs.vector.native import NativeEnvs
from tianshou_ext.envs.vector.portable import portable
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.deadline import Observed
from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.probe import Probe, is_cooperative
from tianshou_ext.prepare.adapting import interface_of
from tianshou_ext.prepare.environment import all_layers, batched_env, open_env
from tianshou_ext.prepare.opponents import Opponents
from tianshou_ext.prepare.problems import space_problem, wrapper_problem
from tianshou_ext.prepare.random_play import SIDE_BY_SIDE, RandomPlay
from tianshou_ext.settings.names import AUTO
from tianshou_ext.spaces.observations import space_tree, stacker
from tianshou_ext.tree import Info, Raw, leaves

PROBE_SHARE = 0.1
"""Of a run's steps, and of its `max_seconds`."""
SLOW_STEP = 1e-3
"""Seconds. A message to a subprocess and back takes about a tenth of this."""
_EPISODES = 5
_GAMES = 30
_LEAST_STEPS = 500
_MOST_FIELDS = 1024
"""A larger array, such as an image, is not searched for a clock."""


def probed(plan: Plan) -> Plan:
    """With its `probe`. That is empty if the plan has nothing left to find out, or the env cannot be trained on."""
    if plan.probe is not None:
        return plan
    opponents = Opponents(evaluating=True)
    with OwnGenerators(plan.run.seed), contextlib.closing(open_env(plan, opponents, at_once=SIDE_BY_SIDE)) as env:
        if not _has_questions(plan, env):
            return dataclasses.replace(plan, probe=Probe())
        untouched = global_rng_text()
        seed = plan.run.seed
        info = env.reset(seed)[1][0] if isinstance(env, NativeEnvs) else checked_reset(env.reset(seed=seed))[1]
        if space_problem(interface_of(plan, env), info) or wrapper_problem(all_layers(env)):
            return dataclasses.replace(plan, probe=Probe())
        plan.entry.algorithm.check_actions(env.action_space)
        may_move = "vector_env" in plan.open
        sent = _as_sent(plan) if may_move else None
        probe = _play(plan, env)
        if may_move and probe.step_seconds >= SLOW_STEP:
            probe.stays_inline = _why_inline(plan, sent, draws_globally=global_rng_text() != untouched)
    return dataclasses.replace(plan, probe=probe)


def _has_questions(plan: Plan, env: gym.Env | NativeEnvs) -> bool:
    run = plan.run
    from_recipe = plan.chosen.keys() & {"episode_length", "gamma", "waves"}
    left_open = run.finite_horizon == AUTO or (run.cooperative is None and _self_play(env)) or plan.open - {"compile"}
    return bool(from_recipe or left_open or run.limits or run.earlier_run)


def _self_play(env: gym.Env | NativeEnvs) -> SeatEnv | None:
    return next((layer for layer in all_layers(env) if isinstance(layer, SeatEnv) and layer.partners), None)


def _play(plan: Plan, env: gym.Env | NativeEnvs) -> Probe:
    """A few whole episodes if the bounds allow, and at least the start of a second."""
    run = plan.run
    probe = Probe(bounds=_field_bounds(env.observation_space))
    stack = stacker(env.observation_space)
    fields: dict[Episode, list[np.ndarray]] = {}
    observations: list[Raw] = []
    if isinstance(env, NativeEnvs):
        env.whole_infos = bool(run.limits)

    def watch(episode: Episode, obs: Raw, action: Raw, info: Info) -> None:
        parts = [part.ravel() for part in leaves(stack([obs])) if part.size <= _MOST_FIELDS]
        fields.setdefault(episode, []).append(np.concatenate([[], *parts]))
        if run.earlier_run is not None and action is not None:
            observations.append(copy.deepcopy(obs))
        if episode.length:  # What reset() gives costs nothing.
            probe.info_keys.update(info, *info.get(AGENT_INFOS, {}).values())

    game = _self_play(env)
    until = time.monotonic() + PROBE_SHARE * (run.max_seconds or math.inf)
    play = RandomPlay(env, run.seed, _most_steps(plan, env, game is not None), until)

    def play_more() -> None:
        for episode in play.episodes(None if probe.observed else run.seed, watch):
            probe.observed.append(Observed(episode, np.array(fields.pop(episode))))

    while len(probe.observed) < 2 or (play.left > 0 and not _is_enough(probe, plan, game)):
        play_more()
    if not run.is_live:  # A rare cost is worth a longer search than the other questions are.
        play.most_steps = min(LONGEST_PROBE, run.steps)
    while probe.missing_costs(run.limits) and play.left > 0:
        play_more()
    probe.observations = stack(observations) if observations else None
    probe.step_seconds = play.step_seconds
    return probe


def _most_steps(plan: Plan, env: gym.Env | NativeEnvs, is_game: bool) -> int:
    """Steps may be costly. Only where sequences, teams or self-play depend on the answer is it worth a fixed price."""
    copies = len(env) if isinstance(env, NativeEnvs) else 1
    share = min(LONGEST_PROBE, int(PROBE_SHARE * plan.run.steps) // copies)
    needed = is_game or plan.entry.algorithm.multi_agent or "sequence_length" in plan.values()
    if batched_env(env):  # Beside its thousands of copies, these few cost nothing.
        return LONGEST_PROBE
    return max(LONGEST_PROBE // copies, share) if needed and not plan.run.is_live else share


def _is_enough(probe: Probe, plan: Plan, game: SeatEnv | None) -> bool:
    if game is None:
        return len(probe.observed) >= _EPISODES and probe.steps >= min(_LEAST_STEPS, PROBE_SHARE * plan.run.steps)
    if plan.run.cooperative is None and is_cooperative(probe.episodes) is None:
        return False
    return len(probe.observed) >= _GAMES


def _field_bounds(space: gym.Space) -> np.ndarray:
    parts = [part for part in leaves(space_tree(space)) if math.prod(part.shape) <= _MOST_FIELDS]
    bounds = [_bounds(part).reshape(2, -1) for part in parts]
    return np.hstack([np.zeros((2, 0)), *bounds])


def _bounds(space: Any) -> np.ndarray:
    if isinstance(space, gym.spaces.Box):
        return np.array([space.low, space.high], np.float64)
    counts = space.n if isinstance(space, gym.spaces.Discrete) else getattr(space, "nvec", 2)
    first = np.zeros(space.shape) + getattr(space, "start", 0)
    return np.array([first, first + counts - 1])


def _why_inline(plan: Plan, sent: bytes | None, draws_globally: bool) -> str:
    """What would go wrong in another process. `sent` is `_as_sent` from before the env was played."""
    if draws_globally:
        return "it draws from a global random generator, which subprocesses would not share"
    if sent is None:
        return "it cannot be pickled"
    if plan.run.callbacks:
        return "your callbacks may share state with it"
    if plan.run.eval_envs > 1:  # Making a copy may leave a trace too. Evaluation will use this one.
        with contextlib.suppress(Exception):
            open_env(plan, Opponents()).close()
    return "" if _as_sent(plan) == sent else "it changes data that it shares with your script"


def _as_sent(plan: Plan) -> bytes | None:
    """What a subprocess would get: the env's code, with the script's data that it can reach."""
    with contextlib.suppress(UsageError):
        return portable(plan.for_env_workers())
    return None
