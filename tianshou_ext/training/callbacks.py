"""The user's callbacks and logger, and what a run shows them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tianshou.utils import BaseLogger

from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.environment import Envs
from tianshou_ext.plan.run import RunSettings
from tianshou_ext.settings.references import find, is_unnamed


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


Watchers = tuple[list[Callable[[Progress], object]], BaseLogger | None]


def watchers(run: RunSettings) -> Watchers:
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
