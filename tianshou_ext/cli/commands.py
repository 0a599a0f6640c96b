"""One function per command: parse, call, print. Torch is imported only once the words have passed a first check."""

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import tyro
from tyro.conf import Positional

import tianshou_ext as tx
from tianshou_ext.cli.flags import parse
from tianshou_ext.cli.training import (
    SweepOptions,
    TrainOptions,
    env_pairs,
    resume_command,
    sweep_command,
    train_command,
)
from tianshou_ext.errors import UsageError
from tianshou_ext.settings.declared import Values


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
        env_kwargs=env_pairs(env_kwargs),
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
        named, env=env, env_kwargs=env_pairs(env_kwargs) or None, opponents=" ".join(opponents) or None, **options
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
    tx.check(env, env_kwargs=env_pairs(env_kwargs), seed=seed, opponents=" ".join(opponents) or None)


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
    options: Values = {"env": env, "env_kwargs": env_pairs(env_kwargs), "episodes": episodes, "log_info": log_info}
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
    "resume": (_plain(resume_command), resume_command.__doc__),
    "eval": (_plain(_eval), _eval.__doc__),
    "compare": (_plain(_compare), _compare.__doc__),
    "report": (_plain(_write_report), _write_report.__doc__),
    "record": (_plain(_record), _record.__doc__),
    "export": (_plain(_export), _export.__doc__),
    "plot": (_plain(_plot), _plot.__doc__),
    "sweep": (sweep_command, SweepOptions.__doc__),
}
