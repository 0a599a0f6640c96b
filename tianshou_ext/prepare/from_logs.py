"""The settings of a run that has logs in place of an env."""

from tianshou_ext.errors import UsageError
from tianshou_ext.logs.learnt import LearntEnv, learnt_from
from tianshou_ext.logs.record import Logs
from tianshou_ext.plan.run import RunSettings
from tianshou_ext.plan.table import entry_for
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.names import AUTO, algorithms_with, check_setting_name
from tianshou_ext.settings.references import is_unnamed

_REFUSED = {
    "start_from": "the run starts from a copy of the logs. Give your rule as baseline",
    "demonstrations": "the logs are the demonstrations",
    "wrappers": "the logs would not pass through them. Change the table's columns instead",
    "env_kwargs": "there is no env to take them. For eval_env, give eval_env_kwargs",
    "opponents": "one agent learns from them",
}


def with_logs(algorithm: str, source: Logs | LearntEnv, given: Values) -> tuple[str, LearntEnv, Values]:
    """The algorithm, the env, and the settings that go over those `given`. Mistakes show before the slow fit."""
    allowed = algorithms_with(given)
    if algorithm != AUTO:
        if entry_for(algorithm).algorithm.multi_agent:
            raise UsageError(f"{algorithm} is for a team, and logs are of one agent. Use ppo.")
        for name in given:
            check_setting_name(algorithm, name)
    run = RunSettings.converted(
        {
            name: given[name]
            for name in (*_REFUSED, "num_envs", "limits", "eval_env", "eval_env_kwargs")
            if name in given
        }
    )
    for name, why in _REFUSED.items():
        if run.get(name) not in (None, (), {}) and not is_unnamed(run[name]):
            raise UsageError(f"A run from logs takes no {name}, since {why}.")
    if run.get("eval_env_kwargs") and run.get("eval_env") is None:
        raise UsageError("A run from logs has no env to take eval_env_kwargs, unless eval_env is given.")
    costs = (source if isinstance(source, Logs) else source.logs).cost_names
    if missing := [key for key in run.get("limits", {}) if key not in costs]:
        raise UsageError(f"limits has {missing[0]!r}, so name that column among the costs of the logs.")
    env = learnt_from(source) if isinstance(source, Logs) else source
    env = env.with_copies(run.get("num_envs", env.copies))
    forced: Values = {"demonstrations": env.demonstrations}
    if not env.varies:
        forced |= {"steps": 0, "candidates": 1}
        algorithm = algorithm if algorithm != AUTO else "ppo" if "ppo" in allowed else allowed[0]
    return algorithm, env, forced
