"""The algorithm for an env, where the user names none."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from tianshou_ext.algorithms.base.recipe import steps_for_batched
from tianshou_ext.engine.global_rng import OwnGenerators
from tianshou_ext.engine.machine import usable_cores
from tianshou_ext.envs.copies import count_extra_steps, open_copy
from tianshou_ext.envs.goals import goals_of
from tianshou_ext.envs.make import POOL, EnvSource
from tianshou_ext.envs.several.teams import is_tuple_team
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.interface import Interface
from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.table import entry_for
from tianshou_ext.prepare.adapting import holds_teams, interface_of, with_wrappers
from tianshou_ext.prepare.environment import all_layers, batched_env, open_env
from tianshou_ext.prepare.opponents import Opponents, is_contest
from tianshou_ext.prepare.probing import SLOW_STEP, probed
from tianshou_ext.prepare.speed import repays_workers
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.keywords import SETTINGS
from tianshou_ext.settings.names import AUTO, algorithms_with
from tianshou_ext.spaces.actions import ActionMap
from tianshou_ext.spaces.team import Team
from tianshou_ext.tree import Raw

_OF_THE_ENV = (
    *("env_kwargs", "wrappers", "opponents", "seed", "callbacks", "steps", "max_seconds", "demonstrations"),
    *("limits", "vector_env", "num_envs", "eval_envs", "cooperative"),
)
"""The settings that the probe depends on."""
ON_POLICY_STEP = 3e-4
"""About the seconds that PPO adds to each step of the env."""
ENOUGH_STEPS = 50_000
_ENOUGH_FOR_A_TEAM = 500_000
"""The steps from which PPO learns most small problems, for each action value."""
_COSTLY_STEP = 2e-3
"""Seconds. Beside such a step, replaying it many times adds little to the time of a run."""
_MOST_WORKERS = 8


def plan_for_env(env: EnvSource, settings: Values) -> Plan:
    """For an env that no run describes. Its agents are a team, unless they compete in turns or have opponents."""
    settings = {name: value for name, value in settings.items() if value is not None}
    plan = Plan.resolve("ppo", env, settings)
    if isinstance(env, str) and env.startswith(POOL):
        return plan
    with contextlib.closing(open_copy(env, plan.run.env_kwargs)) as bare:
        made: Any = with_wrappers(bare, plan.run.wrappers)
        if isinstance(made, gym.Env | VectorEnv):
            team = holds_teams(made) or (isinstance(made, gym.Env) and is_tuple_team(made) and _pays_several(made))
        else:
            team = not is_contest(made) and isinstance(plan.run.opponents, dict | None)
    return Plan.resolve("mappo", env, settings) if team else plan


def _pays_several(env: gym.Env) -> bool:
    env.reset(seed=0)
    count_extra_steps(1)
    return np.size(cast(Raw, env.step(env.action_space.sample())[1])) > 1


def chosen_plan(env: EnvSource, *given: Mapping[str, object], earlier: str | None = None) -> Plan:
    """`given` are the user's settings, in rising precedence. `earlier` is the algorithm of a run to start from."""
    merged = {name: value for layer in given for name, value in layer.items()}
    allowed = algorithms_with(merged)
    ours = dict[str, object](vector_env=AUTO)
    if "steps" not in merged and str(merged.get("max_seconds")).lower() not in ("none", "null"):
        ours["steps"] = AUTO
    of_the_env = [{name: layer[name] for name in _OF_THE_ENV if name in layer} for layer in (ours, *given)]
    probe = None
    ranked = [(earlier or "", "the run that it starts from used it")]
    if not earlier:
        with OwnGenerators(0):
            first = Plan.resolve("ppo", env, *of_the_env)
            of_one_learner = first.run.opponents and not any(entry_for(name).algorithm.multi_agent for name in allowed)
            settings = {name: first.given.get(name) for name in _OF_THE_ENV}
            stand_in = probed(first if of_one_learner else plan_for_env(env, settings))
            probe = stand_in.probe
            ranked = _ranked(stand_in)
    if not (fitting := [(name, why) for name, why in ranked if name in allowed]):
        odd = [name for name in merged if name not in SETTINGS[ranked[0][0]]]
        raise UsageError(f"auto would take {ranked[0][0]} for this env, which has no setting {odd[0]!r}.")
    name, why = fitting[0] if fitting[0] == ranked[0] else (fitting[0][0], "it has the settings that you gave")
    plan = dataclasses.replace(
        Plan.resolve(name, env, ours, *given), probe=probe, rivals=tuple(own for own, _ in fitting)
    )
    may_spread = plan.run.num_envs == 1 and "num_envs" not in plan.given and "vector_env" in plan.open
    if may_spread and repays_workers(plan := probed(plan)):
        plan = plan.with_run(num_envs=min(usable_cores(), _MOST_WORKERS))
    return plan.remarking(f"Auto took {name}, as {why}.")


