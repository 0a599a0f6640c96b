"""The report's pictures, each as its description and a PNG in base64."""

import base64
import contextlib
import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from tianshou_ext.judging.comparison import Comparison
from tianshou_ext.judging.report.responses import Response

Picture = tuple[str, str]
COLORS = {"agent": "#1f6fc0", "baseline": "#d9730d", "constant": "#7a54b3", "random": "#6b7480"}
_MOST_CHOICES = 6


@contextlib.contextmanager
def plain_text() -> Iterator[None]:
    """A $ in a name stays a $. A letter that the font lacks is still in the picture's description."""
    with rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _axes(title: str, xlabel: str, width: float = 4.0) -> Axes:
    axes = Figure(figsize=(width, 2.6 if width <= 4 else 3.2), layout="constrained").add_subplot(
        xlabel=textwrap.shorten(xlabel, 48)
    )
    axes.set_title(textwrap.fill(title, 42, max_lines=2), fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _encoded(figure: object) -> str:
    assert isinstance(figure, Figure)
    figure.savefig(data := io.BytesIO(), format="png", dpi=130, metadata={"Software": None})
    return base64.b64encode(data.getvalue()).decode()


def differences(comparison: Comparison, name: str, words: str) -> Picture:
    gaps = np.sort(comparison.scores["agent"] - comparison.scores[name])
    axes = _axes(
        title := f"The agent less {words}: ahead in {(gaps > 0).sum()} of {len(gaps)} episodes",
        "episodes, in order of the difference",
    )
    axes.bar(np.arange(len(gaps)) + 1, gaps, color=np.where(gaps > 0, "#23813b", "#bd2f22").tolist())
    axes.axhline(0, color="black", linewidth=0.8)
    return title, _encoded(axes.figure)


def yardstick_lines(axes: Axes, scores: Mapping[str, float]) -> None:
    for name, score in scores.items():
        if name != "agent":
            axes.axhline(score, color=COLORS[name], linestyle="--", linewidth=1.2, label=name)


def curve(metrics: Mapping[str, np.ndarray], scores: Mapping[str, float], rival: str, score: str) -> str:
    """Its scale is the agent's and the rival's. Random play, or an untrained agent, may lose a hundred times more."""
    logged = {name: ~np.isnan(metrics.get(name, np.zeros(0))) for name in ("eval/score", "train/return")}
    if not (name := next((name for name, rows in logged.items() if rows.any()), "")):
        return ""
    axes = _axes("", "steps of practice", width=6.4)
    values = metrics[name][logged[name]]
    axes.plot(metrics["step"][logged[name]], values, color=COLORS["agent"], marker="o", markersize=3, label="agent")
    scores = scores if name == "eval/score" or score == "mean" else {}
    kept = np.r_[values[len(values) // 4 :], [scores[who] for who in ("agent", rival) if who in scores]]
    reach = 3 * np.ptp(kept) or np.inf
    axes.set_ylim(*_with_margin(np.r_[kept, values[np.abs(values - kept.mean()) <= reach]]))
    low, high = axes.get_ylim()
    yardstick_lines(axes, {who: own for who, own in scores.items() if low <= own <= high})
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_ylabel(score if score != "mean" and name == "eval/score" else "return")
    axes.legend(fontsize="small")
    return _encoded(axes.figure)


def _with_margin(values: np.ndarray) -> tuple[float, float]:
    margin = 0.08 * np.ptp(values) or 0.05 * abs(values[0]) or 1.0
    return values.min() - margin, values.max() + margin


def series(field: str, values: Mapping[str, np.ndarray]) -> Picture:
    axes = _axes(field, "step")
    for name, own in reversed(list(values.items())):
        marker = "." if np.isfinite(own).sum() < 30 else None
        axes.plot(own, color=COLORS[name], label=name, linewidth=1.2, marker=marker)
    axes.legend(fontsize="x-small")
    return field, _encoded(axes.figure)


def scatter(title: str, xlabel: str, points: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Picture:
    axes = _axes(title, xlabel)
    for name, (x, y) in points.items():
        axes.scatter(
            x, y, s=4, alpha=0.3, linewidths=0, label=name, color=COLORS["random" if name == "logs" else "agent"]
        )
    axes.legend(fontsize="x-small", markerscale=3)
    return title, _encoded(axes.figure)


def response(moved: Response) -> Picture:
    axes = _axes(title := f"{moved.action} against {moved.field}", moved.field)
    if moved.is_choice:
        choices, counts = np.unique(moved.taken, return_counts=True)
        for choice in np.sort(choices[np.argsort(-counts)[:_MOST_CHOICES]]):
            axes.plot(moved.values, (moved.taken == choice).mean(1), marker=".", label=f"chooses {choice:g}")
        axes.set_ylabel("share of situations")
        axes.legend(fontsize="x-small")
    else:
        axes.plot(moved.values, moved.taken, color=COLORS["agent"], alpha=0.15, linewidth=1)
        axes.plot(moved.values, moved.taken.mean(1), color=COLORS["agent"], linewidth=2.2)
    return title, _encoded(axes.figure)


def frames(title: str, by_step: Mapping[int, np.ndarray]) -> Picture:
    figure = Figure(figsize=(4, 1.6), layout="constrained")
    figure.suptitle(textwrap.shorten(title, 48), fontsize="medium")
    for number, (step, frame) in enumerate(by_step.items(), start=1):
        while frame.ndim > 3:
            frame = frame[-1]
        frame = (
            np.moveaxis(frame, int(np.argmin(frame.shape[::-1]) * -1 - 1), -1) if frame.ndim == 3 else frame[..., None]
        )
        frame = (frame.astype(float) - frame.min()) / (np.ptp(frame.astype(float)) or 1)
        axes = figure.add_subplot(1, len(by_step), number, xticks=[], yticks=[], xlabel=f"step {step}")
        axes.imshow(frame if frame.shape[-1] == 3 else frame.mean(-1), cmap="gray")
    return title, _encoded(figure)
