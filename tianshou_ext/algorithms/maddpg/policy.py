from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_ext.algorithms.base.policy import SQUASHED_REACH, TeamPolicy
from tianshou_ext.algorithms.maddpg.networks import OwnActors, TeamNetwork
from tianshou_ext.algorithms.maddpg.settings import MADDPGConfig, MADDPGExploration
from tianshou_ext.collect.acting import Decision
from tianshou_ext.nets.distributions import ILLEGAL_LOGIT
from tianshou_ext.spaces.team import Team
from tianshou_ext.tree import Fields, Tree


class MADDPGPolicy(TeamPolicy):
    """Every agent's actor. Each sees only its own observation.

    `actors` maps each agent to a network that gives raw outputs: logits for a discrete action, and
    values that tanh squashes for a Box. The spaces are those of a `ParallelEnvAdapter`.
    `exploration` takes the settings `exploration`, `exploration_noise` and `ou_theta`.
    """

    is_box: Tensor
    choice_columns: Tensor
    choice_exists: Tensor
    column_slot: Tensor
    imitation_limit = SQUASHED_REACH

    def __init__(
        self,
        *,
        actors: Mapping[Hashable, nn.Module] | TeamNetwork,
        observation_space: Space,
        action_space: Space,
        normalize_obs: bool = MADDPGConfig.normalize_obs,
        **exploration: object,
    ) -> None:
        self.team = team = Team(observation_space, action_space)
        super().__init__(action_space, observation_space, normalize_obs, action_scaling=False)
        self.actions.open_up()
        self.actors: Any = actors if isinstance(actors, TeamNetwork) else OwnActors(team, actors)
        self.exploration = MADDPGExploration.parse(exploration)
        self.has_box = bool(team.column_is_box.any())
        self.has_choices = bool(len(team.choice_columns))
        slots = np.zeros(team.size, int)
        slots[team.choice_columns[team.choice_exists]] = np.flatnonzero(team.choice_exists)
        tables = {
            "is_box": team.column_is_box,
            "choice_columns": team.choice_columns,
            "choice_exists": team.choice_exists,
        }
        for name, table in (tables | {"column_slot": slots}).items():
            self.register_buffer(name, torch.as_tensor(table, device=self.runner.device), persistent=False)

    def squash(
        self, raw: Tensor, legal: Tensor | None, noise: Tensor | None, temperature: float | None = None
    ) -> Tensor:
        """Joint actions from raw outputs: tanh for a Box, and one-hot for the best noisy logit.

        With a `temperature`, one-hot actions carry the gradient of a Gumbel-softmax.
        """
        if not self.has_choices:
            return raw.tanh()
        logits = raw if noise is None else raw + noise
        logits = logits if legal is None else logits.where(legal != 0, ILLEGAL_LOGIT)
        logits = logits.index_select(-1, self.choice_columns.flatten()).unflatten(-1, self.choice_columns.shape)
        logits = logits.where(self.choice_exists, -torch.inf)
        one_hot = torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1.0)
        if temperature is not None:
            soft = (logits / temperature).softmax(-1)
            one_hot = one_hot + (soft - soft.detach())
        one_hot = one_hot.flatten(-2).index_select(-1, self.column_slot)
        return raw.tanh().where(self.is_box, one_hot) if self.has_box else one_hot

    def output(self, inputs: Fields) -> Tensor:
        return self.actors.forward(inputs["obs"]["agents"])

    def mean_or_logits(self, output: Tensor) -> Tensor:
        return output.tanh().where(self.is_box, output)

    def compute(self, inputs: Fields) -> dict[str, Tensor]:
        obs = self.normalized(inputs["obs"])
        raw = self.actors.forward(obs["agents"])
        return {"act": self.squash(raw, obs.get("legal"), None), "logits": raw}

    def raw_action(self, agent: int, obs: Tree) -> Tensor:
        if self.normalizer is not None:
            obs = self.normalizer.subtree(obs, "agents", f"agent_{agent}")
        return self.actors.alone(agent, obs)

    def _finish(self, decision: Decision, previous_state: Fields | None) -> None:
        settings = self.exploration
        if settings.exploration == "ou":
            noise = np.zeros_like(decision.act) if previous_state is None else previous_state["ou_noise"]
            if self.is_sampling:
                noise = (1 - settings.ou_theta) * noise + self._gaussian(noise.shape)
            decision.state["ou_noise"] = noise

    def _gaussian(self, shape: tuple[int, ...]) -> np.ndarray:
        return self.exploration.exploration_noise * self.rng.standard_normal(shape, dtype=np.float32)

    def explore(self, decision: Decision) -> np.ndarray:
        if not self.is_within_training_step:
            return decision.act
        box = decision.act
        scores = decision.outputs["logits"]
        if self.has_box:
            box = box + (decision.state["ou_noise"] if "ou_noise" in decision.state else self._gaussian(box.shape))
        if self.has_choices:
            scores = scores + self.rng.gumbel(size=scores.shape)
        return self.team.one_hot(box.clip(-1, 1), scores, decision.inputs["obs"].get("legal"))

    def random_actions(self, decision: Decision) -> np.ndarray:
        draws = self.rng.uniform(-1, 1, decision.act.shape)
        return self.team.one_hot(draws, draws, decision.inputs["obs"].get("legal"))

    def map_action_inverse(self, act: Any) -> np.ndarray:
        return self.team.one_hot(act.clip(-1, 1), act)
