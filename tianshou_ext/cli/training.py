"""The commands that train: train, sweep and resume. Torch is imported only once the words have passed a first check."""

import dataclasses
import itertools
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import tyro
from tyro.conf import Positional

import tianshou_ext as tx
from tianshou_ext.cli.flags import Parsed, flag_names, parse_settings, stand_in
from tianshou_ext.cli.logs import Columns, is_table, logs_from
from tianshou_ext.errors import UsageError
from tianshou_ext.imports import import_part
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.keywords import SETTINGS
from tianshou_ext.settings.literals import read_pairs
from tianshou_ext.settings.names import AUTO, check_algorithm

_NO_ENV = "ENV"
_ENV_HELP = "ENV is a Gymnasium id, a PettingZoo id, my_module:make_env, or a CSV file of logs."


@dataclasses.dataclass
class TrainOptions:
    """Train an agent and write a run folder. Defaults shown include the env's recipe and preset."""

    config: Path | None = None
    """A TOML file of settings. Flags override it."""
    ray: tuple[str, ...] | None = None
    """Run the race of the algorithm auto on Ray: a local one, or the cluster at the address given."""


@dataclasses.dataclass
class SweepOptions:
    """Train seeds and a grid of settings. Run it again to finish what is missing."""

    config: Path | None = None
    """A TOML file of settings. Flags override it."""
    out: Path | None = None
    """The folder for all runs. Default: runs/ALGORITHM-ENV-sweep."""
    seeds: tuple[int, ...] = (0, 1, 2)
    """The seeds to train at each point of the grid."""
    grid: tyro.conf.UseAppendAction[list[list[str]]] = dataclasses.field(default_factory=list)
    """Values to try, such as lr=1e-3,3e-4 hidden-sizes=[64,64],[256]."""
    episodes: int = 100
    """Episodes that score each run's policy."""
    workers: int | None = None
    """Local processes. Default: one per core, or per GPU."""
    ray: tuple[str, ...] | None = None
    """Run the trials on Ray: a local one, or the cluster at the address given."""
    cpus_per_trial: float = 1
    """CPUs for each trial."""
    gpus_per_trial: float = 0
    """Share of a GPU for each trial. Default: a whole one locally, and none on Ray."""


def _training_arguments(args: Sequence[str], own: type[Parsed], prog: str) -> "tuple[str | None, Any, Parsed, Values]":
    """(algorithm, env, the command's own options, settings). The flags depend on the first two."""
    names = list(itertools.takewhile(lambda word: not word.startswith("-"), args))
    flags = list(args[len(names) :])
    wants_help = bool({"-h", "--help"} & set(args))
    words = [part for word in flags for part in (word.split("=", 1) if word.startswith("--") else [word])]
    config = next((path for flag, path in itertools.pairwise(words) if flag == "--config"), None)
    usage = f"usage: {prog} ALGORITHM ENV [flags]\nALGORITHM is auto, or one of {', '.join(SETTINGS)}. {_ENV_HELP}"
    if wants_help and not names:
        print(f"{usage}\n`{prog} ALGORITHM --help` explains every flag.")
        raise SystemExit(0)
    if len(names) > 2 or (len(names) < 2 and not (config or wants_help)):
        raise UsageError(f"Name an algorithm and an env, then the flags.\n{usage}")
    algorithm, env = [*names, None, None][:2]
    if is_table(env):
        both: Any = dataclasses.make_dataclass(
            own.__name__, [], bases=(Columns, own), namespace={"__doc__": own.__doc__}
        )
        _, _, options, settings = _training_arguments([str(algorithm), _NO_ENV, *flags], both, prog)
        logs = logs_from(str(env), options, settings.get("episode_length"))
        if settings.get("progress", True):
            print(logs, file=sys.stderr)
        return algorithm, logs, options, settings
    if algorithm is not None:
        check_algorithm(algorithm)
        flag_names(stand_in(own, flags) if algorithm == AUTO else algorithm, own, flags)
    import_part("experiments.entry", own_process=True)
    from tianshou_ext.prepare.description import describe
    from tianshou_ext.store.config_file import read_config
    from tianshou_ext.store.plans import load_plan

    named = {algorithm, read_config(Path(config)).get("algorithm") if config else None} - {None}
    describes = wants_help and env not in (None, _NO_ENV)
    if named == {AUTO} and not describes:  # The choice depends on the flags.
        plan = load_plan(stand_in(own, flags), _NO_ENV, {})
        return algorithm, env, *parse_settings(plan.algorithm, plan.stored(), own, flags, f"{prog} {AUTO} ENV")
    plan = load_plan(algorithm, env or (_NO_ENV if wants_help else None), {}, config)
    if describes:
        plan = plan.fitted(describe(plan).task)
    options, settings = parse_settings(plan.algorithm, plan.stored(), own, flags, f"{prog} {plan.algorithm} {plan.env}")
    return algorithm, env, options, settings


