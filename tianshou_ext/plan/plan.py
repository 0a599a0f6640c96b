"""A run's resolved settings: defaults, then the env's preset, then a config file, then keywords."""

import dataclasses
from collections.abc import Mapping, Sequence

from tianshou_ext.algorithms.base.run import RunSettings
from tianshou_ext.algorithms.base.settings import Learning
from tianshou_ext.envs.make import EnvSource, source_name
from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.plan.table import ALGORITHMS, Entry, entry_for
from tianshou_ext.settings import Values

_OTHER_NAMES = {"learning_rate": "lr", "total_timesteps": "steps", "timesteps": "steps", "net_arch": "hidden_sizes"}
"""Other libraries' names for settings, where the nearest spelling would mislead."""


@dataclasses.dataclass(frozen=True)
class Plan:
    algorithm: str
    env: EnvSource
    run: RunSettings
    config: Learning

    @property
    def entry(self) -> Entry:
        return entry_for(self.algorithm)

    @classmethod
    def resolve(cls, algorithm: str, env: EnvSource, *layers: Mapping[str, object]) -> "Plan":
        """`layers` are the user's settings, in rising precedence."""
        entry = entry_for(algorithm)
        values: Values = {}
        env_kwargs: Values = {}
        for layer in (entry.preset(source_name(env)), *layers):
            for name in layer:
                check_setting_name(algorithm, name)
            values.update(layer)
            env_kwargs |= RunSettings.parse({"env_kwargs": layer.get("env_kwargs", {})}).env_kwargs
        run = entry.run(**entry.run.pick(values | {"env_kwargs": env_kwargs}))
        return cls(algorithm, env, run, entry.algorithm.Config(**entry.algorithm.Config.pick(values)))

    def with_run(self, **changes: object) -> "Plan":
        """With these run settings changed, except those that are None."""
        given: Values = {name: value for name, value in changes.items() if value is not None}
        return dataclasses.replace(self, run=dataclasses.replace(self.run, **given))

    def names(self) -> dict[str, str]:
        return {"algorithm": self.algorithm, "env": source_name(self.env)}

    def values(self) -> Values:
        return self.run.to_dict() | self.config.to_dict()


def check_setting_name(algorithm: str, name: str, also_known: Sequence[str] = ()) -> None:
    known = [*entry_for(algorithm).hints(), *also_known]
    if name not in known:
        others = [other for other, entry in ALGORITHMS.items() if name in entry.hints()]
        if others:
            raise UsageError(f"{algorithm} has no setting {name!r}. It belongs to {', '.join(others)}.")
        if name in _OTHER_NAMES:
            raise UsageError(f"Unknown setting {name!r}. Did you mean {_OTHER_NAMES[name]!r}?")
        raise unknown("setting", name, known, f"`tianshou-ext train {algorithm} --help` lists them all.")
