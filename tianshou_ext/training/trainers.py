"""Tianshou's trainers, set up to hand a run its statistics and to call it between collections."""

from collections.abc import Callable
from typing import Any, NoReturn

from tianshou.algorithm.algorithm_base import OffPolicyAlgorithm, TrainingStats
from tianshou.data import Collector, CollectStats
from tianshou.trainer import OffPolicyTrainer, OffPolicyTrainerParams, OnPolicyTrainer, OnPolicyTrainerParams

from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.errors import warn_once
from tianshou_ext.plan.run import RunSettings
from tianshou_ext.settings.declared import Values

_FOREVER = 2**62
_SHORTCUTS = ("_update_moving_avg_stats_and_log_update_data", "execute_epoch")


class _Reporting:
    """An algorithm or a collector that hands on what one of its methods returns."""

    def __init__(self, inner: object, method: str, report: Callable[[Any], None]) -> None:
        def reported(*args: object, **kwargs: object) -> object:
            report(stats := getattr(inner, method)(*args, **kwargs))
            return stats

        self._inner = inner
        vars(self).update({name: getattr(inner, name) for name in ("policy", "buffer") if hasattr(inner, name)})
        setattr(self, method, reported)

    def __getattr__(self, name: str) -> object:
        return getattr(self._inner, name)


class _Quiet:
    """Spares the smoothing, formatting and logging that a trainer does after every collection. A run needs none."""

    def _update_moving_avg_stats_and_log_update_data(self, update_stat: object) -> None:
        pass

    def execute_epoch(self) -> NoReturn:
        while True:
            self._training_step()  # type: ignore[attr-defined]


class _OffPolicy(_Quiet, OffPolicyTrainer):
    def _update_step(self, collect_stats: object) -> TrainingStats:
        """Without a progress bar around it."""
        return self.algorithm.update(self.params.training_collector.buffer, self.params.batch_size)


class _OnPolicy(_Quiet, OnPolicyTrainer):
    pass


def make_trainer(
    algorithm: Learner,
    collector: Collector,
    run: RunSettings,
    before_collection: Callable[[], int],
    on_collected: Callable[[CollectStats], None],
    on_updated: Callable[[TrainingStats], None],
) -> OffPolicyTrainer | OnPolicyTrainer:
    """A trainer that runs until `before_collection` raises. That gives the number of steps to collect."""

    def collected(stats: CollectStats) -> None:
        if isinstance(trainer, OffPolicyTrainer):  # One update, which makes all the gradient steps that are owed.
            trainer.params.update_step_num_gradient_steps_per_sample = 1 / max(1, stats.n_collected_steps)
        on_collected(stats)

    def before(epoch: int, step: int) -> None:
        trainer.params.collection_step_num_env_steps = before_collection()

    shared: Values = {
        "training_collector": _Reporting(collector, "collect", collected),
        "training_fn": before,
        "batch_size": run.batch_size,
        "max_epochs": 1,
        "epoch_num_steps": _FOREVER,
        "show_progress": False,
        "verbose": False,
    }
    if not all(hasattr(OffPolicyTrainer, name) for name in _SHORTCUTS):
        warn_once("This Tianshou's trainer has other hooks than are known here, so runs are a little slower.")
    reporting: Any = _Reporting(algorithm, "update", on_updated)
    trainer: OffPolicyTrainer | OnPolicyTrainer
    if isinstance(algorithm, OffPolicyAlgorithm):
        trainer = _OffPolicy(reporting, OffPolicyTrainerParams(**shared))
    else:
        trainer = _OnPolicy(reporting, OnPolicyTrainerParams(**shared, update_step_num_repetitions=run.passes))
    return trainer
