"""Opening a plan's envs, for training and for evaluation."""

import functools
from typing import Any, cast

import gymnasium as gym
import numpy as np

from tianshou_ext.envs.batched.env import BatchedEnv
from tianshou_ext.envs.copies import close_idle, open_copy, retire
from tianshou_ext.envs.logged import UNASKED
from tianshou_ext.envs.make import POOL, AnyEnv
from tianshou_ext.envs.several.parallel import ParallelEnvAdapter
from tianshou_ext.envs.several.seats import SEAT_INFO_KEYS, SeatEnv
from tianshou_ext.envs.vector.atari import atari_vector, has_atari_vector
from tianshou_ext.envs.vector.native import NativeEnvs
from tianshou_ext.envs.vector.run_envs import RunEnvs, make_vector_env
from tianshou_ext.envs.vector.workers import InlineWorker, Make
from tianshou_ext.envs.wrappers import layers
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.plan import Plan
from tianshou_ext.prepare.adapting import adapted, with_wrappers
from tianshou_ext.prepare.opponents import Opponents
from tianshou_ext.settings.declared import Values
from tianshou_ext.spaces.joint import AGENT_INFO_KEYS
from tianshou_ext.spaces.masks import INFO_KEYS

Envs = RunEnvs | NativeEnvs
_MADE = "_tianshou_ext_made"


def open_env(
    plan: Plan,
    opponents: Opponents,
    extra_kwargs: Values | None = None,
    plain: bool = False,
    shown: bool = False,
    leave: int = 0,
    at_once: int | None = None,
) -> gym.Env | NativeEnvs:
    """The plan's env, wrapped as its policy expects. With `plain`, observations and actions stay the env's own.

    With `shown`, a rule can look at them in that form too. `leave` is that of `open_copy`. Of a batched
    simulator, it shows only `at_once` copies.
    """
    kwargs = plan.run.env_kwargs | (extra_kwargs or {})
    if _is_pool(plan):
        kwargs = {"num_envs": plan.run.num_envs, "seed": plan.run.seed * 10_007 % 2**30} | kwargs
    made = open_copy(plan.env, kwargs, leave)
    if at_once is not None and isinstance(made, BatchedEnv):
        made = BatchedEnv(made.simulator, at_once, made.owns)
    try:
        env = adapted(plan, opponents, with_wrappers(made, plan.run.wrappers), plain, shown)
    except BaseException:
        made.close()
        raise
    vars(env)[_MADE] = (made,)  # In a tuple, so that nothing that searches an env's attributes follows it.
    return env


def as_made(env: gym.Env | NativeEnvs) -> AnyEnv:
    """Of one from `open_env`: the user's env, before any wrapper of the run's."""
    return vars(env)[_MADE][0]


def _is_pool(plan: Plan) -> bool:
    return isinstance(plan.env, str) and plan.env.startswith(POOL)


def trains_in_atari_vector(plan: Plan) -> bool:
    """Evaluations go on using single envs, whose episodes can be seeded one by one."""
    run = plan.run
    needs_single_envs = run.wrappers or run.seed_episodes or run.vector_env != "inline" or run.num_envs == 1
    return has_atari_vector(plan.env, run.env_kwargs) and not needs_single_envs


def open_training_envs(plan: Plan, opponents: Opponents, native: bool) -> Envs:
    """Copies that have been played in are left to the evaluations, so that the probe does not shape the training."""
    run = plan.run
    leave = 0 if run.holds_out else run.eval_envs
    if run.vector_env != "inline" and (run.num_envs == 1 or not leave):
        close_idle()  # They are of no use, or may hold a simulator's one licence.
    envs: Envs
    if native:
        envs = cast(NativeEnvs, open_env(plan, opponents, leave=leave))
    elif trains_in_atari_vector(plan):
        made = atari_vector(cast(str, plan.env), run.env_kwargs, run.num_envs)
        envs = cast(NativeEnvs, adapted(plan, opponents, made, plain=False))
        vars(envs)[_MADE] = (made,)
    else:
        make = functools.partial(open_env, plan.for_env_workers(), opponents, shown=run.rule is not None, leave=leave)
        keys = (*INFO_KEYS, *AGENT_INFO_KEYS, *SEAT_INFO_KEYS, *run.info_keys, *UNASKED)
        envs = make_vector_env(cast(Make, make), run.num_envs, run.vector_env, keys, run.num_envs)
    if run.eval_envs:  # A callback may change them, so the verdict must not get them.
        for env in local_envs(envs):
            retire(as_made(env))
    return envs


def open_evaluation_envs(
    plan: Plan,
    opponents: Opponents,
    most: int,
    seed: tuple[int, int],
    extra_kwargs: Values | None = None,
    plain: bool = False,
    *,
    at_once: int,
) -> Envs:
    """As many as the env allows, up to `most`. A batched simulator's cost nothing, so of those it takes `at_once`."""
    if _is_pool(plan):
        pool_seed = int(np.random.SeedSequence(seed).generate_state(1)[0] >> 2)
        extra_kwargs = {"num_envs": most, "seed": pool_seed} | (extra_kwargs or {})
    ready = [open_env(plan, opponents, extra_kwargs, plain, at_once=at_once)]
    if isinstance(ready[0], NativeEnvs):
        return ready[0]
    make = cast(Make, lambda: ready.pop() if ready else open_env(plan, opponents, extra_kwargs, plain))
    return make_vector_env(make, most, "inline", (), 1)


def batched_env(envs: object) -> BatchedEnv | None:
    return envs.batched if isinstance(envs, NativeEnvs) else None


def local_envs(envs: Envs) -> list[gym.Env | NativeEnvs]:
    """Those that live in this process."""
    if isinstance(envs, NativeEnvs):
        return [envs]
    return [worker.env for worker in envs.workers if isinstance(worker, InlineWorker)]


def check_distinct(*groups: Envs) -> None:
    cores = [_core(env) for envs in groups for env in local_envs(envs)]
    if len(set(map(id, cores))) < len(cores):
        raise UsageError("The env factory returned the same env twice. It must build a new one each time it is called.")


def _core(env: gym.Env | NativeEnvs) -> object:
    core = cast(Any, _made(env)).unwrapped
    return core.env.unwrapped if isinstance(core, ParallelEnvAdapter | SeatEnv) else core


def _made(env: gym.Env | NativeEnvs) -> object:
    return env.envs if isinstance(env, NativeEnvs) else env


def all_layers(env: gym.Env | NativeEnvs) -> list[object]:
    """Outermost first. Those of a vector's copies come after its own."""
    return [*layers(env.envs), *env.layers_of_copies()] if isinstance(env, NativeEnvs) else list(layers(env))


def stated_time_limit(env: gym.Env | NativeEnvs, inner: list[object]) -> int | None:
    limits = [layer._max_episode_steps for layer in inner if isinstance(layer, gym.wrappers.TimeLimit)]
    return min(filter(None, [*limits, env.time_limit if isinstance(env, NativeEnvs) else None]), default=None)
