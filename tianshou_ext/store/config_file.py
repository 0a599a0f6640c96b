"""Config files: a user's own, and the one in which a run records all its settings."""

import codecs
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path

import tomli_w

from tianshou_ext.envs.make import EnvSource
from tianshou_ext.envs.results import old_api_explained
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.choice import chosen_plan
from tianshou_ext.plan.plan import ENV_KWARGS, Plan
from tianshou_ext.plan.run import RunSettings
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.literals import stored_pairs
from tianshou_ext.settings.names import AUTO
from tianshou_ext.settings.own import is_rule
from tianshou_ext.settings.references import is_unnamed
from tianshou_ext.store.migrations import FORMAT_VERSION, check_version, is_whole_first_format, upgraded_settings


@old_api_explained()
def load_plan(
    algorithm: str | None,
    env: EnvSource | None,
    settings: Mapping[str, object],
    config: str | os.PathLike | None = None,
    *,
    of_a_run: bool = False,
) -> Plan:
    """`settings` over the file's. A file that a run wrote means what it meant when it was written."""
    settings = listed(settings)
    saved = {} if config is None else read_config(Path(config))
    saved_algorithm, saved_env = saved.pop("algorithm", None), saved.pop("env", None)
    algorithm, env = algorithm or saved_algorithm, env or saved_env
    if not algorithm or not env:
        raise UsageError("Name an algorithm and an env, such as: ppo CartPole-v1.")
    algorithm = (saved_algorithm or AUTO) if algorithm == AUTO else algorithm
    if saved_algorithm not in (None, AUTO, algorithm):
        raise UsageError(f"{config} is for {saved_algorithm}, not {algorithm}.")
    if algorithm == AUTO and ("format" in saved or of_a_run):
        raise UsageError(f"{config} was written by a run, so it must go on naming that run's algorithm, not auto.")
    if "format" in saved or of_a_run or (algorithm != AUTO and is_whole_first_format(algorithm, saved)):
        saved = upgraded_settings(algorithm, saved, check_version(saved.pop("format", 1), config))
    if "opponents" in settings:  # The file's may be a folder that has moved since.
        saved.pop("opponents", None)
    if settings.get("steps", saved.get("steps")) != saved.get("steps") or saved.get("steps") == AUTO:
        saved.pop("replanned", None)  # It led up to the file's total.
    if is_unnamed(env):
        raise UsageError(
            f"The env of {config} came from a function that cannot be imported. Give it again, as env= in Python."
        )
    if algorithm == AUTO:
        return chosen_plan(env, saved, settings, earlier=_earlier_algorithm((saved | dict(settings)).get("start_from")))
    return Plan.resolve(algorithm, env, saved, settings)


def listed(settings: Mapping[str, object]) -> Values:
    """With each generator's items in a list, since settings are read more than once."""
    return {name: list(value) if isinstance(value, Iterator) else value for name, value in settings.items()}


def _earlier_algorithm(start: object) -> str | None:
    from tianshou_ext.store.policy_file import read_policy  # It reads run folders, which read config files.

    start = RunSettings.converted({"start_from": start})["start_from"]
    return None if start is None or is_rule(start) else read_policy(start)["algorithm"]


def config_text(plan: Plan) -> str:
    """Every setting but `out`, so that the file repeats the run in a new folder."""
    values: Values = {name: "none" if value is None else value for name, value in plan.stored().items()}
    del values["out"]
    values |= {name: stored_pairs(values[name]) for name in ENV_KWARGS}
    return tomli_w.dumps({"format": FORMAT_VERSION} | plan.names() | values)


def read_config(path: Path) -> Values:
    """A flat TOML file. Keys may use dashes, and the text may have a BOM and any line ends."""
    try:
        data = path.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if utf16 else "utf-8-sig", "replace")
        table = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if "\N{REPLACEMENT CHARACTER}" in f"{key}{value}":  # Harmless in a comment, but not here.
            raise UsageError(f"{path} is not UTF-8 text where it sets {name}. Save it as UTF-8.")
        if name in values:
            raise UsageError(f"{path} sets {name} twice, once with dashes.")
        if isinstance(value, dict) and name not in (*ENV_KWARGS, "opponents", "baseline", "start_from", "limits"):
            raise UsageError(
                f"{path} has a table [{key}]. Put settings at the top level; only env_kwargs, limits and players nest."
            )
        values[name] = value
    return values