def _report(run: "tx.Run") -> None:
    from tianshou_ext.training.periodic.messages import closing

    scores = [score for score in run.metrics()["eval/score"].tolist() if score == score]
    summary = f" Last evaluation: {scores[-1]:.4g}, best: {max(scores):.4g}." if scores else ""
    print(f"The run is in {run.path}.{summary}", *filter(None, [closing(run)]), sep="\n")


def _ray(words: tuple[str, ...] | None) -> bool | str:
    return words is not None and (" ".join(words) or True)


def train_command(args: Sequence[str], prog: str) -> None:
    began = time.monotonic()
    algorithm, env, options, settings = _training_arguments(args, TrainOptions, prog)
    from tianshou_ext.envs.copies import shared_copies
    from tianshou_ext.experiments.entry import begin
    from tianshou_ext.store.plans import load_plan

    with shared_copies():
        _report(begin(load_plan(algorithm, env, settings, options.config), _ray(options.ray), began))


def sweep_command(args: Sequence[str], prog: str) -> None:
    algorithm, env, parsed, settings = _training_arguments(args, SweepOptions, prog)
    options = {field.name: getattr(parsed, field.name) for field in dataclasses.fields(SweepOptions)}
    grid = {}
    for entry in itertools.chain(*options["grid"]):
        name, _, values = entry.partition("=")
        if not values:
            raise UsageError(f"--grid takes NAME=VALUE,VALUE, not {entry!r}.")
        grid[name.replace("-", "_")] = re.findall(r"\[[^\]]*\]|\{[^}]*\}|[^,]+", values)
    options.update(grid=grid, ray=_ray(options["ray"]))
    result = tx.sweep(algorithm, env, **options, **settings)
    print(f"{result}\nThe runs, results.csv and curves.png are in {result.path}.")
    if result.failures:
        raise SystemExit(1)


def resume_command(
    run: Positional[Path],
    steps: str | None = None,
    env: str | None = None,
    device: str | None = None,
    progress: bool = True,
    env_kwargs: tuple[str, ...] | None = None,
    callbacks: tuple[str, ...] | None = None,
    ray: tuple[str, ...] | None = None,
) -> None:
    """Continue a run from its checkpoint.

    Args:
        run: The run folder.
        steps: A new total of env steps. Default: the planned one.
        env: The env, if the run's own name for it no longer finds it.
        device: Continue on another device.
        progress: Show a progress bar.
        env_kwargs: Go on with a changed env: NAME=VALUE arguments over those in config.toml.
        callbacks: MODULE:NAME functions in place of the run's own. With none, go on without them.
        ray: Finish a race on Ray: a local one, or the cluster at the address given.
    """
    total = cast(int, steps)  # Converted as every count is, so 1e6 works.
    import_part("experiments.entry", own_process=True)
    from tianshou_ext.experiments.entry import resume_race, unfinished_race
    from tianshou_ext.store.plans import saved_plan
    from tianshou_ext.training.train import continue_run

    if race := unfinished_race(run):
        given = {
            "steps": steps,
            "device": device,
            "progress": progress,
            "env_kwargs": env_kwargs and env_pairs(env_kwargs),
        }
        return _report(resume_race(run, race, env, _ray(ray), given))
    plan = saved_plan(tx.Run(run), env, env_kwargs=env_pairs(env_kwargs or ()), callbacks=callbacks).with_run(
        steps=total
    )
    _report(continue_run(tx.Run(run), plan, device, progress, may_change_env=env_kwargs is not None))


def env_pairs(words: Sequence[str]) -> Values:
    try:
        return read_pairs(" ".join(words))
    except UsageError:
        raise
    except ValueError:
        raise UsageError(f"--env-kwargs takes NAME=VALUE pairs, not {' '.join(words)!r}.") from None
