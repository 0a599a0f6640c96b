"""A run's resolved settings: defaults, then the recipe, the env's preset, a config file and keywords."""

import dataclasses
from collections.abc import Mapping
from typing import Any, cast

from tianshou_ext.algorithms.base.recipe import USUAL_STEPS, Task
from tianshou_ext.algorithms.base.settings import Learning
from tianshou_ext.envs.make import EnvSource, source_name, still_open
from tianshou_ext.errors import UsageError
from tianshou_ext.logs.learnt import LearntEnv
from tianshou_ext.plan.interface import Interface
from tianshou_ext.plan.probe import Probe
from tianshou_ext.plan.record import Record
from tianshou_ext.plan.run import MAY_BE_AUTO, RunSettings
from tianshou_ext.plan.table import Entry, entry_for
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.literals import storable
from tianshou_ext.settings.names import AUTO, check_setting_name
from tianshou_ext.settings.own import is_rule
from tianshou_ext.settings.references import is_unnamed, reference_to

ENV_KWARGS = ("env_kwargs", "eval_env_kwargs")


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
    references: Values = dataclasses.field(default_factory=dict)
    """For the env and the user's other code: what finds it again, or else tells it from other code.

    They are worked out once, since running the code or sending it to a worker may change its fingerprint.
    """
    derived: tuple[str, ...] = ()
    """The settings that followed from the env, or from the run that this one starts from."""
    kept_opponents: Values = dataclasses.field(default_factory=dict)
    """Those that a run trained against, for the seats that `opponents` now leaves out."""
    trained_on: Interface | None = None
    """What the run's networks were built for, if they exist. The env's parts are put in that order."""
    probe: Probe | None = None
    """Once the env has been probed."""
    rivals: tuple[str, ...] = ()
    """If "auto" chose the algorithm, all that fit the env and the settings."""
    budgeted: bool = False
    """Whether its steps were fitted into a time. A build then comes first, or it could take all that is left."""
    remarks: tuple[str, ...] = ()
    """What was settled for the user, and why."""

    @property
    def open(self) -> set[str]:
        """The settings that are still "auto". Meanwhile `run` has their defaults."""
        return {name for name in MAY_BE_AUTO if (self.chosen | self.given).get(name) == AUTO}

    @property
    def seconds(self) -> float:
        """The time for the whole run, while its steps are open."""
        if self.run.max_seconds is None:
            raise UsageError("steps=auto fits the run into max_seconds, so set that too.")
        return self.run.max_seconds

    @property
    def env_name(self) -> str:
        return self.references["env"]

    @property
    def only_simulates(self) -> bool:
        """Whether it is also evaluated in a simulator that was learnt from logs, where a score proves nothing."""
        return isinstance(self.env, LearntEnv) and self.run.eval_env is None

    @property
    def entry(self) -> Entry:
        return entry_for(self.algorithm)

    @classmethod
    def resolve(cls, algorithm: str, env: EnvSource, *layers: Mapping[str, object]) -> "Plan":
        """`layers` are the user's settings, in rising precedence."""
        entry = entry_for(algorithm)
        name = source_name(env)
        given: Values = {}
        for layer in layers:
            for key in layer:
                if key not in entry.hints():
                    check_setting_name(algorithm, key)
            left = {name: AUTO for name in MAY_BE_AUTO if str(layer.get(name)).strip().lower() == AUTO}
            layer = {name: value for name, value in layer.items() if name not in left}
            layer = entry.run.converted(layer) | entry.algorithm.Config.converted(layer) | left
            if "start_from" in layer and isinstance(saved := given.get("baseline"), str) and is_unnamed(saved):
                given["baseline"] = None if saved == given.get("start_from") else saved  # It is being given again.
            given |= layer | {name: given.get(name, {}) | layer.get(name, {}) for name in ENV_KWARGS}
        if is_rule(given.get("start_from")) and given.get("baseline") is None:
            given["baseline"] = given["start_from"]
        recipe = given.get("recipe") or entry.preset(name, "auto").get("recipe", "auto")
        plan = cls._fitted(algorithm, env, entry.preset(name, recipe) | given | {"recipe": recipe}, Task(), Record())
        own = {key: value for key, value in plan.stored().items() if entry.declarations()[key].store}
        columns = Interface(env.logs.observation_space, env.logs.action_space) if isinstance(env, LearntEnv) else None
        return dataclasses.replace(plan, layers=layers, references=own | {"env": reference_to(env)}, trained_on=columns)

    @classmethod
    def _fitted(cls, algorithm: str, env: EnvSource, given: Values, task: Task, record: Record) -> "Plan":
        entry = entry_for(algorithm)
        task = dataclasses.replace(task, steps=_settled(given).get("steps", task.steps) or USUAL_STEPS, given=given)
        chosen = (entry.algorithm.auto(task) if given["recipe"] == "auto" else {}) | {"compile": AUTO}
        chosen = {name: value for name, value in chosen.items() if name not in given}
        run = entry.run(**entry.run.pick(_settled(chosen | given)), record=record)
        config = entry.algorithm.Config
        return cls(algorithm, env, run, config(**config.pick(chosen | given)), given, chosen)

    def fitted(self, task: Task, **known: object) -> "Plan":
        """With the recipe's choices made again now that the env is known, and the settings that follow from it."""
        plan = self._fitted(self.algorithm, self.env, self.given | known, task, self.run.record)
        parts = {name: getattr(plan, name) for name in ("run", "config", "given", "chosen")}
        return dataclasses.replace(self, **parts, derived=tuple(known))

    def with_run(self, **changes: object) -> "Plan":
        """With these run settings changed, except those that are None."""
        return self.setting(**self.run.converted({name: value for name, value in changes.items() if value is not None}))

    def setting(self, **changes: Any) -> "Plan":
        """With these run settings, which are of the right types. Unlike `with_run`, this can set None."""
        return dataclasses.replace(self, run=dataclasses.replace(self.run, **changes), given=self.given | changes)

    def recording(self, **changes: Any) -> "Plan":
        """With these changes to the run's `Record`."""
        record = Record.parse(self.run.record.to_dict() | changes)
        return dataclasses.replace(self, run=dataclasses.replace(self.run, record=record))

    def remarking(self, remark: str) -> "Plan":
        return dataclasses.replace(self, remarks=(*self.remarks, remark))

    def for_env_workers(self) -> "Plan":
        """Without the user's objects that no env needs, which may be large or impossible to send."""
        unused: Values = {"callbacks": (), "logger": None, "demonstrations": None, "encoder": None, "baseline": None}
        unused |= {"steps": 1, "start_from": None, "copy_steps": None, "eval_env": None}
        run, config = (dataclasses.replace(part, **part.pick(unused)) for part in (self.run, self.config))
        return Plan(
            self.algorithm, self.env, cast(RunSettings, run), cast(Learning, config), {}, {}, trained_on=self.trained_on
        )

    def held_out(self) -> "Plan":
        """With the env of its evaluations in the place of the one that it trains on."""
        env = self.env
        kwargs = self.run.env_kwargs
        if self.run.eval_env is not None:
            if is_unnamed(env := self.run.eval_env):
                raise UsageError(f"This run's eval_env {env} cannot be imported. Give it again, in Python.")
            kwargs = still_open(env, kwargs)
        plan = self.setting(env_kwargs=kwargs | self.run.eval_env_kwargs, eval_env=None, eval_env_kwargs={})
        return dataclasses.replace(plan, env=env)

    def names(self) -> dict[str, str]:
        return {"algorithm": self.algorithm, "env": self.env_name}

    def values(self) -> Values:
        return self.run.to_dict() | self.config.to_dict()

    def recorded(self) -> Values:
        """The run's settings and its env, as a checkpoint keeps them."""
        kwargs = {name: repr(storable(getattr(self.run, name))) for name in ENV_KWARGS}
        return self.run.stored(self.references) | kwargs | {"env": self.env_name}

    def stored(self) -> Values:
        values = self.run.stored(self.references) | self.config.stored(self.references)
        return values | {name: storable(values[name]) for name in ENV_KWARGS} | dict.fromkeys(self.open, AUTO)


def _settled(values: Values) -> Values:
    return {name: value for name, value in values.items() if name not in MAY_BE_AUTO or value != AUTO}
