"""A run's resolved settings: defaults, then the recipe, the env's preset, a config file and keywords."""

import dataclasses
from collections.abc import Mapping, Sequence

from tianshou_ext.algorithms.base.recipe import Task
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
    given: Values
    """By the preset and the user."""
    chosen: Values
    """By the recipe."""
    layers: tuple[Mapping[str, object], ...] = ()
    """By the user alone."""

    @property
    def entry(self) -> Entry:
        return entry_for(self.algorithm)

    @classmethod
    def resolve(cls, algorithm: str, env: EnvSource, *layers: Mapping[str, object]) -> "Plan":
        """`layers` are the user's settings, in rising precedence."""
        entry, name = entry_for(algorithm), source_name(env)
        given: Values = {}
        for layer in layers:
            for key in layer:
                check_setting_name(algorithm, key)
            layer = entry.run.converted(layer) | entry.algorithm.Config.converted(layer)
            given |= layer | {"env_kwargs": given.get("env_kwargs", {}) | layer.get("env_kwargs", {})}
        recipe = given.get("recipe") or entry.preset(name, "auto").get("recipe", "auto")
        plan = cls._fitted(algorithm, env, entry.preset(name, recipe) | given | {"recipe": recipe}, Task())
        return dataclasses.replace(plan, layers=layers)

    @classmethod
    def _fitted(cls, algorithm: str, env: EnvSource, given: Values, task: Task) -> "Plan":
        entry = entry_for(algorithm)
        task = dataclasses.replace(task, steps=given.get("steps", task.steps), given=given)
        chosen = entry.algorithm.auto(task) if given["recipe"] == "auto" else {}
        chosen = {name: value for name, value in chosen.items() if name not in given}
        run, config = entry.run(**entry.run.pick(chosen | given)), entry.algorithm.Config
        return cls(algorithm, env, run, config(**config.pick(chosen | given)), given, chosen)

    def fitted(self, task: Task) -> "Plan":
        """With the recipe's choices made again, now that the env is known."""
        return self._fitted(self.algorithm, self.env, self.given, task)

    def with_run(self, **changes: object) -> "Plan":
        """With these run settings changed, except those that are None."""
        given = self.run.converted({name: value for name, value in changes.items() if value is not None})
        return dataclasses.replace(self, run=dataclasses.replace(self.run, **given), given=self.given | given)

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
