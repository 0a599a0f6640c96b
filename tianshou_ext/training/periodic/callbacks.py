"""The user's callbacks and logger, and what a run shows them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

from tianshou.utils import BaseLogger

from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.run import RunSettings
from tianshou_ext.prepare.environment import Envs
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
    """The run's callbacks and logger. A callback may shape what is learnt, so it must be there. A logger need not."""
    if lost := [code for code in run.callbacks if is_unnamed(code)]:
        raise UsageError(
            f"This run's callback {lost[0]} cannot be imported. Give it again as callbacks=, or go on without it by "
            "giving callbacks=[]."
        )
    callbacks = [find(code, "callbacks") for code in run.callbacks]
    if is_unnamed(run.logger):
        warnings.warn(
            f"The run goes on without {run.logger}, which cannot be imported. To keep it, pass logger= again.",
            stacklevel=2,
        )
        return callbacks, None
    logger = find(run.logger, "logger")
    logger = logger() if callable(logger) else logger
    if logger is not None and not isinstance(logger, BaseLogger):
        raise UsageError(f"logger must be a Tianshou logger, such as WandbLogger, not {type(logger).__name__}.")
    return callbacks, logger
