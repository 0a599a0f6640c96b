"""Any action as columns: the values of a Box, and then a column for each option of each choice."""

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from tianshou_ext.spaces.joint import AgentActions, JointActionSpace


class Columns:
    """The column layout of one agent's action, or of a team's joint action, which has this form already."""

    def __init__(self, space: Space) -> None:
        self.is_joint = isinstance(space, JointActionSpace)
        self.agents = agents = space.agents if isinstance(space, JointActionSpace) else [AgentActions("", space, 0)]
        self.column_agent = np.repeat(np.arange(len(agents)), [agent.size for agent in agents])
        self.size = len(self.column_agent)
        self.column_is_box = np.concatenate([np.arange(agent.size) < agent.box_size for agent in agents])
        # Every discrete choice of every agent, padded to one width, so that one argmax or softmax serves all.
        choices = [(choice.start, choice.stop) for agent in agents for choice in agent.choices]
        starts, stops = np.array(choices, int).reshape(-1, 2).T[..., None]
        columns = starts + np.arange((stops - starts).max(initial=1))
        self.choice_exists = columns < stops
        self.choice_columns = np.minimum(columns, stops - 1)

    def of(self, act: Tensor, lead: tuple[int, ...]) -> Tensor:
        """Columns from actions as a policy gives them, with the leading axes `lead`."""
        act = act.reshape(*lead, -1)
        agent = self.agents[0]
        if self.is_joint:
            return act
        options = [torch.arange(count, device=act.device) for count in agent.counts]
        hot = [act[..., agent.box_size + i, None] == own for i, own in enumerate(options)]
        return torch.cat([part.float() for part in (act[..., : agent.box_size], *hot)], -1)

    def one_hot(self, box: np.ndarray, scores: np.ndarray, legal: np.ndarray | None = None) -> np.ndarray:
        """`box` in the Box columns, and in each choice 1 for the best legal score and else 0."""
        act = np.where(self.column_is_box, box, 0).astype(np.float32)
        if len(self.choice_columns):
            scores = scores if legal is None else np.where(legal, scores, -np.inf)
            best = scores[:, self.choice_columns].argmax(-1)  # Padding repeats the last option, and never wins.
            np.put_along_axis(act, self.choice_columns[:, 0] + best, 1.0, axis=1)
        return act
