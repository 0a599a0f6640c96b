"""Our algorithms under Tianshou's high-level `Experiment`."""

from typing import Any, Unpack

from tianshou.algorithm.algorithm_base import OnPolicyAlgorithm
from tianshou.highlevel import experiment
from tianshou.highlevel.algorithm import AlgorithmFactory, OffPolicyAlgorithmFactory, OnPolicyAlgorithmFactory
from tianshou.highlevel.config import OffPolicyTrainingConfig, OnPolicyTrainingConfig, TrainingConfig
from tianshou.highlevel.env import EnvFactory, Environments

from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.plan.table import entry_for
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.keywords import AlgorithmKeywords


class _FromSpaces:
    kind: type[Learner]
    settings: Values

    def _create_algorithm(self, envs: Environments, device: Any) -> Learner:
        """The experiment has seeded torch, which `from_spaces` takes its seed from."""
        return self.kind.from_spaces(
            envs.get_observation_space(), envs.get_action_space(), device=device, **self.settings
        )


class _OnPolicy(_FromSpaces, OnPolicyAlgorithmFactory):
    pass


class _OffPolicy(_FromSpaces, OffPolicyAlgorithmFactory):
    pass


class ExperimentBuilder(experiment.ExperimentBuilder):
    """Like Tianshou's own builders. `algorithm` is a name such as "ppo", and `settings` go to its `from_spaces`."""

    def __init__(
        self,
        algorithm: str,
        env_factory: EnvFactory,
        experiment_config: experiment.ExperimentConfig | None = None,
        training_config: TrainingConfig | None = None,
        **settings: Unpack[AlgorithmKeywords],
    ) -> None:
        self._kind = entry_for(algorithm).algorithm
        self._settings = dict(settings)
        for name in self._settings.keys() - {"recipe", "compile", "gradient_steps", *self._kind.Config.hints()}:
            raise unknown("setting", name, self._kind.Config.hints(), "Those of a run go in the two configs.")
        needed = OnPolicyTrainingConfig if issubclass(self._kind, OnPolicyAlgorithm) else OffPolicyTrainingConfig
        if not isinstance(training_config, needed | None):
            raise UsageError(f"{algorithm} needs an {needed.__name__}, not {type(training_config).__name__}.")
        super().__init__(env_factory, experiment_config, training_config)
        self.with_name(self._name.replace("Experiment", self._kind.__name__, 1))

    def _create_training_config(self) -> TrainingConfig:
        return OnPolicyTrainingConfig() if issubclass(self._kind, OnPolicyAlgorithm) else OffPolicyTrainingConfig()

    def _create_algorithm_factory(self) -> AlgorithmFactory:
        if self._optim_factory is not None:
            raise UsageError("These algorithms build their own Adam. Set lr in place of with_optim_default.")
        kind = _OnPolicy if issubclass(self._kind, OnPolicyAlgorithm) else _OffPolicy
        factory = kind(self._training_config, self._get_optim_factory())
        factory.kind = self._kind
        factory.settings = self._settings
        return factory
