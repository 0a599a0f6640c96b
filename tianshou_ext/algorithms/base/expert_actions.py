"""The expert actions (a rule's or a demonstration's) in a buffer's rows, and the loss that imitates them."""

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from tianshou_ext.algorithms.base.batches import ExpertBatch
from tianshou_ext.algorithms.base.policy import SQUASHED_REACH, BasePolicy
from tianshou_ext.engine.device import CPU, as_tensor, prepare, send
from tianshou_ext.losses.imitation import choice_loss, value_loss
from tianshou_ext.replay.rows import Rows
from tianshou_ext.replay.table import Table
from tianshou_ext.spaces.columns import Columns
from tianshou_ext.spaces.joint import ACTING
from tianshou_ext.spaces.warp import AT_A_BOUND
from tianshou_ext.tree import Fields, State, tree_map

_MIN_STD = 0.02
_STD_OF_A_CONSTANT = 0.5
_HUBER_DELTA = 0.1
"""In standard deviations of the expert's actions."""


def expert_record(act: np.ndarray) -> Fields:
    """The `policy` column of rows in which `act` is the expert's action."""
    return {"expert_action": act, "has_expert_action": np.ones(len(act), bool)}


def expert_rows(rows: Rows) -> np.ndarray:
    index = rows.everything()
    return index[rows.optional("policy", "has_expert_action")[index]]


class ExpertActions:
    """Reads the expert actions in a buffer."""

    def __init__(self, policy: BasePolicy) -> None:
        self.policy = policy
        self.columns = Columns(policy.action_space)
        self._layout: tuple[object, dict[str, np.ndarray]] = None, {}

    def _tables(self) -> dict[str, np.ndarray]:
        return {"is_box": self.columns.column_is_box, "agent": self.columns.column_agent}

    def _read(self, table: Table, index: Tensor, layout: Fields) -> tuple[Tensor, Tensor]:
        """The actions as `Columns`, and which columns count: an absent agent's do not, nor a masked option."""
        act = self.columns.of(table.read(index, "policy", "expert_action"), index.shape)
        counted = table.read(index, "policy", "has_expert_action").unsqueeze(-1).expand(act.shape)
        if self.columns.is_joint:
            counted = counted & (table.read(index, "obs", "status") == ACTING).index_select(-1, layout["agent"])
            if (legal := table.read(index, "obs", "legal")) is not None:
                counted = counted & ((legal != 0) | layout["is_box"])
        elif self.policy.mask_size and (mask := table.inputs("obs", index, self.policy.mask_size)[1]) is not None:
            counted = counted & F.pad(mask, (act.shape[-1] - mask.shape[-1], 0), value=True)
        return act, counted

    def read(self, rows: Rows, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same, on the host."""
        act, counted = self._read(rows.table, as_tensor(index), send(self._tables(), CPU))
        return act.numpy(), counted.contiguous().numpy()

    def moments(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of each column."""
        act, counted = self.read(rows, expert_rows(rows))
        seen = np.ma.array(act, np.float64, mask=~counted)
        return seen.mean(0).filled(0), (seen.std(0) * (seen.max(0) > seen.min(0))).filled(0)

    def _bounds(self) -> np.ndarray:
        """[2, column]: up to and from where a Box value in the policy's scale is at a bound of the env's."""
        actions = self.policy.actions
        bounds = np.array([[-np.inf], [np.inf]]).repeat(self.columns.size, 1)
        if actions.is_box and actions.bound == "clip":
            own = np.array([[-AT_A_BOUND], [AT_A_BOUND]]).repeat(actions.size, 1)
            own = own if actions.warp is None else actions.warp.inward(own)
            bounded = actions.bounded & self.columns.column_is_box[: actions.size]
            bounds[:, : actions.size] = np.where(bounded, own, bounds[:, : actions.size])
        return bounds

    def at_bounds(self, act: np.ndarray) -> np.ndarray:
        """-1 or 1 where a Box value in these columns is at a bound of the env's, and else 0."""
        low, high = self._bounds()
        return 1.0 * (act >= high) - (act <= low)

    def scale(self, rows: Rows) -> np.ndarray:
        """What each column's error is divided by: the expert's standard deviation, with a floor."""
        std = self.moments(rows)[1]
        constant = np.full(len(std), _STD_OF_A_CONSTANT)
        if (warp := self.policy.actions.warp) is not None:
            constant[: len(warp.width)] /= warp.stretch
        return np.where(std > 0, np.maximum(std, _MIN_STD), constant)

    def layout(self, progress: State) -> dict[str, np.ndarray]:
        """What `gather` needs to know of the columns. `progress` is the algorithm's."""
        key = tuple(progress["expert_scale"]), progress.get("expert_is_noisy"), id(self.policy.actions.warp)
        if key != self._layout[0]:
            self._layout = key, self._new_layout(np.array(key[0]), bool(key[1]))
        return self._layout[1]

    def _new_layout(self, scale: np.ndarray, is_noisy: bool) -> dict[str, np.ndarray]:
        columns = self.columns
        layout = self._tables()
        if columns.column_is_box.any():
            # The gap that is left to a bound must be small beside the expert's scale, too.
            limit = self.policy.imitation_limit
            reach = np.maximum(limit, 1 - (1 - limit) * scale.clip(0.2, 1))
            layout |= {"reach": reach, "per_value": columns.column_is_box / scale**2}
            layout |= {} if self.policy.actions.warp is None else {"bounds": self._bounds()}
            layout |= {"huber_delta": np.array(_HUBER_DELTA)} if is_noisy else {}
        if len(columns.choice_columns):
            layout |= {"options": columns.choice_columns, "exists": columns.choice_exists}
        return tree_map(prepare, layout)

    def gather(self, table: Table, index: Tensor, layout: Fields) -> Fields:
        """What `imitation_loss` takes, for the rows at `index`."""
        act, counted = self._read(table, index, layout)
        batch: Fields = {}
        if "reach" in layout:
            values = act
            if "bounds" in layout:  # Beyond the bound, small errors still give the bound itself.
                low, high = layout["bounds"]
                values = act.where(act > low, -SQUASHED_REACH).where(act < high, SQUASHED_REACH)
            batch["values"] = values.clamp(-layout["reach"], layout["reach"])
            batch["per_value"] = counted * layout["per_value"]
        if "options" in layout:
            batch |= {"chosen": _by_choice(act, layout), "legal": _by_choice(counted, layout) & layout["exists"]}
        return batch


def _by_choice(columns: Tensor, layout: Fields) -> Tensor:
    """[..., column] -> [..., choice, option]"""
    return columns.index_select(-1, layout["options"].flatten()).unflatten(-1, layout["options"].shape)


def imitation_loss(mean_or_logits: Tensor, expert: ExpertBatch, layout: Fields, label_smoothing: float = 0.0) -> Tensor:
    """[..., column] -> [...]: L = `value_loss` of the Box parts + `choice_loss` of the discrete ones."""
    losses = []
    if "values" in expert:
        losses.append(value_loss(mean_or_logits, expert["values"], expert["per_value"], layout.get("huber_delta")))
    if "chosen" in expert:
        logits = _by_choice(mean_or_logits, layout)
        losses.append(choice_loss(logits, expert["chosen"], expert["legal"], label_smoothing))
    return sum(losses[1:], losses[0])