def _ranked(plan: Plan) -> list[tuple[str, str]]:
    """The algorithms that can drive the env, best first, each with its reason."""
    assert plan.probe is not None
    team = plan.entry.algorithm.multi_agent
    seconds = plan.probe.step_seconds
    with contextlib.closing(open_env(plan, Opponents())) as env:
        interface = interface_of(plan, env)
        goals = goals_of(env.observation_space, all_layers(env))
        steps: float = plan.run.steps
        is_unbudgeted = "steps" not in plan.given
        if (batched := batched_env(env)) and is_unbudgeted:
            steps = steps_for_batched(batched.num_envs, batched.max_episode_steps)
    actions = interface.policy_spaces()[1]
    merged = dataclasses.replace(interface, one_choice=True)
    direct = ["mappo"] if team else ["ppo", "recurrent-ppo"]
    replaying = ["maddpg"] if team else ["dqn", "redq", "rnn-sac"]
    replaying = [name for name in replaying if _drives(name, merged if name == "dqn" else interface)]
    if "steps" in plan.open:
        cores = min(usable_cores(), _MOST_WORKERS) if repays_workers(plan) else 1
        steps = plan.seconds / (seconds / cores + ON_POLICY_STEP)
        budget = f"{plan.seconds:g} s at {1000 * seconds:.2g} ms a step"
    else:
        budget = f"{steps:,} steps"
    # In a given time on a fast env, PPO takes dozens of steps for each that an off-policy algorithm would.
    # Nor are a simulator's steps scarce, unless the user counts them.
    is_quick = ("steps" in plan.open or (batched and is_unbudgeted)) and seconds < SLOW_STEP
    size = spaces.flatdim(actions) if isinstance(actions, spaces.Box) and not is_quick else 1
    enough = _ENOUGH_FOR_A_TEAM if team else ENOUGH_STEPS * size
    if not replaying or replaying == ["rnn-sac"]:
        order = direct + replaying
        why = "only it takes these actions"
    elif isinstance(actions, spaces.Box) and not ActionMap(actions).bounded.all() and not batched:
        order = direct + replaying
        why = "only it reaches any value of actions that have no bounds"
    elif goals is not None:
        order = replaying + direct
        why = "the env has goals, and it also learns from those that were missed"
    elif steps < enough:
        order = replaying + direct
        why = f"{budget} are little for this env, and it learns from each step many times"
    elif seconds >= _COSTLY_STEP and "steps" not in plan.open:
        order = replaying + direct
        why = f"a step takes {1000 * seconds:.2g} ms, and it learns from each many times"
    else:
        order = direct + replaying
        why = f"{budget} are plenty for this env, and it takes the most steps a second"
    order.sort(key=lambda name: "sequence_length" in SETTINGS[name])  # No probe can tell that memory is needed.
    return [(name, f"the agents act together, {why}" if team else why) for name in order]


def _drives(name: str, interface: Interface) -> bool:
    try:
        seen, actions = interface.policy_spaces()
        entry_for(name).algorithm.check_actions(actions)
        if interface.agents:
            Team(seen, actions)
    except UsageError:
        return False
    return True
