"""The expert actions (a rule's or a demonstration's) in a buffer's rows, and the loss that imitates them."""

import numpy as np
from torch import Tensor

from tianshou_ext.algorithms.base.batches import ExpertBatch
from tianshou_ext.algorithms.base.policy import SQUASHED_REACH, BasePolicy
from tianshou_ext.losses.imitation import choice_loss, value_loss
from tianshou_ext.replay.rows import Rows
from tianshou_ext.spaces.columns import Columns
from tianshou_ext.spaces.joint import ACTING
from tianshou_ext.spaces.warp import AT_A_BOUND
from tianshou_ext.tree import Fields, State

_MIN_STD = 0.02
_STD_OF_A_CONSTANT = 0.5
_HUBER_DELTA = 0.1
"""In standard deviations of the expert's actions."""


def expert_record(act: np.ndarray) -> Fields:
    """The `policy` column of rows in which `act` is the expert's action."""
    return {"expert_action": act, "has_expert_action": np.ones(len(act), bool)}


def expert_rows(rows: Rows) -> np.ndarray:
    index = rows.ordered()[0]
    return index[rows.optional("policy", "has_expert_action")[index]]


class ExpertActions:
    """Reads the expert actions in a buffer."""

    def __init__(self, policy: BasePolicy) -> None:
        self.policy = policy
        self.columns = Columns(policy.action_space)

    def read(self, rows: Rows, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The actions as `Columns`, and which columns count: an absent agent's do not, nor a masked option."""
        columns = self.columns
        act = columns.of(rows.optional("policy", "expert_action")[index], index.shape)
        counted = np.repeat(rows.optional("policy", "has_expert_action")[index][..., None], columns.size, -1)
        if columns.is_joint:
            obs = rows.columns["obs"]
            counted &= (obs["status"][index] == ACTING)[..., columns.column_agent]
            if "legal" in obs:
                counted &= (obs["legal"][index] != 0) | columns.column_is_box
        elif self.policy.mask_size and (mask := rows.inputs("obs", index, self.policy.mask_size)[1]) is not None:
            counted[..., ~columns.column_is_box] &= mask
        return act, counted

    def moments(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of each column."""
        act, counted = self.read(rows, expert_rows(rows))
        seen = np.ma.array(act, np.float64, mask=~counted)
        return seen.mean(0).filled(0), (seen.std(0) * (seen.max(0) > seen.min(0))).filled(0)

    def at_bounds(self, act: np.ndarray) -> np.ndarray:
        """-1 or 1 where a Box value in these columns is at a bound of the env's, and else 0."""
        actions = self.policy.actions
        sides = np.zeros(act.shape)
        if actions.is_box and actions.bound == "clip":
            own = act[..., : actions.size]
            own = own if actions.warp is None else actions.warp.outward(own)
            sides[..., : actions.size] = np.sign(own) * (np.abs(own) >= AT_A_BOUND) * actions.bounded
        return sides * self.columns.column_is_box

    def scale(self, rows: Rows) -> np.ndarray:
        """What each column's error is divided by: the expert's standard deviation, with a floor."""
        std = self.moments(rows)[1]
        return np.where(std > 0, np.maximum(std, _MIN_STD), _STD_OF_A_CONSTANT)

    def gather(self, rows: Rows, index: np.ndarray, progress: State) -> Fields:
        """What `imitation_loss` takes. `progress` is the algorithm's."""
        scale = np.array(progress["expert_scale"])
        columns = self.columns
        act, counted = self.read(rows, index)
        batch: Fields = {}
        if columns.column_is_box.any():
            # The gap that is left to a bound must be small beside the expert's scale, too.
            limit = self.policy.imitation_limit
            reach = np.maximum(limit, 1 - (1 - limit) * scale.clip(0.2, 1))
            if self.policy.actions.warp is not None:  # Beyond the bound, small errors still give the bound itself.
                sides = self.at_bounds(act)
                act = np.where(sides != 0, sides * SQUASHED_REACH, act).astype(act.dtype)
            if progress.get("expert_is_noisy"):
                batch["huber_delta"] = np.array(_HUBER_DELTA, np.float32)
            batch |= {
                "values": act.clip(-reach, reach).astype(act.dtype),
                "per_value": counted * columns.column_is_box / scale**2,
            }
        if len(options := columns.choice_columns):
            batch |= {"chosen": act[..., options], "legal": counted[..., options] & columns.choice_exists}
            batch["options"] = options
        return batch


def imitation_loss(mean_or_logits: Tensor, expert: ExpertBatch, label_smoothing: float = 0.0) -> Tensor:
    """[..., column] -> [...]: L = `value_loss` of the Box parts + `choice_loss` of the discrete ones."""
    losses = []
    if "values" in expert:
        losses.append(value_loss(mean_or_logits, expert["values"], expert["per_value"], expert.get("huber_delta")))
    if "chosen" in expert:
        options = expert["options"]
        logits = mean_or_logits.index_select(-1, options.flatten()).unflatten(-1, options.shape)
        losses.append(choice_loss(logits, expert["chosen"], expert["legal"], label_smoothing))
    return sum(losses[1:], losses[0])
