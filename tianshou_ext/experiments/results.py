"""A sweep's table: each point's score over its seeds, and the files that hold it."""

import contextlib
import csv
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tianshou_ext.errors import UsageError
from tianshou_ext.experiments.workers import Trial
from tianshou_ext.inference.intervals import interquartile_interval, interquartile_mean, mean_band
from tianshou_ext.judging.play.words import table, with_interval
from tianshou_ext.judging.report.curves import plot
from tianshou_ext.settings.declared import Values
from tianshou_ext.store.verdict_file import Difference


@dataclass(frozen=True)
class SweepRow:
    """One point of the grid. `scores` maps each finished seed to the score of the policy that it delivers."""

    settings: Values
    scores: dict[int, float]
    iqm: float
    low: float
    high: float
    difference: Difference | None = None
    """From the baseline, if there is one. Its interval holds the luck of the seeds and of the episodes."""
    costs: dict[str, Difference] = field(default_factory=dict)
    """By key of `limits`, an episode's sum, with an interval of the same kind. The baseline's is "baseline KEY"."""


@dataclass(frozen=True)
class Sweep:
    path: Path
    rows: list[SweepRow]
    failures: dict[Path, str]

    def __str__(self) -> str:
        extras = [_extras(row) for row in self.rows]
        names = list(dict.fromkeys(name for own in extras for name in own))
        lines = [["settings", "seeds", "IQM", "95% interval", *names]]
        for row, own in zip(self.rows, extras, strict=True):
            interval = "-" if np.isnan(row.low) else f"{row.low:.4g} to {row.high:.4g}"
            cells = [
                describe_point(row.settings),
                str(len(row.scores)),
                f"{row.iqm:.4g}" if row.scores else "-",
                interval,
            ]
            lines.append([*cells, *(with_interval(*own[name]) if name in own else "-" for name in names)])
        text = [table(lines)]
        text += [f"Failed: {path}: {reason.strip().splitlines()[-1]}" for path, reason in self.failures.items()]
        return "\n".join(text)


def _extras(row: SweepRow) -> dict[str, Difference]:
    """Its columns that only some sweeps have."""
    costs = {f"cost {name}": cost for name, cost in row.costs.items()}
    return ({"less baseline": row.difference} if row.difference else {}) | costs


def describe_point(point: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}".replace(", ", ",") for name, value in point.items()) or "default"


def _as_text(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _difference(gaps: list[list[float]]) -> Difference:
    """From [seed, episode]. All seeds meet the same episodes, so their luck does not show among the seeds."""
    by_seed = np.mean(gaps, 1)
    by_episode = np.mean(gaps, 0)
    middle = interquartile_mean(by_seed)
    among_seeds = interquartile_interval(by_seed)
    below, above = np.hypot(np.subtract(among_seeds, middle), np.subtract(mean_band(by_episode), by_episode.mean()))
    return Difference(middle, float(middle - below), float(middle + above))


def _costs(trials: list[Trial]) -> dict[str, Difference]:
    found: dict[str, Difference] = {}
    for what, prefix in (("costs", ""), ("baseline_costs", "baseline ")):
        if saved := [own for trial in trials if (own := trial.episodes_of(what))]:
            found |= {prefix + key: _difference([own[key] for own in saved]) for key in saved[0]}
    return found


def write_results(root: Path, points: list[tuple[Values, list[Trial]]]) -> Sweep:
    rows = []
    failures = {}
    finished = []
    for point, trials in points:
        scores = {}
        for trial in trials:
            if (score := trial.score()) is None:
                trial.fail("It ended without a score. On a cluster, out must be on storage that all nodes share.")
                failures[trial.folder] = trial.error_file.read_text("utf-8")
            else:
                scores[trial.plan.run.seed] = score
                finished.append(trial.folder)
        values = np.array(list(scores.values()))
        scored = [trial for trial in trials if trial.score() is not None]
        gaps = [gaps for trial in scored if (gaps := trial.episodes_of("less_baseline"))]
        iqm = interquartile_mean(values) if scores else np.nan
        difference = _difference(gaps) if gaps else None
        rows.append(SweepRow(point, scores, iqm, *interquartile_interval(values), difference, _costs(scored)))
    with open(root / "results.csv", "w", newline="", encoding="utf-8") as file:
        names = list(dict.fromkeys(name for row in rows for name in _extras(row)))
        header = [*points[0][0], "seeds", "iqm", "low", "high"]
        header += [name.replace(" ", "_") + end for name in names for end in ("", "_low", "_high")]
        lines = [[*map(_as_text, row.settings.values()), len(row.scores), row.iqm, row.low, row.high] for row in rows]
        for row, line in zip(rows, lines, strict=True):
            line += [cell for name in names for cell in _extras(row).get(name, ("",) * 3)]
        csv.writer(file).writerows([header, *lines])
    with contextlib.suppress(UsageError):  # No trial finished, or none logged a return.
        plot(finished, root / "curves.png")
    return Sweep(root, rows, failures)
