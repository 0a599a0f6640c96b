"""What a run shows its callbacks, and the rules that end it early."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tianshou.utils import BaseLogger

from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.algorithms.base.run import RunSettings
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.environment import Envs
from tianshou_ext.references import find, is_unnamed


@dataclass
class Progress:
    """The run, just after a row of metrics.csv."""

    step: int
    metrics: dict[str, float]
    """That row, without its empty cells."""
    algorithm: Learner
    envs: Envs
    """The training envs, with `get_env_attr(name)` and `set_env_attr(name, value)`."""
    stopping: bool = False

    def stop(self) -> None:
        """End the run here, as a complete one."""
        self.stopping = True


def reason_to_stop(run: RunSettings, score: float | None, stale: int, seconds: float) -> str:
    """`score` is None between evaluations, and `stale` counts those since the best."""
    if score is not None and run.stop_at is not None and score >= run.stop_at:
        return f"the score {score:.6g} reached stop_at={run.stop_at:g}"
    if score is not None and run.patience and stale >= run.patience:
        return f"patience={run.patience} evaluations brought no new best score"
    return f"max_seconds={run.max_seconds:g} had passed" if run.max_seconds and seconds >= run.max_seconds else ""


def watchers(run: RunSettings) -> tuple[list[Callable[[Progress], object]], BaseLogger | None]:
    """The run's callbacks and its logger. It goes on without those that could not be kept."""

    def found(reference: object, setting: str) -> Any:
        if not is_unnamed(reference):
            return find(reference, setting)
        warnings.warn(
            f"The run goes on without {reference}, which cannot be imported. To keep it, pass {setting}= again.",
            stacklevel=2,
        )
        return None

    callbacks, logger = [found(code, "callbacks") for code in run.callbacks], found(run.logger, "logger")
    logger = logger() if callable(logger) else logger
    if logger is not None and not isinstance(logger, BaseLogger):
        raise UsageError(f"logger must be a Tianshou logger, such as WandbLogger, not {type(logger).__name__}.")
    return [callback for callback in callbacks if callback is not None], logger
