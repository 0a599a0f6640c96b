"""One function per command: parse, call, print. Torch is imported only once the words have passed a first check."""

import dataclasses
import functools
import itertools
import json
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, cast

import numpy as np
import tyro
from tyro.conf import Positional

import tianshou_ext as tx
from tianshou_ext.cli.flags import Parsed, flag_names, parse, parse_settings, stand_in
from tianshou_ext.errors import UsageError
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.keywords import SETTINGS
from tianshou_ext.settings.literals import read_pairs
from tianshou_ext.settings.names import AUTO, check_algorithm

_ENV_HELP = "ENV is a Gymnasium id, a PettingZoo id, or my_module:make_env."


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


def _training_arguments(
    args: Sequence[str], own: type[Parsed], prog: str
) -> tuple[str | None, str | None, Parsed, Values]:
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
    if algorithm is not None:
        check_algorithm(algorithm)
        flag_names(stand_in(own, flags) if algorithm == AUTO else algorithm, own, flags)
    from tianshou_ext.prepare.description import describe
    from tianshou_ext.store.config_file import read_config
    from tianshou_ext.store.plans import load_plan

    named = {algorithm, read_config(Path(config)).get("algorithm") if config else None} - {None}
    if named == {AUTO} and not (wants_help and env):  # The choice depends on the flags.
        plan = load_plan(stand_in(own, flags), "ENV", {})
        return algorithm, env, *parse_settings(plan.algorithm, plan.stored(), own, flags, f"{prog} {AUTO} ENV")
    plan = load_plan(algorithm, env or ("ENV" if wants_help else None), {}, config)
    if wants_help and env:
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


