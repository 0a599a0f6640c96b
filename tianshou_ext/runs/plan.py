"""A run's resolved settings: defaults, then the env's preset, then a config file, then keywords."""

import codecs
import dataclasses
import fnmatch
import json
import os
import tomllib
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import tomli_w

from tianshou_ext.envs.make import EnvSource, source_name
from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.runs.settings import RunSettings
from tianshou_ext.runs.table import ALGORITHMS, Entry, entry_for

_OTHER_NAMES = {"learning_rate": "lr", "total_timesteps": "steps", "timesteps": "steps", "net_arch": "hidden_sizes"}
"""Other libraries' names for settings, where the nearest spelling would mislead."""


@dataclasses.dataclass(frozen=True)
class Plan:
    algorithm: str
    env: EnvSource
    run: Any
    config: Any

    @property
    def entry(self) -> Entry:
        return entry_for(self.algorithm)

    @classmethod
    def resolve(
        cls,
        algorithm: str | None,
        env: EnvSource | None,
        settings: Mapping[str, Any],
        config: str | os.PathLike | None = None,
    ) -> "Plan":
        saved = {} if config is None else read_config(Path(config))
        saved_algorithm, saved_env = saved.pop("algorithm", None), saved.pop("env", None)
        algorithm, env = algorithm or saved_algorithm, env or saved_env
        if not algorithm or not env:
            raise UsageError("Name an algorithm and an env, such as: ppo CartPole-v1.")
        if saved_algorithm not in (None, algorithm):
            raise UsageError(f"{config} is for {saved_algorithm}, not {algorithm}.")
        entry = entry_for(algorithm)
        values: dict[str, Any] = {}
        env_kwargs: dict[str, Any] = {}
        for layer in (preset(algorithm, source_name(env)), saved, settings):
            for name in layer:
                check_setting_name(algorithm, name)
            values.update(layer)
            env_kwargs |= RunSettings(env_kwargs=layer.get("env_kwargs", {})).env_kwargs
        run = entry.run(**entry.run.pick(values | {"env_kwargs": env_kwargs}))
        return cls(algorithm, env, run, entry.algorithm.Config(**entry.algorithm.Config.pick(values)))

    def with_run(self, **changes: Any) -> "Plan":
        """With these run settings changed, except those that are None."""
        given = {name: value for name, value in changes.items() if value is not None}
        return dataclasses.replace(self, run=dataclasses.replace(self.run, **given))

    def names(self) -> dict[str, str]:
        return {"algorithm": self.algorithm, "env": source_name(self.env)}

    def values(self) -> dict[str, Any]:
        return self.run.to_dict() | self.config.to_dict()

    def to_toml(self) -> str:
        """Every setting but `out`, so that the file repeats the run in a new folder."""
        values = {name: "none" if value is None else value for name, value in self.values().items()}
        del values["out"]
        if "null" in (text := json.dumps(values["env_kwargs"])):  # TOML has no null.
            values["env_kwargs"] = text
        return tomli_w.dumps(self.names() | values)


def check_setting_name(algorithm: str, name: str, also_known: Sequence[str] = ()) -> None:
    known = [*entry_for(algorithm).hints(), *also_known]
    if name not in known:
        others = [other for other, entry in ALGORITHMS.items() if name in entry.hints()]
        if others:
            raise UsageError(f"{algorithm} has no setting {name!r}. It belongs to {', '.join(others)}.")
        if name in _OTHER_NAMES:
            raise UsageError(f"Unknown setting {name!r}. Did you mean {_OTHER_NAMES[name]!r}?")
        raise unknown("setting", name, known, f"`tianshou-ext train {algorithm} --help` lists them all.")


def preset(algorithm: str, env: str) -> dict[str, Any]:
    """The tables whose names match the env's id, merged in order. A name is patterns joined by |."""
    file = resources.files("tianshou_ext.runs") / "presets" / f"{algorithm}.toml"
    values: dict[str, Any] = {}
    for patterns, table in tomllib.loads(file.read_text("utf-8")).items():
        if any(fnmatch.fnmatchcase(env.rpartition(":")[2], pattern) for pattern in patterns.split("|")):
            values |= table
    return values


def read_config(path: Path) -> dict[str, Any]:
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
        if isinstance(value, dict) and name != "env_kwargs":
            raise UsageError(f"{path} has a table [{key}]. Put settings at the top level; only env_kwargs nests.")
        values[name] = value
    return values
