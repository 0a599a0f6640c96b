"""A plan from what a user gives: keywords, a config file, or a run folder."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from tianshou_ext.envs.make import EnvSource, still_open
from tianshou_ext.envs.results import old_api_explained
from tianshou_ext.errors import UsageError
from tianshou_ext.logs.learnt import LearntEnv, names_logs
from tianshou_ext.logs.record import Logs
from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.run import RunSettings
from tianshou_ext.prepare.choice import chosen_plan
from tianshou_ext.prepare.from_logs import with_logs
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.names import AUTO
from tianshou_ext.settings.own import is_rule
from tianshou_ext.settings.references import is_unnamed
from tianshou_ext.store.config_file import CONFIG, read_config
from tianshou_ext.store.folder import Run, saved_env_name, saved_version
from tianshou_ext.store.policy_file import read_policy
from tianshou_ext.store.simulator_file import read_simulator


@old_api_explained()
def load_plan(
    algorithm: str | None,
    env: EnvSource | Logs | None,
    settings: Mapping[str, object],
    config: str | os.PathLike | None = None,
    *,
    of_a_run: bool = False,
) -> Plan:
    """`settings` over those of the file `config`."""
    settings = listed(settings)
    saved = {} if config is None else read_config(Path(config), of_a_run)
    saved_algorithm = saved.pop("algorithm", None)
    saved_env = saved.pop("env", None)
    algorithm = algorithm or saved_algorithm
    env = saved_env if env is None else env
    if not algorithm or not env:
        raise UsageError("Name an algorithm and an env, such as: ppo CartPole-v1.")
    if algorithm == AUTO:
        algorithm = saved_algorithm or AUTO
    if saved_algorithm not in (None, AUTO, algorithm):
        raise UsageError(f"{config} is for {saved_algorithm}, not {algorithm}.")
    if saved.pop("format", None) and algorithm == AUTO:
        raise UsageError(f"{config} was written by a run, so it must go on naming that run's algorithm, not auto.")
    if is_unnamed(env):
        raise UsageError(
            f"The env of {config} came from a function that cannot be imported. Give it again, as env= in Python."
        )
    if "opponents" in settings:  # The file's may be a folder that has moved since.
        saved.pop("opponents", None)
    record = _record_that_holds(saved, settings)
    if config is not None and names_logs(env):
        env = read_simulator(Path(config).parent)
    if isinstance(env, Logs | LearntEnv):
        algorithm, env, forced = with_logs(algorithm, env, saved | settings)
        settings |= forced
    if algorithm == AUTO:
        return chosen_plan(env, saved, settings, earlier=_earlier_algorithm((saved | settings).get("start_from")))
    plan = Plan.resolve(algorithm, env, saved, settings).recording(**record)
    if plan.run.candidates not in (AUTO, 1):
        raise UsageError(f'candidates race under the algorithm "auto", not under {algorithm}. Or try a sweep.')
    return plan


def _record_that_holds(saved: Values, settings: Values) -> Values:
    """Takes the record out of `saved`, and drops each part that followed from a setting which is another now."""
    record = dict(saved.pop("record", {}))
    for name, part in (
        ("steps", "replanned"),
        ("steps", "copy_cut_at"),
        ("max_seconds", "copy_cut_at"),
        ("compile", "compile_after"),
    ):
        if saved.get(name) == AUTO or settings.get(name, saved.get(name)) != saved.get(name):
            record.pop(part, None)
    return record


def listed(settings: Mapping[str, object]) -> Values:
    """With each generator's items in a list, since settings are read more than once."""
    return {name: list(value) if isinstance(value, Iterator) else value for name, value in settings.items()}


def _earlier_algorithm(start: object) -> str | None:
    start = RunSettings.converted({"start_from": start})["start_from"]
    return None if start is None or is_rule(start) else read_policy(start)["algorithm"]


def saved_plan(run: Run, env: EnvSource | None = None, *, held_out: bool = False, **again: object) -> Plan:
    """`again` are settings that the folder could not keep, or None. Their `env_kwargs` go over the run's own.

    With `held_out`, its env is the one that it is evaluated on, unless `env` is given.
    """
    saved_version(run.path)
    config = read_config(run.path / CONFIG)
    eval_env = RunSettings.converted({"eval_env": config.get("eval_env")})["eval_env"] if held_out else None
    if env is None and (is_unnamed(eval_env) or not (eval_env or saved_env_name(run.path))):
        raise UsageError(
            f"The {'eval_env' if eval_env else 'env'} of {run.path} came from a function that cannot be imported. "
            "Give it again, as env= in Python."
        )
    env_kwargs = RunSettings.converted({"env_kwargs": again.pop("env_kwargs", None) or {}})["env_kwargs"]
    given = {name: value for name, value in again.items() if value is not None}
    plan = load_plan(None, env or eval_env, given, run.path / CONFIG, of_a_run=True)
    kwargs = plan.run.env_kwargs
    if plan.env_name != config.get("env") and (env or eval_env):
        kwargs = still_open(plan.env, kwargs)  # What the caller has bound in their own env wins.
    if held_out:
        changes = plan.run.eval_env_kwargs
        if plan.env_name != (eval_env or config.get("env")):
            changes = still_open(plan.env, changes)
        kwargs = kwargs | changes
        plan = plan.setting(eval_env=None, eval_env_kwargs={})
    return plan.with_run(env_kwargs=kwargs | env_kwargs)