def _resume(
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
    from tianshou_ext.experiments.entry import resume_race, unfinished_race
    from tianshou_ext.store.plans import saved_plan
    from tianshou_ext.training.train import continue_run

    if race := unfinished_race(run):
        given = {
            "steps": steps,
            "device": device,
            "progress": progress,
            "env_kwargs": env_kwargs and _pairs(env_kwargs),
        }
        return _report(resume_race(run, race, env, _ray(ray), given))
    plan = saved_plan(tx.Run(run), env, env_kwargs=_pairs(env_kwargs or ()), callbacks=callbacks).with_run(steps=total)
    _report(continue_run(tx.Run(run), plan, device, progress, may_change_env=env_kwargs is not None))


def _pairs(words: Sequence[str]) -> Values:
    try:
        return read_pairs(" ".join(words))
    except UsageError:
        raise
    except ValueError:
        raise UsageError(f"--env-kwargs takes NAME=VALUE pairs, not {' '.join(words)!r}.") from None


def _print_json(content: Values) -> None:
    from tianshou_ext.store.verdict_file import without_nan

    print(json.dumps(without_nan(content)))


def _eval(
    run: Positional[Path],
    episodes: int = 100,
    seed: int = 0,
    best: bool = False,
    env: str | None = None,
    as_json: Annotated[bool, tyro.conf.arg(name="json")] = False,
    sample: bool = False,
    opponents: tuple[str, ...] = (),
    env_kwargs: tuple[str, ...] = (),
    log_info: tuple[str, ...] = (),
) -> None:
    """Score a run's policy on fresh episodes.

    Args:
        run: The run folder.
        episodes: How many episodes to play.
        seed: Decides the episodes.
        best: Use the best evaluated policy, not the one that the run delivers.
        env: Another env with the same spaces.
        as_json: Print one JSON object.
        sample: Act as in training, not by the likeliest action.
        opponents: Who plays the other agents: random, a run folder or MODULE:NAME, or AGENT=WHO pairs.
        env_kwargs: NAME=VALUE arguments for the env, over the run's own.
        log_info: More keys of info to report, such as cost:sum.
    """
    result = tx.evaluate(
        run,
        episodes=episodes,
        seed=seed,
        best=best,
        env=env,
        deterministic=False if sample else None,
        opponents=" ".join(opponents) or None,
        env_kwargs=_pairs(env_kwargs),
        log_info=log_info,
    )

    def summary(returns: np.ndarray) -> dict[str, float]:
        return {name: float(getattr(returns, name)()) for name in ("mean", "std", "min", "max")}

    overall = summary(result.returns)
    agents = {name: summary(r) for name, r in result.agent_returns.items()}
    overall |= {"low": result.low, "high": result.high}
    info = {key: summary(values) for key, values in result.info.items()}
    if as_json:
        details = {"info": info, "outcomes": result.outcomes} | {
            "episodes": episodes,
            "mean_length": float(result.lengths.mean()),
            "agents": agents,
        }
        _print_json(overall | details | {"returns": result.returns.tolist(), "seeds": result.seeds})
        return
    for name, values in {
        f"Return over {episodes} episodes": overall,
        **agents,
        **{f"info/{key}": values for key, values in info.items()},
    }.items():
        print(
            f"{name if name.isprintable() else repr(name)}: "
            + ", ".join(f"{key} {value:.4g}" for key, value in values.items())
        )
    for seat, counts in result.outcomes.items():
        print(f"As {seat!r}: " + ", ".join(f"{count} {name}" for name, count in counts.items()))


def _compare(
    players: Positional[list[str]],
    env: str | None = None,
    env_kwargs: tuple[str, ...] = (),
    episodes: int = 100,
    seed: int = 0,
    best: bool = False,
    log_info: tuple[str, ...] = (),
    opponents: tuple[str, ...] = (),
    as_json: Annotated[bool, tyro.conf.arg(name="json")] = False,
) -> None:
    """Play runs, rules and random play on the same episodes.

    Args:
        players: Run folders, MODULE:NAME rules, or random. NAME=WHO gives one a name.
        env: Where they play. Default: the runs' own env.
        env_kwargs: NAME=VALUE arguments for the env.
        episodes: How many episodes each plays.
        seed: Decides the episodes.
        best: Use each run's best evaluated policy, not the one that it delivers.
        log_info: Keys of info to report, such as cost:sum.
        opponents: Who plays the other agents: random, a run folder or MODULE:NAME, or AGENT=WHO pairs.
        as_json: Print one JSON object.
    """
    pairs = [(word, word) if Path(word).exists() or "=" not in word else word.split("=", 1) for word in players]
    if len(named := dict(pairs)) < len(pairs):  # type: ignore[arg-type]
        raise UsageError("Two players have the same name. Name them apart, as NAME=WHO.")
    options: Values = {"episodes": episodes, "seed": seed, "best": best, "log_info": log_info}
    result = tx.compare(
        named, env=env, env_kwargs=_pairs(env_kwargs) or None, opponents=" ".join(opponents) or None, **options
    )
    if not as_json:
        print(result)
        return
    each = {
        name: {"mean": own.mean, "low": own.low, "high": own.high, "returns": own.returns.tolist(), "seeds": own.seeds}
        | {"info": {key: values.tolist() for key, values in own.info.items()}, "outcomes": own.outcomes}
        for name, own in result.items()
    }
    differences = {a: {b: result.difference(a, b)._asdict() for b in result if b != a} for a in result}
    _print_json({"players": each, "differences": differences, "score": result.score, "notes": result.notes})


def _check(
    env: Positional[str], env_kwargs: tuple[str, ...] = (), seed: int = 0, opponents: tuple[str, ...] = ()
) -> None:
    """Find what is wrong with an env, before any training.

    Args:
        env: A Gymnasium id, a PettingZoo id, or my_module:make_env.
        env_kwargs: NAME=VALUE arguments for the env.
        seed: Decides the episodes.
        opponents: Who plays the other agents: random, a run folder or MODULE:NAME, or AGENT=WHO pairs.
    """
    tx.check(env, env_kwargs=_pairs(env_kwargs), seed=seed, opponents=" ".join(opponents) or None)


def _write_report(
    run: Positional[Path],
    out: Path | None = None,
    env: str | None = None,
    env_kwargs: tuple[str, ...] = (),
    baseline: tuple[str, ...] = (),
    episodes: int = 50,
    log_info: tuple[str, ...] = (),
) -> None:
    """Write one web page that shows whether the agent is any good.

    Args:
        run: The run folder.
        out: The page's file. Default: report.html in the run folder.
        env: Another env with the same spaces.
        env_kwargs: NAME=VALUE arguments for the env, over the run's own.
        baseline: A MODULE:NAME rule or a run folder, or AGENT=WHO pairs. Default: the run's own.
        episodes: How many episodes each player plays.
        log_info: More keys of info to report, such as cost:sum.
    """
    options: Values = {"env": env, "env_kwargs": _pairs(env_kwargs), "episodes": episodes, "log_info": log_info}
    print(f"Wrote {tx.report(run, out, baseline=' '.join(baseline) or None, **options)}")


def _record(
    run: Positional[Path],
    out: Path | None = None,
    episodes: int = 1,
    seed: int = 0,
    best: bool = False,
    max_frames: int = 1000,
    env: str | None = None,
) -> None:
    """Record the agent as a GIF or an MP4.

    Args:
        run: The run folder.
        out: A .gif or .mp4 file. Default: agent.gif in the run folder.
        episodes: How many episodes to play.
        seed: Decides the episodes.
        best: Use the best evaluated policy, not the one that the run delivers.
        max_frames: Stop after this many frames.
        env: Another env with the same spaces.
    """
    print(f"Wrote {tx.record(run, out, episodes=episodes, seed=seed, best=best, max_frames=max_frames, env=env)}")


def _export(run: Positional[Path], out: Path | None = None, best: bool = False, encoder: str | None = None) -> None:
    """Export the policy to ONNX.

    Args:
        run: The run folder.
        out: The model's file. Default: policy.onnx in the run folder.
        best: Use the best evaluated policy, not the one that the run delivers.
        encoder: MODULE:NAME of the run's own encoder, if it has one.
    """
    for file in tx.export(run, out, best=best, encoder=encoder):
        print(f"Wrote {file}")


def _plot(runs: Positional[list[Path]], out: Path | None = None, metric: str | None = None) -> None:
    """Draw learning curves, grouped over seeds.

    Args:
        runs: Run folders, or folders that hold some.
        out: The picture's file. Default: curves.png in the first folder.
        metric: A column of metrics.csv. Default: eval/score.
    """
    print(f"Wrote {tx.plot(runs, out, metric=metric)}")


def _plain(function: Callable[..., None]) -> Callable[[Sequence[str], str], None]:
    def command(args: Sequence[str], prog: str) -> None:
        @functools.wraps(function)
        def bind(*positional: object, **named: object) -> Callable[[], None]:
            return lambda: function(*positional, **named)

        parse(bind, args, prog)()  # Called outside the parser, which captures what it prints.

    return command


COMMANDS: dict[str, tuple[Callable[[Sequence[str], str], None], str | None]] = {
    "check": (_plain(_check), _check.__doc__),
    "train": (train_command, TrainOptions.__doc__),
    "resume": (_plain(_resume), _resume.__doc__),
    "eval": (_plain(_eval), _eval.__doc__),
    "compare": (_plain(_compare), _compare.__doc__),
    "report": (_plain(_write_report), _write_report.__doc__),
    "record": (_plain(_record), _record.__doc__),
    "export": (_plain(_export), _export.__doc__),
    "plot": (_plain(_plot), _plot.__doc__),
    "sweep": (sweep_command, SweepOptions.__doc__),
}
