"""A run that was trained behind other wrappers sees the env through its own, and is scored as the others are."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import gymnasium as gym
from gymnasium.utils.env_checker import data_equivalence

from tianshou_ext.envs.make import AnyEnv
from tianshou_ext.envs.wrappers import with_masks_in_info
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.run import RunSettings
from tianshou_ext.prepare.adapting import with_wrappers
from tianshou_ext.prepare.random_play import RandomPlay
from tianshou_ext.settings.own import Wrapper
from tianshou_ext.settings.references import is_unnamed
from tianshou_ext.store.config_file import CONFIG, read_config
from tianshou_ext.store.folder import folder_of
from tianshou_ext.tree import Info, Raw, without_tensors

_TRIAL_STEPS = 50


def stored_wrappers(run: str) -> list[object] | None:
    """As its config.toml names them. None for a policy file that has left its folder."""
    config = Path(folder_of(run), CONFIG)
    return read_config(config).get("wrappers", []) if config.is_file() else None


def _refusal(name: str, why: str) -> UsageError:
    return UsageError(
        f"{name} was trained behind other wrappers, and {why}. To play it behind these all the same, give "
        "tianshou_ext.load(folder) in place of its folder."
    )


def check_same_wrappers(run: str, plan: Plan, name: str) -> None:
    if stored_wrappers(run) not in (None, plan.references["wrappers"]):
        raise _refusal(name, "where several agents share an env, they share its wrappers")


def wrappers_for(run: str, plan: Plan, name: str, made: AnyEnv) -> tuple[list[Wrapper], bool] | None:
    """The plan's wrappers, with the run's own for observations and actions. None if the two have the same.

    With them, whether the two also differ in the wrappers that make the task, such as a reward's or a time limit.
    Finding out takes some random steps in `made`, a copy of the env without wrappers.
    """
    labels = plan.references["wrappers"]
    own_labels = stored_wrappers(run)
    if own_labels in (None, labels):
        return None
    ours = list(plan.run.wrappers)
    theirs = list(RunSettings.converted({"wrappers": own_labels})["wrappers"])
    for i, label in enumerate(cast(list, own_labels)):
        theirs[i] = ours[labels.index(label)] if label in labels else theirs[i]
        if is_unnamed(theirs[i][0]):
            raise _refusal(name, f"{label} cannot be imported")
    shared = 0
    while shared < min(len(ours), len(theirs)) and ours[shared] is theirs[shared]:
        shared += 1
    our_views, their_views = (_views(made, stack, shared, name) for stack in (ours, theirs))
    if our_views != sorted(our_views):
        raise _refusal(
            name, "here a wrapper that makes the task lies on top of one that changes observations or actions"
        )
    our_task = [wrapper for wrapper, view in zip(ours[shared:], our_views, strict=True) if not view]
    their_task = [wrapper for wrapper, view in zip(theirs[shared:], their_views, strict=True) if not view]
    seen_through = [wrapper for wrapper, view in zip(theirs[shared:], their_views, strict=True) if view]
    return [*ours[:shared], *our_task, *seen_through], our_task != their_task


class _Tap(gym.Wrapper):
    """Keeps what passes through it."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.passed: list[Raw] = []
        self.paid = 0.0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> Raw:
        result = self.env.reset(seed=seed, options=options)
        self.passed.append(copy.deepcopy(without_tensors(result[0])))
        return result

    def step(self, action: Raw) -> Raw:
        self.passed.append(copy.deepcopy(action))
        result = self.env.step(action)
        self.passed.append(copy.deepcopy(without_tensors(result[0])))
        self.paid += result[1]  # type: ignore[operator]
        return result


def _views(made: AnyEnv, stack: Sequence[Wrapper], first: int, name: str) -> list[bool]:
    """For each wrapper from `first` on, whether it changes observations or actions, as random play shows."""
    env = with_wrappers(made, stack[:first])
    views = []
    for wrapper in stack[first:]:
        if not isinstance(env, gym.Env):
            raise _refusal(name, "only an env with one agent can show each player its own")
        env = with_wrappers(inner := _Tap(env), [wrapper])
        outer = _Tap(cast(gym.Env, env))
        RandomPlay(with_masks_in_info(outer), 0, _TRIAL_STEPS).episodes(0)
        by_class = isinstance(env, gym.ObservationWrapper | gym.ActionWrapper)
        views.append(by_class or not data_equivalence(tuple(inner.passed), tuple(outer.passed), exact=True))
        if views[-1] and abs(inner.paid - outer.paid) > 1e-6 * abs(inner.paid):
            raise _refusal(name, "one of those that differ changes both what is seen or done and what is paid")
    return views
