"""`train` and `resume`, for one run or for a race that ends in one."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Unpack

from tianshou_ext.engine.process import exit_on_sigterm
from tianshou_ext.envs.copies import shared_copies
from tianshou_ext.envs.make import EnvSource
from tianshou_ext.envs.results import old_api_explained
from tianshou_ext.errors import UsageError
from tianshou_ext.experiments.race.running import GIVEN, begin_race, continue_race
from tianshou_ext.experiments.race.sizing import race_for
from tianshou_ext.experiments.workers import workers_for
from tianshou_ext.logs.learnt import names_logs
from tianshou_ext.logs.record import Logs
from tianshou_ext.plan.plan import Plan
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.keywords import TrainKeywords
from tianshou_ext.settings.own import Code
from tianshou_ext.settings.references import is_unnamed
from tianshou_ext.store.config_file import CONFIG, read_config
from tianshou_ext.store.folder import (
    Run,
)
from tianshou_ext.store.plans import load_plan, saved_plan
from tianshou_ext.store.race_file import Race
from tianshou_ext.training.periodic.messages import closing, say
from tianshou_ext.training.train import continue_run, start


@shared_copies()
def train(
    algorithm: str | None = None,
    env: EnvSource | Logs | None = None,
    *,
    config: str | os.PathLike | None = None,
    ray: bool | str = False,
    **settings: Unpack[TrainKeywords],
) -> Run:
    """Train `algorithm` on `env`, which is an id, a function that makes one or `Logs`, and write a run folder.

    "auto" picks the algorithm. With `max_seconds` and no `steps`, it also fits the run into that time. Where
    the budget and the cores allow, it races several `candidates`: on Ray if `ray` is True or a cluster's address.
    Settings come from the defaults, the recipe, the env's preset, the TOML file `config` and the
    keywords, in rising precedence. The file may also name the algorithm and the env.
    """
    began = time.monotonic()
    run = begin(plan := load_plan(algorithm, env, settings, config), ray, began)
    say(plan.run.progress, closing(run))
    return run


@exit_on_sigterm()
@old_api_explained()
def begin(plan: Plan, ray: bool | str, began: float) -> Run:
    """`began` is when the user began to wait, on the clock of `time.monotonic`."""
    if ray and not plan.rivals:
        raise UsageError('ray spreads the candidates of the algorithm "auto". For the envs of one run, set vector_env.')
    with workers_for(plan, ray) as workers:
        race = race_for(plan, workers)
        if isinstance(race, Race):
            return begin_race(plan, race, workers, ray, began)
    return start(plan.remarking(f"It runs no race, as {race}.") if race else plan, began)


def unfinished_race(path: str | os.PathLike) -> Race | None:
    return Race.read(Path(path)) if (Path(path) / GIVEN).exists() else None


@shared_copies()
@exit_on_sigterm()
def resume_race(path: Path, race: Race, env: EnvSource | None, ray: bool | str, given: Values) -> Run:
    """`given` are what `resume` got, with None for what it did not."""
    given = {name: value for name, value in given.items() if value is not None}
    if "steps" in given:
        raise UsageError(f"{path} holds a race that is not over, so its steps cannot change yet. Resume it without.")
    saved = read_config(path / GIVEN)
    if is_unnamed(saved.get("start_from")) and "baseline" not in saved:  # The rule is both.
        given["start_from"] = given.get("start_from", given.pop("baseline", None))
    if names_logs(saved["env"]):  # The folder has them.
        del saved["demonstrations"]
    if lost := [name for name, own in saved.items() if is_unnamed(own) and not (given | {"env": env}).get(name)]:
        raise UsageError(f"The {lost[0]} of {path} cannot be imported. Give it again, as {lost[0]}= in Python.")
    plan = load_plan(None, env, given, path / GIVEN)
    with workers_for(plan, ray) as workers:
        return continue_race(plan, race, path, workers, ray)


def resume(
    path: str | os.PathLike,
    steps: int | None = None,
    env: EnvSource | None = None,
    *,
    device: str | None = None,
    progress: bool | None = None,
    encoder: Code | None = None,
    wrappers: Sequence[object] | None = None,
    callbacks: Sequence[Code] | None = None,
    logger: object = None,
    opponents: object = None,
    baseline: object = None,
    start_from: object = None,
    demonstrations: object = None,
    env_kwargs: Mapping[str, object] | None = None,
    eval_env: EnvSource | None = None,
    eval_env_kwargs: Mapping[str, object] | None = None,
    ray: bool | str = False,
) -> Run:
    """Continue a run from its checkpoint, to its planned end or to `steps` in all.

    `env` and the last keywords are needed only where the run's own cannot be imported or stored. With `callbacks=[]` it
    goes on without the run's callbacks, and with `env_kwargs` on a changed env.
    `ray` and `demonstrations` are for a race that is not over.
    """
    again: Values = {"encoder": encoder, "wrappers": wrappers, "callbacks": callbacks, "logger": logger}
    again |= {"opponents": opponents, "eval_env": eval_env, "eval_env_kwargs": eval_env_kwargs}
    if race := unfinished_race(path):
        again |= {
            "steps": steps,
            "device": device,
            "progress": progress,
            "env_kwargs": env_kwargs,
            "demonstrations": demonstrations,
        }
        run = resume_race(Path(path), race, env, ray, again | {"baseline": baseline, "start_from": start_from})
        say(progress is not False, closing(run))
        return run
    run = Run(path)
    config = read_config(run.path / CONFIG)
    if is_unnamed(config.get("baseline")) and _label(config["baseline"]) == _label(config.get("start_from")):
        baseline = start_from if baseline is None else baseline  # The rule is both.
        start_from = baseline if start_from is None else start_from
    plan = saved_plan(run, env, baseline=baseline, env_kwargs=env_kwargs, **again)
    continue_run(run, plan.with_run(steps=steps), device, progress, start_from, env_kwargs is not None)
    say(plan.run.progress if progress is None else progress, closing(run))
    return run


def _label(reference: object) -> str:
    """Without its fingerprint."""
    return str(reference).split()[0]
