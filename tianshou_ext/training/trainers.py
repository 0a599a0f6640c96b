"""Tianshou's trainers, set up to hand a run its statistics and to call it between collections."""

from collections.abc import Callable

from tianshou.algorithm.algorithm_base import OffPolicyAlgorithm, OnPolicyAlgorithm, TrainingStats
from tianshou.data import Collector, CollectStats
from tianshou.trainer import (
    OffPolicyTrainer,
    OffPolicyTrainerParams,
    OnlineTrainer,
    OnPolicyTrainer,
    OnPolicyTrainerParams,
    Trainer,
)

from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.algorithms.base.run import RunSettings
from tianshou_ext.settings import Values

_FOREVER = 2**62


class _Unlogged(OnlineTrainer._TrainingStepResult):
    def get_collect_stats(self) -> None:  # type: ignore[override]
        """The trainer would copy them for a logger that it does not have."""


class _Reporting(OnlineTrainer):
    """Replaces the smoothing and formatting that a trainer does after every collection."""

    on_collected: Callable[[CollectStats], None]
    on_updated: Callable[[TrainingStats], None]

    def _update_moving_avg_stats_and_log_update_data(self, update_stat: TrainingStats) -> None:
        self.on_updated(update_stat)

    def _collect_training_data(self) -> CollectStats:
        self.on_collected(stats := super()._collect_training_data())
        return stats

    def _training_step(self) -> OnlineTrainer._TrainingStepResult:
        return _Unlogged(super()._training_step().get_collect_stats(), None, False)

    def _create_epoch_pbar_data_dict(self, training_step_result: Trainer._TrainingStepResult) -> dict[str, str]:
        return {}


class _OffPolicy(_Reporting, OffPolicyTrainer):
    def _update_step(self, collect_stats: object) -> TrainingStats:
        """One call per collection, in which the algorithm makes all the gradient steps that are owed."""
        return self._sample_and_update(self.params.training_collector.buffer)


class _OnPolicy(_Reporting, OnPolicyTrainer):
    pass


def make_trainer(
    algorithm: Learner,
    collector: Collector,
    run: RunSettings,
    before_collection: Callable[[], None],
    on_collected: Callable[[CollectStats], None],
    on_updated: Callable[[TrainingStats], None],
) -> "_OffPolicy | _OnPolicy":
    """A trainer that runs until `before_collection` raises."""
    shared: Values = {
        "training_collector": collector,
        "training_fn": lambda epoch, step: before_collection(),
        "batch_size": run.batch_size,
        "max_epochs": 1,
        "epoch_num_steps": _FOREVER,
        "show_progress": False,
        "verbose": False,
    }
    trainer: _OffPolicy | _OnPolicy
    if isinstance(algorithm, OffPolicyAlgorithm):
        trainer = _OffPolicy(algorithm, OffPolicyTrainerParams(**shared))
    else:
        assert isinstance(algorithm, OnPolicyAlgorithm)
        trainer = _OnPolicy(algorithm, OnPolicyTrainerParams(**shared, update_step_num_repetitions=run.passes))
    trainer.on_collected, trainer.on_updated = on_collected, on_updated
    return trainer
