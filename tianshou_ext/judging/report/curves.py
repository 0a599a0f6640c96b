"""Learning curves, grouped over seeds."""

import os
import typing
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.inference.intervals import mean_band
from tianshou_ext.plan.table import entry_for
from tianshou_ext.settings.declared import Shapes, Values, keyword_arguments
from tianshou_ext.settings.public import shown_settings
from tianshou_ext.store.archive import check_writable
from tianshou_ext.store.config_file import CONFIG, read_config
from tianshou_ext.store.folder import Run

if typing.TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_POINTS = 300
_MAX_PANELS_ACROSS = 3
_MAX_LABEL_SETTINGS = 4


def plot(
    paths: str | os.PathLike | Iterable[str | os.PathLike],
    out: str | os.PathLike | None = None,
    *,
    metric: str | None = None,
) -> Path:
    """Draw runs, or folders of runs, with one panel per env, by default to curves.png in the first path.

    Runs that differ only in their seed are one curve: the mean, with its 95% interval. Dashed lines are
    the yardsticks of their verdicts.
    `metric` is a column of metrics.csv: eval/score, or train/return for runs never evaluated.
    """
    from matplotlib.backend_bases import FigureCanvasBase

    from tianshou_ext.judging.report.pictures import plain_text

    folders = [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
    runs = _find_runs(folders)
    target = folders[0] / "curves.png" if out is None else Path(out)
    if target.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise UsageError(f"{target} is not a picture's name. End it with .png, .svg or .pdf.")
    tables = [run.metrics() for run in runs]
    columns = {name for table in tables for name, values in table.items() if not np.isnan(values).all()}
    metric = f"eval/{metric}" if f"eval/{metric}" in columns and metric not in columns else metric
    metric = metric or ("eval/score" if "eval/score" in columns else "train/return")
    if metric not in columns:
        raise unknown("metric", metric, columns, "These runs have logged no value of it.")

    panels: dict[str, list[tuple[Values, np.ndarray, np.ndarray]]] = defaultdict(list)
    yardsticks: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    titles: dict[str, str] = {}
    for run, table in zip(runs, tables, strict=True):
        config = read_config(run.path / CONFIG)
        alike = {"format", "seed", *entry_for(config["algorithm"]).shaping(Shapes.NOTHING)}
        config = {name: value for name, value in config.items() if name not in alike}
        if metric in table and (logged := ~np.isnan(table[metric])).any():
            env = config.pop("env") or _unnamed(run)
            kwargs = keyword_arguments(config.pop("env_kwargs"))
            title = titles.setdefault(repr((env, kwargs)), _title(env, kwargs, titles.values()))
            panels[title].append((shown_settings(config), table["step"][logged], table[metric][logged]))
            of_returns = metric in ("eval/return", "train/return") and config.get("score", "mean") == "mean"
            if (metric == "eval/score" or of_returns) and (verdict := run.verdict):
                for name, score in verdict.scores.items():
                    yardsticks[title][name].append(score)
    check_writable(target)
    with plain_text():
        _figure(panels, yardsticks, metric).savefig(target, dpi=100)
    return target


def _figure(
    panels: dict[str, list[tuple[Values, np.ndarray, np.ndarray]]],
    yardsticks: dict[str, dict[str, list[float]]],
    metric: str,
) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    from tianshou_ext.judging.report.pictures import yardstick_lines

    across = min(len(panels), _MAX_PANELS_ACROSS)
    down = -(-len(panels) // across)
    figure = Figure(figsize=(6.4 if across == 1 else 4.8 * across, 3.8 * down), layout="constrained")
    colors: dict[str, str] = {}  # A label keeps its colour in every panel.
    for number, (title, curves) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(down, across, number, title=title, xlabel="env steps", ylabel=metric)
        groups = defaultdict(list)
        for config, steps, values in curves:
            groups[_label(config, [other for other, _, _ in curves])].append((steps, values))
        for label, members in groups.items():
            _draw(axes, label, colors.setdefault(label, f"C{len(colors)}"), members)
        yardstick_lines(axes, {name: float(np.mean(scores)) for name, scores in yardsticks[title].items()})
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    return figure


def _title(env: str, kwargs: Values, taken: Collection[str]) -> str:
    """Only with the arguments that are numbers, since text may be a secret."""
    title = " ".join([env, *(f"{name}={value}" for name, value in kwargs.items() if isinstance(value, int | float))])
    return f"{title} ({len(taken) + 1})" if title in taken else title


def _unnamed(run: Run) -> str:
    """For a run that names no env. Only the seeds of a sweep are known to share one."""
    return f"the env of {(run.path.parent.parent if run.path.name.startswith('seed-') else run.path).name}"


def _find_runs(folders: list[Path]) -> list[Run]:
    found: list[Path] = []
    for folder in folders:
        inside = [folder] if (folder / CONFIG).exists() else sorted(path.parent for path in folder.rglob(CONFIG))
        if not inside:
            raise UsageError(f"There is no run in {folder}.")
        found += [path.resolve() for path in inside]
    if not found:
        raise UsageError("Name at least one run folder to plot.")
    return [Run(path) for path in dict.fromkeys(found)]


def _label(config: Values, others: list[Values]) -> str:
    """The algorithm, and the settings that tell this run from others of the same algorithm."""
    rivals = [other for other in others if other["algorithm"] == config["algorithm"]]
    parts = [f"{name}={value}" for name, value in config.items() if any(o.get(name) != value for o in rivals)]
    lines = [", ".join(parts[i : i + _MAX_LABEL_SETTINGS]) for i in range(0, len(parts), _MAX_LABEL_SETTINGS)]
    return " ".join([config["algorithm"], "\n".join(lines)]).strip()


def _draw(axes: "Axes", label: str, color: str, members: list[tuple[np.ndarray, np.ndarray]]) -> None:
    # Only as far as every seed has come, or the mean would jump where one ends.
    grid = min((steps for steps, _ in members), key=lambda steps: steps[-1])
    if len(grid) > _MAX_POINTS:
        grid = np.linspace(grid[0], grid[-1], _MAX_POINTS)
    values = np.array([np.interp(grid, steps, series) for steps, series in members])
    label += f" ({len(members)} seeds)" if len(members) > 1 else ""
    axes.plot(grid, values.mean(0), label=label, color=color, marker="o" if len(grid) < 30 else None, markersize=3)
    axes.fill_between(grid, *mean_band(values), color=color, alpha=0.2, linewidth=0)
